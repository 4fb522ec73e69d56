"""The container's first process. It does nothing but keep one worker process alive.

A container that is not running makes the whole ingress pod unready, and the kubelet waits longer
before each restart. So a crash, a hang or a memory spike must end the worker and not the container.

The supervisor exits only after a signal, or if the first worker gives up before its first beat.
That means an invalid variable or a broken image, and has to halt a rollout.
It writes nothing, so a blocked log cannot stop it: each worker reports why the last one ended.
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
# That leaves the next worker over half of the default lease. It doubles while workers keep hanging,
# in case they are only starved of CPU.
_HANG_SECONDS = 4
_LOADING_SECONDS = 120
_FIRST_DELAY, _LONGEST_DELAY, _SETTLED_SECONDS = 0.05, 30, 60
_LAST_WORDS_SECONDS = 2


class Link(NamedTuple):
    """What a worker gets from the supervisor."""

    pipe: int  # for its beats
    restarts: collections.Counter[str]
    last_end: str  # of the worker before it


class _End(NamedTuple):
    cause: str
    status: int  # the exit status, or minus the signal


def _log_failure() -> None:
    """In a worker that is about to exit. The alarm ends it if standard error is blocked."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
    signal.alarm(_LAST_WORDS_SECONDS)
    from endpointsync.support import logs  # the supervisor has no use for it

    logs.exception("the worker has failed")
    logs.flush(_LAST_WORDS_SECONDS)


class Supervisor:
    def __init__(self, work: Callable[[Link], int]) -> None:
        self._work = work
        self._worker = 0  # its process id, while it has one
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
        if not self._worker:
            os._exit(0)
        os.kill(self._worker, number)

    def _start(self, restarts: collections.Counter[str], last_end: str) -> int:
        """Returns the pipe that the worker's beats come from."""
        beats, pipe = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until both sides know who they are
        self._worker = os.fork()
        if not self._worker:
            os.close(beats)
            self._be_the_worker(Link(pipe, restarts, last_end))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        os.close(pipe)
        return beats

    def _be_the_worker(self, link: Link) -> NoReturn:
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
        """Returns when the worker has ended."""
        cause, left = "", float(_LOADING_SECONDS)
        while not cause:
            wait = self._guard_memory()
            if wait is None:
                cause = "memory"
            elif not select.select([beats], [], [], wait)[0]:
                left -= wait  # not by the clock, which runs on while the whole container is frozen
                cause = "hang" if left <= 0 else ""
            elif os.read(beats, 4096):
                self._ever_beat, left = True, patience
            else:
                cause = "crash"
        os.close(beats)
        return _End(cause, self._reap())

    def _guard_memory(self) -> float | None:
        """Returns when to look again, or None if the worker must go to save the container."""
        wait: float = BEAT_SECONDS
        with contextlib.suppress(Exception):  # a guard that fails must not end the container
            most = resource.RLIM_INFINITY
            if container := memory.Container.read():
                if (room := container.room()) <= 0:
                    return None
                wait = min(wait, max(0.02, room / memory.FASTEST_GROWTH))
                most = memory.data_size(self._worker) + room
            # Looking is too slow for a spike, so the kernel refuses the worker more than there is.
            resource.prlimit(self._worker, resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
        return wait

    def _reap(self) -> int:
        worker, self._worker = self._worker, 0
        os.kill(worker, signal.SIGKILL)  # one that is exiting keeps its own status
        while True:
            pid, status = os.wait()  # as process 1, we also inherit what a worker leaves behind
            if pid == worker:
                return os.waitstatus_to_exitcode(status)
