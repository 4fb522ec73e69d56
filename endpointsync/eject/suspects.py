"""Receives the reports in which nginx's workers name pods that may be dead, called *suspects*.

Workers send datagrams to a Unix socket on the shared volume. Each line is "KIND BACKEND PEER",
where a peer is a pod's address and port. suspects.lua writes these kinds:

 * failed: a request to the peer got no answer.
 * waiting: a request is waiting for the peer or, for TCP, has just been sent to it.
 * answered: a suspect has answered a request.
 * back: an ejected peer, which nginx tried because no other was left, has answered.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from endpointsync.eject import sock_diag
from endpointsync.model import peers

_DATAGRAM_BYTES = 65536
_STUCK_SECONDS = 0.2


class Suspect(NamedTuple):
    backend: str
    peer: str
    failed: bool  # False means that a request is still waiting for the peer.


@contextlib.contextmanager
def listen(
    path: Path, take: Callable[[Suspect], None], note_answer: Callable[[str, bool], None]
) -> Iterator[None]:
    """Receives reports at `path` while the block runs. Raises OSError if it cannot listen there.

    Workers watch their requests only while this socket is open. `take` is given each suspect.
    `note_answer` is given each peer that has answered, and whether the kind was "back".
    """

    def read() -> None:
        for line in reports.recv(_DATAGRAM_BYTES).decode(errors="replace").splitlines():
            kind, _, rest = line.partition(" ")
            backend, _, peer = rest.partition(" ")
            if kind in ("answered", "back"):
                note_answer(peer, kind == "back")
            else:
                take(Suspect(backend, peer, kind == "failed"))

    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as reports:
        path.unlink(missing_ok=True)
        reports.bind(str(path))
        path.chmod(0o666)  # nginx's user may not be ours
        loop.add_reader(reports, read)
        try:
            yield
        finally:
            loop.remove_reader(reports)


class StreamFilter:
    """Passes on only those TCP suspects to which a connect has hung for _STUCK_SECONDS.

    Lua in nginx's stream subsystem cannot tell a connect that hangs from a session that lasts, so
    it reports every peer that it tries. The kernel can tell, and the sidecar can ask it because it
    shares nginx's network namespace.
    """

    def __init__(self, take: Callable[[Suspect], None]) -> None:
        self._take = take
        self._tried: dict[tuple[bytes, int], Suspect] = {}
        self._any = asyncio.Event()

    def take(self, report: Suspect) -> None:
        address, port = peers.parse(report.peer)
        self._tried[address.packed, port] = report
        self._any.set()

    async def run(self) -> None:
        while True:
            await self._any.wait()
            self._any.clear()
            tried, self._tried = self._tried, {}
            before = {each for each in await sock_diag.sockets() if each.peer in tried}
            await asyncio.sleep(_STUCK_SECONDS)
            if before:
                for each in before & await sock_diag.sockets():
                    self._take(tried[each.peer])
