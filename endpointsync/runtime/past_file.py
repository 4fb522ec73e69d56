"""Keeps the timeline's past on the volume, for the next worker or container.

The file's modification time is the last at which it was complete, and a gap begins there. Its times
are of the monotonic clock, so it is good for one boot of the node.
"""

import asyncio
import contextlib
import time
from pathlib import Path

import orjson
from pydantic import ConfigDict, TypeAdapter

from endpointsync.config.local import MIB, Local
from endpointsync.observe.spans import Gap
from endpointsync.observe.timeline import Past, Timeline
from endpointsync.support import logs, version
from endpointsync.support.timing import Ration, from_unix

MOST_BYTES = 8 * MIB  # the journal, the ledgers and the lags have limits that add up to less
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_CPU_SHARE, _LONGEST_REST_SECONDS = 0.003, 30
_GATHER_SECONDS = 1  # so that a burst of changes is one write
_TOUCH_SECONDS, _RETRY_SECONDS = 5, 600
_FORMAT = TypeAdapter(tuple[Past], config=ConfigDict(ser_json_inf_nan="constants"))


def _path(settings: Local) -> Path:
    return settings.lua_dir / "state" / "history"


def _head() -> bytes:
    boot = _BOOT.read_text().strip() if _BOOT.exists() else ""
    return orjson.dumps([version.full(), boot], option=orjson.OPT_APPEND_NEWLINE)


def _read(path: Path) -> Past:
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise ValueError("it is no file, or too large")
    with path.open("rb") as file:
        if file.readline() != _head():
            raise ValueError("it is damaged, or from another version or another boot of the node")
        return _FORMAT.validate_json(file.read())[0]


def load(settings: Local) -> Timeline:
    path = _path(settings)
    try:
        complete_at = min(from_unix(path.stat().st_mtime), time.monotonic())
        timeline = Timeline(_read(path))
        timeline.interrupt(Gap.RESTARTED, complete_at)
    except FileNotFoundError:
        return Timeline(Past.beginning(time.monotonic()))
    except (OSError, ValueError, IndexError) as error:
        logs.warning("the saved history is dropped", cause=str(error).partition("\n")[0])
        return Timeline(Past.beginning(time.monotonic()))
    return timeline


def _write(path: Path, past: Past) -> None:
    """Whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".new").open("wb") as draft:
        draft.write(_head())
        draft.write(_FORMAT.dump_json((past,), exclude_defaults=True))
    path.with_suffix(".new").replace(path)


async def keep(settings: Local, timeline: Timeline) -> None:
    path, ration = _path(settings), Ration(_CPU_SHARE, _LONGEST_REST_SECONDS)
    while True:
        await timeline.catch_up()
        timeline.unsaved.clear()
        try:
            async with ration.spending():
                _write(path, timeline.past)
        except OSError as error:
            logs.warning("cannot leave the history for the next start", error=str(error))
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        while not timeline.unsaved.is_set():
            with contextlib.suppress(OSError):  # the next write tells
                path.touch()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(timeline.unsaved.wait(), _TOUCH_SECONDS)
        await asyncio.sleep(_GATHER_SECONDS)
