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


async def exchange(host: str, port: int, request: bytes, seconds: float) -> tuple[int, bytearray]:
    """Returns the status and the whole body, or raises OSError. `host` is an IP address."""
    loop, received = asyncio.get_running_loop(), bytearray()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        if (code := connection.connect_ex((host, port))) not in _IN_PROGRESS:
            raise OSError(code, os.strerror(code))
        try:
            sent = connection.send(request)
        except BlockingIOError:  # it is still connecting
            sent = 0
        async with asyncio.timeout(seconds):
            if sent < len(request):
                await loop.sock_sendall(connection, request[sent:])
            while chunk := await loop.sock_recv(connection, 65536):
                received += chunk
                if len(chunk) == 65536:
                    await asyncio.sleep(0)  # a read that finds data does not give way by itself
    head = _HEAD.match(received)
    length = head and _LENGTH.search(head[0])
    if not head or (length and int(length[1]) != len(received) - head.end()):
        raise ConnectionError("the answer was cut short")
    status, start = int(head[1]), head.end()
    del received[:start]
    return status, received
