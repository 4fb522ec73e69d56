"""Tells the first sidecar of a pod from later ones, by an empty file on the shared volume.

The first starts beside a controller that is starting too. So it can assume that nginx will load the
Ingresses and ConfigMaps as it finds them. A later sidecar cannot, because the controller may be
minutes behind by then.
"""

import contextlib
import os
from pathlib import Path

from endpointsync.config.local import LocalSettings

# The first start ends after this long even if the Ingresses and ConfigMaps have not been listed,
# because the controller may have fallen behind by then.
SECONDS = 60


def _path(settings: LocalSettings) -> Path:
    """The file is in a subdirectory, because each change at the top of the volume makes the sidecar
    read its settings again."""
    return settings.lua_dir / "state" / "started"


def is_now(settings: LocalSettings) -> bool:
    """Whether this is the pod's first start. On a read-only volume no start could leave the file,
    so none counts as the first."""
    return os.access(settings.lua_dir, os.W_OK) and not _path(settings).exists()


def end(settings: LocalSettings) -> None:
    """Records that the first start is over."""
    with contextlib.suppress(OSError):
        _path(settings).parent.mkdir(exist_ok=True)
        _path(settings).touch()
