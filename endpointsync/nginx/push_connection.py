"""A lasting connection to one nginx worker, for small updates of pod lists (*pushes*).

It saves each push a TCP connect. It opens with an HTTP request, to which nginx answers 101. After
that, a push is its length in four hex digits and then its body, and a reply is one line of text
with a status and a body. push_connection.lua is the other end.

nginx closes the connection when the controller sends it new backends, among other reasons. That is
how the sidecar hears of those at once.
"""

import asyncio
from collections.abc import Callable
from typing import cast

# Larger pushes get a connection of their own, as the connect is a small part of their time.
MOST_BYTES = 4096

Response = tuple[int, bytearray]


class PushConnection(asyncio.Protocol):
    """Carries one push at a time. It can be used once `is_open` is true."""

    def __init__(self, opening: bytes, on_ended: Callable[[], None]) -> None:
        self.is_open = False
        self._opening = opening
        self._on_ended = on_ended  # runs when nginx ends an open connection, but not when we do
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._answer: asyncio.Future[Response | None] | None = None

    def push(self, content: bytes) -> asyncio.Future[Response | None]:
        """Sends a push. The future gets the reply, or None if the connection ends first."""
        assert self._transport
        self._answer = asyncio.get_running_loop().create_future()
        self._transport.write(b"%04x%b" % (len(content), content))
        return self._answer

    def close(self) -> None:
        self.is_open = False
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._opening)

    def data_received(self, data: bytes) -> None:
        received = self._received = self._received + data
        if not self.is_open and received.endswith(b"\r\n\r\n"):
            self.is_open, self._received = received.startswith(b"HTTP/1.1 101 "), bytearray()
        elif self.is_open and received.endswith(b"\n"):
            self._received = bytearray()
            self._settle((int(received[:3]), received[4:]))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open:
            self._on_ended()
        self.is_open = False
        self._settle(None)

    def _settle(self, answer: Response | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)
