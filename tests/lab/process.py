"""Starting, watching and ending the lab's processes."""

import contextlib
import math
import os
import signal
import subprocess
import time
from pathlib import Path


def until(condition, seconds=30, step=0.02):
    """Returns the first true value of `condition`. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if last := condition():
                return last
        except OSError as error:
            last = error
        if time.monotonic() > deadline:
            code = condition.__code__ if hasattr(condition, "__code__") else condition
            raise TimeoutError(f"after {seconds} s, {code} still gives {last!r}")
        time.sleep(step)


def stat(pid):
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def children(pid):
    found = []
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = stat(entry)[:2]
            if int(parent) == pid and state != "Z":
                found.append(int(entry))
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def title(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
    return ""


def age_seconds(pid):
    """It is infinite for a process that has ended."""
    with contextlib.suppress(OSError):
        started_at = int(stat(pid)[19]) / os.sysconf("SC_CLK_TCK")
        return time.clock_gettime(time.CLOCK_BOOTTIME) - started_at
    return math.inf


def cpu_seconds(pid):
    return (
        sum(
            int(task.read_text().split()[0])
            for task in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def memory_mib(pid, field="VmRSS"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


@contextlib.contextmanager
def frozen(pids):
    for pid in pids:
        send(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in reversed(pids):
            send(pid, signal.SIGCONT)


def _state(pid):
    """A process that is gone counts as a zombie."""
    with contextlib.suppress(OSError):
        return stat(pid)[0]
    return "Z"


def suspend(pid):
    """On a busy machine, a process's other threads run on until one has taken the signal."""
    send(pid, signal.SIGSTOP)
    until(lambda: _state(pid) not in "RS", step=0.002)


def _halt(pid):
    """Stops each process before it lists its children, or a reloading nginx would fork more."""
    suspend(pid)
    return [pid, *(each for child in children(pid) for each in _halt(child))]


class Process(subprocess.Popen):
    def __init__(self, command, log, env=None, **options):
        self.log = log
        with log.open("ab") as output:
            super().__init__(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | (env or {}),
                **options,
            )

    def wait_until(self, condition, seconds=60):
        until(lambda: self.poll() is not None or condition(), seconds, 0.05)
        assert self.poll() is None, f"{self.args[0]} has exited:\n{self.log.read_text()[-3000:]}"

    def stop(self):
        """Kills it with all that it has started."""
        if self.poll() is None:
            family = _halt(self.pid)
            for pid in family:
                send(pid, signal.SIGKILL)
            self.wait()
            until(lambda: all(_state(pid) == "Z" for pid in family), step=0.002)

    def frozen(self):
        """With all that it has started."""
        return frozen([self.pid, *descendants(self.pid)])
