"""`endpointsync started`: the startup probe. It asks nothing of the API server, nginx or a port.

A sidecar that has loaded with valid variables locks the shared volume's directory. Unlike a file,
a lock cannot outlive it.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from endpointsync.commands import CommandError


def announce(directory: Path) -> bool:
    """Returns whether this process has the lock now. It keeps it until it ends."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as unless_locked:
        descriptor = os.open(directory, os.O_RDONLY)
        unless_locked.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        unless_locked.pop_all()
        return True
    return False


def started(directory: Path) -> int:
    try:
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return 0
    except OSError as error:
        raise CommandError(f"cannot read ENDPOINTSYNC_LUA_DIR: {error}") from error
    raise CommandError("the sidecar has not started; its log says why")
