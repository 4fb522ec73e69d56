"""Asking the running sidecar, and printing an answer."""

import ipaddress
import json
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlencode

from endpointsync.commands import CommandError
from endpointsync.config.local import Address, Local
from endpointsync.support import loopback


async def ask(settings: Local, route: str, seconds: float = 10, **query: str) -> Any:
    host, port = settings.health_addr
    host = host if ipaddress.ip_address(host).is_loopback else "127.0.0.1"
    request = f"GET /{route}?{urlencode(query, errors='replace')} HTTP/1.0\r\n\r\n".encode()
    try:
        status, body = await loopback.exchange(host, port, request, seconds)
        answer = json.loads(body)
    except (OSError, ValueError) as error:
        detail = str(error) or "it did not answer in time"
        raise CommandError(f"no sidecar answers at {Address(host, port)}: {detail}") from error
    if status != 200:
        raise CommandError(answer["error"])
    return answer


def show(document: Any, as_json: bool, render: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(document, indent=2))
        return
    for line in render(document):  # text from the cluster must not drive the terminal
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line).rstrip())
