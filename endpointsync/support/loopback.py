"""One HTTP/1.0 exchange on loopback, with our Lua module or with the running sidecar.

nginx's status port keeps no connection alive, and a general client's set-up for a new one is a
large part of what a change costs. This one sends in the turn of the event loop that it is called
in, and knows no proxy.
"""

import asyncio
import errno
import os
import re
import socket

_HEAD = re.compile(rb"HTTP/1\.\d (\d{3}) .*?\r\n\r\n", re.DOTALL)
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_IN_PROGRESS = (0, errno.EINPROGRESS)


async def _read_to_end(connection: socket.socket, deadline: float) -> bytearray:
    loop, received = asyncio.get_running_loop(), bytearray()
    ended: asyncio.Future[OSError | None] = loop.create_future()

    def end(error: OSError | None) -> None:
        if not ended.done():
            ended.set_result(error)

    def read() -> None:
        try:
            if chunk := connection.recv(65536):
                received.extend(chunk)
            else:
                end(None)
        except BlockingIOError:
            pass
        except OSError as error:
            end(error)

    loop.add_reader(connection.fileno(), read)
    timer = loop.call_at(deadline, end, TimeoutError())
    try:
        if error := await ended:
            raise error
    finally:
        timer.cancel()
        loop.remove_reader(connection.fileno())
    return received


async def exchange(host: str, port: int, request: bytes, seconds: float) -> tuple[int, bytearray]:
    """Returns the status and the whole body, or raises OSError. `host` is an IP address."""
    loop = asyncio.get_running_loop()
    family, deadline = socket.AF_INET6 if ":" in host else socket.AF_INET, loop.time() + seconds
    with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        if (code := connection.connect_ex((host, port))) not in _IN_PROGRESS:
            raise OSError(code, os.strerror(code))
        try:
            sent = connection.send(request)
        except BlockingIOError:  # it is still connecting
            sent = 0
        if sent < len(request):
            async with asyncio.timeout_at(deadline):
                await loop.sock_sendall(connection, request[sent:])
        received = await _read_to_end(connection, deadline)
    head = _HEAD.match(received)
    length = head and _LENGTH.search(head[0])
    if not head or (length and int(length[1]) != len(received) - head.end()):
        raise ConnectionError("the answer was cut short")
    status, start = int(head[1]), head.end()
    del received[:start]
    return status, received
