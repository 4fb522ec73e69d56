"""Pods that cannot keep up: few threads, a short listen queue, and no kept-alive connections."""

import contextlib
import socket
import threading
import time
from pathlib import Path

PORT = 7070


def _serve(listener, address, seconds):
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with contextlib.suppress(OSError), connection:
            if connection.recv(65536):
                time.sleep(seconds)
                head = f"HTTP/1.0 200 OK\r\nX-Pod: {address}\r\nContent-Length: 0\r\n\r\n"
                connection.sendall(head.encode())


@contextlib.contextmanager
def pods(addresses, threads=2, seconds=0.1, queue=8):
    with contextlib.ExitStack() as stack:
        for address in addresses:
            listener = stack.enter_context(socket.create_server((address, PORT), backlog=queue))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)  # which ends the threads
            for _ in range(threads):
                threading.Thread(
                    target=_serve, args=(listener, address, seconds), daemon=True
                ).start()
        yield


def dropped_connects():
    """How many have met a full listen queue in the lab's network."""
    names, values = Path("/proc/net/netstat").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), values.split(), strict=True))["ListenOverflows"])
