"""Sends requests at a fixed rate, however long the earlier ones take.

A client that waits for each answer sends nothing during a stall, and so counts the stall once.
This one counts it for every request that it delays.

The client shares the machine's cores with the proxies, but its own wait for a core is not their
doing. So a request is timed from its sending until the kernel has received the answer, and
`late` says how long after its due time it was sent.
"""

import collections
import contextlib
import dataclasses
import gc
import itertools
import random
import select
import socket
import struct
import time
from collections.abc import Sequence

# Connections take turns. A stalled worker keeps its share of the requests until all of its
# connections are waiting, which takes 0.4 s at 300 requests a second.
_CONNECTIONS = 128
_PATIENCE_SECONDS = 30
_SO_TIMESTAMPNS = 35  # Linux's, which Python does not name
_TIMESPEC = struct.Struct("@ll")


@dataclasses.dataclass
class Timings:
    seconds: list[float] = dataclasses.field(default_factory=list)  # of each request
    late: list[float] = dataclasses.field(default_factory=list)
    failed: int = 0


class _Client:
    """The connections to one port."""

    def __init__(self, port: int, timings: Timings, stack: contextlib.ExitStack) -> None:
        self.timings, self._port, self._stack = timings, port, stack
        self.idle = collections.deque(self._connect() for _ in range(_CONNECTIONS))

    def _connect(self) -> socket.socket:
        connection = self._stack.enter_context(socket.create_connection(("127.0.0.1", self._port)))
        connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        return connection

    def take(self) -> socket.socket:
        return self.idle.popleft() if self.idle else self._connect()

    def receive(self, connection: socket.socket, sent_ns: int) -> None:
        """The answer to a HEAD request is small enough to come in one piece."""
        head, notes, *_ = connection.recvmsg(4096, socket.CMSG_SPACE(_TIMESPEC.size))
        assert head.endswith(b"\r\n\r\n"), f"port {self._port} has answered {head!r}"
        seconds, nanoseconds = _TIMESPEC.unpack(notes[0][2])
        self.timings.seconds.append((seconds * 10**9 + nanoseconds - sent_ns) / 1e9)
        self.timings.failed += not head.startswith(b"HTTP/1.1 200")
        self.idle.append(connection)


def send(ports: dict[int, Timings], hosts: Sequence[str], per_second: int, seconds: float) -> None:
    """Sends each port so many requests a second, and adds their times to its timings.

    The ports take turns, so that no two requests are sent at the same moment.
    """
    requests = [f"HEAD / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode() for host in hosts]
    under_way: dict[int, tuple[_Client, socket.socket, int]] = {}
    with contextlib.ExitStack() as stack, select.epoll() as poller:

        def receive(timeout: float) -> None:
            select.select([poller], [], [], timeout)  # epoll would round up to a millisecond
            for descriptor, _ in poller.poll(0):
                poller.unregister(descriptor)
                client, connection, sent_ns = under_way.pop(descriptor)
                client.receive(connection, sent_ns)

        clients = itertools.cycle([_Client(*each, stack) for each in ports.items()])
        gc.disable()
        stack.callback(gc.enable)
        time.sleep(0.2)  # for the proxies to accept the connections
        began, interval = time.monotonic(), 1 / (per_second * len(ports))
        for number in range(round(seconds * per_second) * len(ports)):
            due, client = began + number * interval, next(clients)
            receive(0)
            while (rest := due - time.monotonic()) > 0:
                receive(rest)
            connection, request = client.take(), random.choice(requests)
            poller.register(connection, select.EPOLLIN)
            client.timings.late.append(time.monotonic() - due)
            under_way[connection.fileno()] = client, connection, time.time_ns()
            connection.sendall(request)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while under_way:
            assert time.monotonic() < deadline, f"{len(under_way)} requests got no answer"
            receive(1)
