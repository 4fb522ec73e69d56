"""How much memory we use and may use. Being killed would make the whole ingress pod unready."""

import contextlib
import ctypes
import gc
import mmap
from pathlib import Path

# The container's own limit, under cgroup v2 and v1.
_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_NO_LIMIT = 1 << 50


def container_limit() -> int | None:
    for path in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limit = int(path.read_text())
            return limit if limit < _NO_LIMIT else None
    return None


def resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        return int(statm.read(100).split()[1]) * mmap.PAGESIZE


def give_back() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
