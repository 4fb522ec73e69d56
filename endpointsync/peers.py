"""Addresses and lists of peers. A list is one string: "192.0.2.1:80 [2001:db8::1]:80"."""

import functools
import re
from socket import AF_INET, AF_INET6, inet_pton
from typing import Any

_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"  # leading zeros are decimal, to nginx as to Kubernetes
_POD_IPV4 = re.compile(rf"(?!0+\.|127\.|169\.254\.){_OCTET}(?:\.{_OCTET}){{3}}", re.ASCII)


def is_pod_address(address: str) -> bool:
    """Loopback, unspecified and link-local addresses are no pod's. peers.lua must agree."""
    if ":" not in address:
        return bool(_POD_IPV4.fullmatch(address))
    try:
        first, second = inet_pton(AF_INET6, address)[:2]
    except (OSError, ValueError):
        return False
    return first != 0 and not (first == 0xFE and 0x80 <= second < 0xC0)


def is_plain_ipv4(address: Any) -> bool:
    """A quick test that most pod addresses pass, and nothing else does. It takes no leading 0."""
    try:
        return inet_pton(AF_INET, address)[0] not in (0, 127, 169)
    except (OSError, TypeError, ValueError):
        return False


def join(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_of(peer: str) -> str:
    return peer.rpartition(":")[0].strip("[]")


def size(peers: str) -> int:
    return peers.count(" ") + 1 if peers else 0


@functools.lru_cache(maxsize=4)  # one change asks for the same two lists several times
def digest(peers: str) -> int:
    """The same for lists that are equal as sets. It means nothing outside this process."""
    return hash(frozenset(peers.split()))
