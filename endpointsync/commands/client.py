"""Lets a command ask the running sidecar over HTTP, and print the answer as text or JSON."""

import ipaddress
import json
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlencode

from endpointsync.commands import CommandError
from endpointsync.config.local import Address, LocalSettings
from endpointsync.support import loopback


def _address(settings: LocalSettings) -> Address:
    host, port = settings.health_addr
    return Address(host if ipaddress.ip_address(host).is_loopback else "127.0.0.1", port)


async def _get(address: Address, target: str, seconds: float) -> tuple[int, bytearray]:
    return await loopback.exchange(*address, f"GET {target} HTTP/1.0\r\n\r\n".encode(), seconds)


async def is_unhealthy(settings: LocalSettings, seconds: float) -> bool:
    """Whether /healthz reports a problem. It is False if no answer comes within `seconds`."""
    try:
        status, _ = await _get(_address(settings), "/healthz", seconds)
    except (OSError, ValueError):
        return False
    return status != 200


async def ask(settings: LocalSettings, route: str, seconds: float = 10, **query: str) -> Any:
    """Calls one of the sidecar's routes and returns its JSON. Raises CommandError unless a 200
    comes within `seconds`. It always calls on loopback, because most routes refuse other
    callers."""
    address, target = _address(settings), f"/{route}?{urlencode(query, errors='replace')}"
    try:
        status, body = await _get(address, target, seconds)
        answer = json.loads(body)
    except (OSError, ValueError) as error:
        detail = str(error) or "it did not answer in time"
        raise CommandError(f"no sidecar answers at {address}: {detail}") from error
    if status != 200:
        raise CommandError(answer["error"])
    return answer


def show(document: Any, as_json: bool, render: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(document, indent=2))
        return
    # Control characters are escaped, so that text from the cluster cannot send commands to the
    # operator's terminal.
    for line in render(document):
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line).rstrip())
