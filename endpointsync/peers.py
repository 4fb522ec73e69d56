"""Addresses and lists of peers. A list is one string: "192.0.2.1:80 [2001:db8::1]:80"."""

import ipaddress
import re

_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"  # leading zeros are decimal, to nginx as to Kubernetes
_POD_IPV4 = re.compile(rf"(?!0+\.|127\.|169\.254\.){_OCTET}(?:\.{_OCTET}){{3}}", re.ASCII)
_IPV6_TEXT = re.compile(r"[0-9a-fA-F:.]+")


def is_pod_address(address: str) -> bool:
    """Loopback, unspecified and link-local addresses are no pod's. peers.lua must agree."""
    if _POD_IPV4.fullmatch(address):
        return True
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return bool(_IPV6_TEXT.fullmatch(address) and parsed.packed[0] and not parsed.is_link_local)


def join(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_of(peer: str) -> str:
    return peer.rpartition(":")[0].strip("[]")


def size(peers: str) -> int:
    return peers.count(" ") + 1 if peers else 0


def digest(peers: str) -> int:
    """The same for lists that are equal as sets. It means nothing outside this process."""
    return hash(frozenset(peers.split()))
