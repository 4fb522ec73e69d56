"""Saves the data behind `history` and `report` on the shared volume, so that it survives a restart.

The *timeline* records what happens to the backends, and its *history* is the part that is saved.
While nothing changes, the file is touched every few seconds. So its modification time is the last
time at which it was known to be complete, and the next sidecar records a *gap* from then on: a time
about which it knows nothing.

The times in the file are of the monotonic clock, so it is valid only until the node reboots.
"""

import asyncio
import contextlib
import time
from pathlib import Path

import orjson
from pydantic import ConfigDict, TypeAdapter

from endpointsync.config.local import MIB, LocalSettings
from endpointsync.observe.spans import Gap
from endpointsync.observe.timeline import History, Timeline
from endpointsync.support import logs, version
from endpointsync.support.timing import CpuBudget, from_unix

# A larger file is not loaded. The parts of the timeline have limits that add up to less.
MOST_BYTES = 8 * MIB
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_CPU_SHARE, _LONGEST_SLEEP_SECONDS = 0.003, 30
_GATHER_SECONDS = 1  # The wait before a write, so that a burst of changes is saved in one.
_TOUCH_SECONDS, _RETRY_SECONDS = 5, 600
_FORMAT = TypeAdapter(tuple[History], config=ConfigDict(ser_json_inf_nan="constants"))


def _path(settings: LocalSettings) -> Path:
    return settings.lua_dir / "state" / "history"


def _head() -> bytes:
    """Returns the file's first line, which names our version and this boot of the node."""
    boot = _BOOT.read_text().strip() if _BOOT.exists() else ""
    return orjson.dumps([version.full(), boot], option=orjson.OPT_APPEND_NEWLINE)


def _read(path: Path) -> History:
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise ValueError("it is no file, or too large")
    with path.open("rb") as file:
        if file.readline() != _head():
            raise ValueError("it is damaged, or from another version or another boot of the node")
        return _FORMAT.validate_json(file.read())[0]


def load(settings: LocalSettings) -> Timeline:
    """Returns the saved timeline, or an empty one if the file is missing or cannot be used."""
    path = _path(settings)
    try:
        complete_at = min(from_unix(path.stat().st_mtime), time.monotonic())
        timeline = Timeline(_read(path))
        timeline.interrupt(Gap.RESTARTED, complete_at)
    except FileNotFoundError:
        return Timeline(History.beginning(time.monotonic()))
    except (OSError, ValueError, IndexError) as error:
        logs.warning("the saved history is dropped", cause=str(error).partition("\n")[0])
        return Timeline(History.beginning(time.monotonic()))
    return timeline


def _write(path: Path, history: History) -> None:
    """Writes a new file and renames it, so that a crash cannot leave half a file."""
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".new").open("wb") as draft:
        draft.write(_head())
        draft.write(_FORMAT.dump_json((history,), exclude_defaults=True))
    path.with_suffix(".new").replace(path)


async def keep(settings: LocalSettings, timeline: Timeline) -> None:
    """Saves the timeline after it has changed, and sleeps between writes to save CPU."""
    path, budget = _path(settings), CpuBudget(_CPU_SHARE, _LONGEST_SLEEP_SECONDS)
    while True:
        await timeline.catch_up()
        timeline.unsaved.clear()
        try:
            async with budget.spending():
                _write(path, timeline.history)
        except OSError as error:
            logs.warning("cannot leave the history for the next start", error=str(error))
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        while not timeline.unsaved.is_set():
            with contextlib.suppress(OSError):  # If the volume is broken, the next write logs that.
                path.touch()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(timeline.unsaved.wait(), _TOUCH_SECONDS)
        await asyncio.sleep(_GATHER_SECONDS)
