"""A small HTTP client."""

import asyncio
import contextlib
import http.client
import json
from typing import NamedTuple


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def tried(self):
        """The addresses of the pods that an ingress has tried, in order."""
        peers = self.headers.get("X-Tried", "").split(", ")
        return [peer.rpartition(":")[0].strip("[]") for peer in peers if peer]

    @property
    def outcome(self):
        """The address of the pod that answered, or else the status."""
        return self.headers.get("X-Pod") or self.status


def connect(port, host="127.0.0.1", seconds=30):
    return http.client.HTTPConnection(host, port, timeout=seconds)


def exchange(connection, path, body=None, headers=None, method=None):
    if body is not None and not isinstance(body, bytes | str):
        body = json.dumps(body, separators=(",", ":"))
    try:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise ConnectionError(f"{path}: {error!r}") from error


def request(port, path, body=None, headers=None, host="127.0.0.1", seconds=30):
    with contextlib.closing(connect(port, host, seconds)) as connection:
        return exchange(connection, path, body, headers)


async def fetch(port, target, headers, seconds):
    """The whole response as text, or "" if none came in time.

    A reload closes connections that have not sent a request yet, so it tries twice.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for _ in range(2):
                with contextlib.suppress(ConnectionError):
                    reader, writer = await asyncio.open_connection("127.0.0.1", port)
                    with contextlib.closing(writer):
                        writer.write(f"GET {target} HTTP/1.0\r\n{headers}\r\n".encode())
                        if text := await reader.read():
                            return text.decode()
    return ""
