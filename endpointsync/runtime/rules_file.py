"""What one start leaves on the volume for the next: the rules that it has seen, and its waits.

Without the file, a start is the pod's first. It runs beside a controller that is just starting too,
so it takes the rules that it finds as loaded. An empty or damaged file says that nothing is known.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import orjson

from endpointsync.config.local import Local
from endpointsync.model.rules import ConfigMap, Ingress, Rule
from endpointsync.nginx.plane import Unloaded
from endpointsync.support.timing import paced

FIRST_START_SECONDS = 60


class Saved(NamedTuple):
    rules: dict[str, Rule]  # by label
    waits: dict[str, dict[str, str]]  # by plane, what Waits.open gave
    unloaded: Unloaded | None


class Unknown(Exception):
    """Which rules an earlier start has seen."""


def _path(settings: Local) -> Path:
    """In a folder of its own, because each change in the volume's top has the settings read."""
    return settings.lua_dir / "state" / "rules"


def _rule(fields: dict[str, object]) -> Rule:
    if "routes" not in fields:
        return ConfigMap(**fields)  # type: ignore[arg-type]
    ingress = Ingress(**fields)  # type: ignore[arg-type]
    ingress.routes = tuple((host, path, kind, name) for host, path, kind, name in ingress.routes)
    ingress.aliases = tuple(ingress.aliases)
    return ingress


def read(settings: Local) -> Saved | None:
    """None at the pod's first start."""
    try:
        with _path(settings).open("rb") as file:
            waits, unloaded = orjson.loads(file.readline())
            return Saved(
                {label: _rule(each) for label, each in map(orjson.loads, file)},
                {plane: dict(each) for plane, each in waits.items()},
                unloaded and Unloaded(*unloaded),
            )
    except FileNotFoundError as error:
        if os.access(settings.lua_dir, os.W_OK):
            return None
        raise Unknown("the volume is read-only, so no start can leave its rules") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise Unknown("no earlier start has left its rules") from error


async def write(settings: Local, saved: Saved) -> None:
    """Whole or not at all. Raises OSError."""
    path, items = _path(settings), list(saved.rules.items())
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".new").open("wb") as draft:
        head = saved.waits, saved.unloaded and tuple(saved.unloaded)
        draft.write(orjson.dumps(head, option=orjson.OPT_APPEND_NEWLINE))
        async for item in paced(items):
            draft.write(orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE))
    path.with_suffix(".new").replace(path)


def end_first_start(settings: Local) -> None:
    """If the rules have not been listed by now, the controller may fall behind before they are."""
    with contextlib.suppress(OSError):  # `read` then finds the volume read-only
        _path(settings).parent.mkdir(exist_ok=True)
        _path(settings).touch()
