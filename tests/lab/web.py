"""A small blocking HTTP client."""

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
