"""Lists the TCP connects in this pod that have had no answer yet (state SYN_SENT).

The sidecar shares nginx's network namespace, so this shows which pods nginx is waiting to connect
to. It asks the kernel through netlink's sock_diag, which can filter by state. /proc/net/tcp has the
same facts, but also prints every established connection.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _SYN_SENT = 4, 20, 0x301, 2
_HEAD = struct.Struct("=IHH8x")  # length, type and flags
_QUERY = struct.Struct("=BB2xI48x")  # family, protocol and states
_ANSWER = struct.Struct("!4xHH16x16s")  # own port, and the other end's port and address
_STATUS = struct.Struct("=i")


class Connect(NamedTuple):
    # The other end's packed IP address, and its port.
    peer: tuple[bytes, int]
    own_port: int


def _dump(family: int) -> Iterator[Connect]:
    head = _HEAD.pack(_HEAD.size + _QUERY.size, _BY_FAMILY, _DUMP_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(head + _QUERY.pack(family, socket.IPPROTO_TCP, 1 << _SYN_SENT))
        while messages := memoryview(kernel.recv(65536)):
            while messages:
                length, kind, _ = _HEAD.unpack_from(messages)
                if kind != _BY_FAMILY:  # the end, or an error
                    if code := -_STATUS.unpack_from(messages, _HEAD.size)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                own_port, port, address = _ANSWER.unpack_from(messages, _HEAD.size)
                yield Connect((address[: 4 if family == socket.AF_INET else 16], port), own_port)
                messages = messages[length:]


async def sockets() -> set[Connect]:
    """Returns the unanswered connects, or raises OSError. The kernel walks all sockets to find
    them, so the query runs in a thread."""
    return await asyncio.to_thread(lambda: {*_dump(socket.AF_INET), *_dump(socket.AF_INET6)})
