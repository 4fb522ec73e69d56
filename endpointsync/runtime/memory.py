"""Measures the container's memory against its limit, and keeps Python's use of it low.

The sidecar must stay under the limit by itself. Otherwise the kernel would kill the whole
container, exec'd commands included, and that makes the ingress pod unready.
"""

import contextlib
import gc
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The fastest growth that we expect, in bytes a second. Callers measure again before growth at this
# rate could reach the limit.
FASTEST_GROWTH = 100 << 20
_CGROUP = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 50
_SAFE_SHARE = 0.95


class Container(NamedTuple):
    """Our own cgroup at one moment. Its limit can change while we run."""

    limit: int
    used: int  # The usage without the page cache, which the kernel drops before it kills a process.

    @classmethod
    def read(cls) -> "Container | None":
        """Reads the cgroup. Returns None if it has no memory limit, or cannot be read."""
        for limit_file, usage_file in (
            ("memory.max", "memory.current"),
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),  # cgroup v1
        ):
            with contextlib.suppress(OSError, ValueError):
                limit = int((_CGROUP / limit_file).read_bytes())
                return cls(limit, _used(_CGROUP / usage_file)) if limit < _NO_LIMIT else None
        return None

    def room(self) -> int:
        """How many more bytes can safely be used. It is negative beyond 95% of the limit."""
        return int(self.limit * _SAFE_SHARE) - self.used


def _used(usage_file: Path) -> int:
    try:
        words = usage_file.with_name("memory.stat").read_bytes().split()
        cached = sum(int(words[words.index(key) + 1]) for key in (b"active_file", b"inactive_file"))
        return int(usage_file.read_bytes()) - cached
    # gVisor has no memory.stat, and the usage with the page cache would be too high. So only this
    # process's own memory counts.
    except (OSError, ValueError):
        return resident()


def _statm(process: int | str, column: int) -> int:
    with open(f"/proc/{process}/statm", "rb", buffering=0) as statm:
        return int(statm.read(200).split()[column]) * mmap.PAGESIZE


def resident() -> int:
    return _statm("self", 1)


def data_size(pid: int) -> int:
    """Returns the bytes of a process that count towards RLIMIT_DATA, plus its main stack."""
    return _statm(pid, 5)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Turns the garbage collector off for the block, and then exempts all existing objects from
    collection until `give_back` is called.

    The cache holds no reference cycles. Searching it for some would take a third of the time of a
    start, and would later stop the handling of events for as long as a second.
    """
    # An earlier run has failed before it could call `give_back`, so its objects are still exempt.
    if gc.get_freeze_count():
        give_back()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def give_back() -> None:
    """Collects all garbage, including what `loading` has exempted, and returns the memory."""
    gc.unfreeze()
    gc.collect()
    trim()


def trim() -> None:
    """Returns freed memory to the kernel. Decoding a large list leaves some MiB of it."""
    import ctypes  # The import is here to keep the supervisor process small.

    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
