"""Tells the first sidecar of a pod from the later ones, by an empty file on the shared volume.

The first starts beside a controller that is starting too, so it takes the rules that it finds as
loaded. A later one may find a controller that is minutes behind.
"""

import contextlib
import os
from pathlib import Path

from endpointsync.config.local import Local

SECONDS = 60  # if the rules are not listed by then, the controller may have fallen behind


def _path(settings: Local) -> Path:
    """In a folder of its own, because each change in the volume's top has the settings read."""
    return settings.lua_dir / "state" / "started"


def is_now(settings: Local) -> bool:
    """On a read-only volume, no start could leave the file, so none counts as the first."""
    return os.access(settings.lua_dir, os.W_OK) and not _path(settings).exists()


def end(settings: Local) -> None:
    with contextlib.suppress(OSError):
        _path(settings).parent.mkdir(exist_ok=True)
        _path(settings).touch()
