"""A minimal HTTP/1.0 client, for requests to our Lua module in nginx or to the running sidecar.

nginx's status port keeps no connection alive, so each request needs a new one. Used that way, this
client takes a third of the time that aiohttp's does. It also never goes through a proxy.
"""

import asyncio
import errno
import os
import re
import socket
from collections.abc import Awaitable, Callable

_HEAD = re.compile(rb"HTTP/1\.\d (\d{3}) .*?\r\n\r\n", re.DOTALL)
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNK_BYTES = 65536

Consumer = Callable[[bytearray], Awaitable[None]]


async def exchange(
    host: str, port: int, request: bytes, seconds: float, consume: Consumer | None = None
) -> tuple[int, bytearray]:
    """Sends a request, and returns the status and body, or raises OSError. `host` is an IP address.

    `consume` lets the caller process a large body in pieces. If the status is 200, it is called
    with the buffer each time that more has arrived, and may delete what it has processed. The time
    limit then applies to each piece, and the returned body is what `consume` has left.
    """
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    head, body, size = None, bytearray(), 0
    with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        if (code := connection.connect_ex((host, port))) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        async with asyncio.timeout(seconds) as limit:
            await loop.sock_sendall(connection, request)  # this also waits for the connection
            while chunk := await loop.sock_recv(connection, _CHUNK_BYTES):
                body += chunk
                size += len(chunk)
                if not head and (head := _HEAD.match(bytes(body[:_CHUNK_BYTES]))):
                    del body[: head.end()]
                if consume and head and head[1] == b"200":
                    limit.reschedule(loop.time() + seconds)
                    await consume(body)
                if len(chunk) == _CHUNK_BYTES:
                    # While data is waiting, a read returns at once and lets no other task run.
                    await asyncio.sleep(0)
    length = head and _LENGTH.search(head[0])
    if not head or (length and int(length[1]) != size - head.end()):
        raise ConnectionError("the answer was cut short")
    return int(head[1]), body
