"""The container's first process. It does nothing but keep one *child* alive: the process that runs
the sidecar.

A container that is not running makes the whole ingress pod unready, and the kubelet waits longer
before each restart. So a crash, a hang or a memory spike must end the child and not the container.
The child shows that it is alive by a *beat*: a byte that it writes to a pipe every second.

The supervisor exits only after a signal, or if the first child exits before its first beat. That
means an invalid variable or a broken image, and has to halt a rollout.

The supervisor logs nothing, so a blocked log cannot stop it. Each child reports why the last one
ended.
"""

import collections
import contextlib
import os
import resource
import select
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from endpointsync.runtime import memory

CAUSES = ("crash", "hang", "memory")
BEAT_SECONDS = 1
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A child without a beat for this long is killed. nginx keeps the sidecar's addresses for 10 s by
# default, so the next child has over half of that time to take over. The limit doubles while
# children keep hanging, in case they are only starved of CPU.
_HANG_SECONDS = 4
# How long a new child has for its first beat.
_LOADING_SECONDS = 120
_FIRST_DELAY, _LONGEST_DELAY, _SETTLED_SECONDS = 0.05, 30, 60
_LAST_WORDS_SECONDS = 2


class Link(NamedTuple):
    """What a child gets from the supervisor."""

    pipe: int  # The file descriptor to which the child writes its beats.
    restarts: collections.Counter[str]
    last_end: str  # How the previous child ended, or "" for the first.


class _End(NamedTuple):
    cause: str
    status: int  # the exit status, or minus the signal


def _log_failure() -> None:
    """Logs the exception of a child that is about to exit. If standard error is blocked, SIGALRM
    ends the child instead."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
    signal.alarm(_LAST_WORDS_SECONDS)
    from endpointsync.support import logs  # The import is here to keep the supervisor small.

    logs.exception("the sidecar process has failed")
    logs.flush(_LAST_WORDS_SECONDS)


class Supervisor:
    def __init__(self, work: Callable[[Link], int]) -> None:
        self._work = work
        self._child = 0  # The child's process id, or 0 while there is no child.
        self._stopping = False
        self._ever_beat = False

    def run(self) -> int:
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)
        restarts, last_end = collections.Counter[str](), ""
        delay, patience = _FIRST_DELAY, _HANG_SECONDS
        while True:
            began = time.monotonic()
            end = self._watch(self._start(restarts, last_end), patience)
            if self._stopping:
                return 0
            if not self._ever_beat and end.status >= 0:
                return end.status or 1
            restarts[end.cause] += 1
            last_end = f"{end.cause}, {'signal' if end.status < 0 else 'status'} {abs(end.status)}"
            if time.monotonic() - began > _SETTLED_SECONDS:
                delay, patience = _FIRST_DELAY, _HANG_SECONDS
            elif end.cause == "hang" and restarts["hang"] > 1:
                patience *= 2
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _pass_on(self, number: int, _: object) -> None:
        self._stopping = True
        if not self._child:
            os._exit(0)
        os.kill(self._child, number)

    def _start(self, restarts: collections.Counter[str], last_end: str) -> int:
        """Forks a child, and returns the pipe from which its beats are read."""
        beats, pipe = os.pipe()
        # Signals wait until the parent knows the child's id, and the child has dropped the parent's
        # handler. Otherwise `_pass_on` would find no child, and exit at once.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._child = os.fork()
        if not self._child:
            os.close(beats)
            self._be_the_child(Link(pipe, restarts, last_end))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        os.close(pipe)
        return beats

    def _be_the_child(self, link: Link) -> NoReturn:
        status = 1
        try:
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            status = self._work(link)
        except BaseException:
            _log_failure()
        finally:
            os._exit(status)

    def _watch(self, beats: int, patience: float) -> _End:
        """Waits until the child exits, has no beat for `patience` seconds, or takes too much
        memory. Then kills it if need be, and returns how it ended."""
        cause, left = "", float(_LOADING_SECONDS)
        while not cause:
            wait = self._guard_memory()
            if wait is None:
                cause = "memory"
            elif not select.select([beats], [], [], wait)[0]:
                # Only our own waits are counted. The clock also runs while the whole container is
                # frozen, which is not the child's fault.
                left -= wait
                cause = "hang" if left <= 0 else ""
            elif os.read(beats, 4096):
                self._ever_beat, left = True, patience
            else:
                cause = "crash"
        os.close(beats)
        return _End(cause, self._reap())

    def _guard_memory(self) -> float | None:
        """Limits the child to the memory that the container has left. Returns the seconds until the
        next check, or None if the child must be killed to save the container."""
        wait: float = BEAT_SECONDS
        with contextlib.suppress(Exception):  # a guard that fails must not end the container
            most = resource.RLIM_INFINITY
            if container := memory.Container.read():
                if (room := container.room()) <= 0:
                    return None
                wait = min(wait, max(0.02, room / memory.FASTEST_GROWTH))
                most = memory.data_size(self._child) + room
            # A spike can be over the limit before the next check. With this rlimit, the kernel
            # refuses the allocation instead of killing the container.
            resource.prlimit(self._child, resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
        return wait

    def _reap(self) -> int:
        child, self._child = self._child, 0
        os.kill(child, signal.SIGKILL)  # A child that is already exiting keeps its own status.
        while True:
            # As process 1, we also inherit the orphans that a child leaves, and must reap them.
            pid, status = os.wait()
            if pid == child:
                return os.waitstatus_to_exitcode(status)
