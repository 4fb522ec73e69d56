"""`endpointsync started`: the sidecar's startup probe, which exits 0 once the sidecar has loaded.

A sidecar that has loaded with valid settings takes a lock on the shared volume's directory, and the
probe tests for that lock. A file would stay behind after a crash, but a lock ends with its process.
The probe needs no port, and does not depend on the API server or nginx.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from endpointsync.commands import CommandError


def announce(directory: Path) -> bool:
    """Tries to take the lock for the sidecar, and returns whether it has. The process then keeps
    the lock until it ends. The caller must try again after a failure, because a probe may have had
    the lock just then."""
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
