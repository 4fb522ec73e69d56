"""Makes the TCP connects that show whether a pod is alive.

A *peer* is a pod's address and port. When a peer that nginx has reported (the *suspect*) looks
dead, the sidecar also connects to other pods for comparison. Some of those *control pods* belong to
the suspect's backend, and some to other backends.
"""

import asyncio
import errno
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from endpointsync.model import peers
from endpointsync.model.ejection import ConnectResult
from endpointsync.support import metrics

# The kernel repeats a lost SYN only after a second, so we start another connect instead.
_REPEAT_SECONDS = 0.225
_CONTROL_POD_SECONDS = 0.4
_ERRORS = {
    errno.ECONNREFUSED: ConnectResult.REFUSED,
    errno.EHOSTUNREACH: ConnectResult.UNREACHABLE,
    errno.ENETUNREACH: ConnectResult.UNREACHABLE,
}


async def connect(peer: str) -> ConnectResult:
    """Connects to a peer and closes again. It sends no data, and has no time limit of its own."""
    metrics.TEST_CONNECTS.inc()
    address, port = peers.parse(peer)
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
    except OSError as error:
        return _ERRORS.get(error.errno or 0, ConnectResult.UNKNOWN)
    return ConnectResult.ACCEPTED


class Connects:
    """A series of connects to one peer. A connect that is slow keeps running until `close`, so that
    a late acceptance still shows the pod to be alive."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._connects: list[asyncio.Task[ConnectResult]] = []

    def start(self) -> asyncio.Task[ConnectResult]:
        self._connects.append(asyncio.create_task(connect(self._peer)))
        return self._connects[-1]

    async def once(self, seconds: float) -> ConnectResult:
        """Starts a connect and waits up to `seconds` for it. Returns ACCEPTED if any connect of the
        series has been accepted, else the result of this one, which is SILENT if it has none
        yet."""
        newest = self.start()
        await asyncio.wait([newest], timeout=seconds)
        if any(each.done() and each.result() is ConnectResult.ACCEPTED for each in self._connects):
            return ConnectResult.ACCEPTED
        return newest.result() if newest.done() else ConnectResult.SILENT

    async def with_retry(self) -> ConnectResult:
        """Connects, and does so once more if there is no answer, because one SYN may be lost."""
        answer = await self.once(_REPEAT_SECONDS)
        return await self.once(_REPEAT_SECONDS) if answer is ConnectResult.SILENT else answer

    def close(self) -> None:
        for each in self._connects:
            each.cancel()


@contextmanager
def connecting_to(peer: str) -> Iterator[Connects]:
    connects = Connects(peer)
    try:
        yield connects
    finally:
        connects.close()


async def control_pods_are_alive(
    same_backend_pods: Sequence[str], other_backends_pods: Sequence[str]
) -> bool:
    """Whether a pod of the suspect's backend accepts a connection, and at least half of all control
    pods accept or refuse.

    If no pod of that backend accepts, the suspect's requests have nowhere better to go. If most
    control pods do not answer, it is more likely our own network that has failed.
    """
    with ExitStack() as stack:
        connects = [
            stack.enter_context(connecting_to(peer)).start()
            for peer in (*same_backend_pods, *other_backends_pods)
        ]
        pending, loop = set(connects), asyncio.get_running_loop()
        deadline = loop.time() + _CONTROL_POD_SECONDS
        while pending and (left := deadline - loop.time()) > 0:
            _, pending = await asyncio.wait(pending, timeout=left, return_when="FIRST_COMPLETED")
            answers = [each.result() if each.done() else ConnectResult.SILENT for each in connects]
            reached = answers.count(ConnectResult.ACCEPTED) + answers.count(ConnectResult.REFUSED)
            if ConnectResult.ACCEPTED in answers[: len(same_backend_pods)] and 2 * reached >= len(
                answers
            ):
                return True
    return False
