"""A TCP relay in front of the real API server or of etcd. It can lag, go silent or refuse."""

import collections
import contextlib
import select
import socket
import socketserver
import threading
import time

from tests.lab.cluster import PORT
from tests.lab.process import until


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connections.add(self)
        try:
            if not self.server.refusing:
                self._relay(self.server, self.request)
        finally:
            self.server.connections.remove(self)

    def _relay(self, relay, client):
        generation = relay.generation
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", relay.target)) as server,
        ):
            if relay.as_proxy:
                relay.proxied.append(client.recv(4096).split(b" HTTP/")[0].decode())
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other, answers = {client: server, server: client}, collections.deque()
            while not relay.refusing:
                for source in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if generation != relay.generation or relay.silent:
                        continue
                    if source is client:
                        server.sendall(data)
                    else:
                        answers.append((time.monotonic(), data))
                while answers and answers[0][0] + relay.lag <= time.monotonic():
                    client.sendall(answers.popleft()[1])


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, as_proxy=False, target=PORT):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.as_proxy, self.proxied = self.server_address[1], as_proxy, []
        self.url = f"https://127.0.0.1:{self.port}"
        self.generation, self.silent, self.refusing = 0, False, False
        self.lag = 0  # of all that the server sends, in seconds
        self.connections, self.target = set(), target  # a new target gets the new connections
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.refusing = True
        self.shutdown()
        self.server_close()

    def silence_open_connections(self):
        """They stay open and carry nothing more. New ones work."""
        self.generation += 1

    @contextlib.contextmanager
    def silence(self):
        """Nothing passes. The connections of that time never recover, as they have lost bytes."""
        self.silent = True
        try:
            yield
        finally:
            self.silence_open_connections()
            self.silent = False

    @contextlib.contextmanager
    def outage(self):
        """When the block begins, no connection is left that could still carry an event."""
        self.refusing = True
        try:
            until(lambda: not self.connections)
            yield
        finally:
            self.refusing = False
