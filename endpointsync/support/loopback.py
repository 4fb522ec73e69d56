"""One HTTP/1.0 exchange on loopback, with our Lua module or with the running sidecar.

nginx's status port keeps no connection alive, and with a new one each time this takes a third of
what aiohttp's client does. It also knows no proxy.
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
    """Returns the status and the whole body, or raises OSError. `host` is an IP address.

    `consume` is given the body of a 200 each time that it has grown, and may delete from it. The
    time limit is then for each piece.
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
                    await asyncio.sleep(0)  # a read that finds data does not give way by itself
    length = head and _LENGTH.search(head[0])
    if not head or (length and int(length[1]) != size - head.end()):
        raise ConnectionError("the answer was cut short")
    return int(head[1]), body
