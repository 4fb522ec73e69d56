"""How much memory we use and may use. The kernel would kill the whole container, exec'd commands
included, and that makes the ingress pod unready."""

import contextlib
import gc
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FASTEST_GROWTH = 100 << 20  # bytes a second; we look again before this could reach the limit
_CGROUP = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 50
_SAFE_SHARE = 0.95


class Container(NamedTuple):
    """Our own cgroup at one moment. Its limit can change while we run."""

    limit: int
    used: int  # less the cached files, which the kernel drops before it kills

    @classmethod
    def read(cls) -> "Container | None":
        """None without a limit."""
        for limit_file, usage_file in (
            ("memory.max", "memory.current"),
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),  # cgroup v1
        ):
            with contextlib.suppress(OSError, ValueError):
                limit = int((_CGROUP / limit_file).read_bytes())
                return cls(limit, _used(_CGROUP / usage_file)) if limit < _NO_LIMIT else None
        return None

    def room(self) -> int:
        return int(self.limit * _SAFE_SHARE) - self.used


def _used(usage_file: Path) -> int:
    try:
        words = usage_file.with_name("memory.stat").read_bytes().split()
        cached = sum(int(words[words.index(key) + 1]) for key in (b"active_file", b"inactive_file"))
        return int(usage_file.read_bytes()) - cached
    except (OSError, ValueError):  # gVisor has no such file, and a sum with the cache is too high
        return resident()


def _statm(process: int | str, column: int) -> int:
    with open(f"/proc/{process}/statm", "rb", buffering=0) as statm:
        return int(statm.read(200).split()[column]) * mmap.PAGESIZE


def resident() -> int:
    return _statm("self", 1)


def data_size(pid: int) -> int:
    """What RLIMIT_DATA limits, give or take the main stack."""
    return _statm(pid, 5)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keeps what the block loads from the garbage collector, until `give_back`.

    The cache holds no cycles. Searching it for some takes a third of a start, and later stops the
    live path for as long as a second.
    """
    if gc.get_freeze_count():  # the last engine has failed, and left its own
        give_back()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def give_back() -> None:
    gc.unfreeze()
    gc.collect()
    trim()


def trim() -> None:
    """Returns what is free to the kernel. The decoding of a listing leaves some MiB."""
    import ctypes  # the supervisor has no use for it

    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
