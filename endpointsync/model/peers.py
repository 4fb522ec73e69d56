"""Checks pod addresses, and compares and searches lists of peers.

A *peer* is a pod's address with its port. A list of peers is one string with spaces between them:
"192.0.2.1:80 [2001:db8::1]:80".
"""

import bisect
import functools
import ipaddress
import re

# An octet may have leading zeros. Both nginx and Kubernetes read it as decimal.
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_PLAIN_OCTET = r"(?:1\d\d|2[0-4]\d|25[0-5]|[1-9]?\d)"
_POD_IPV4, _PLAIN_POD_IPV4 = (
    re.compile(rf"(?!0+\.|127\.|169\.254\.){octet}(?:\.{octet}){{3}}", re.ASCII)
    for octet in (_OCTET, _PLAIN_OCTET)
)
PLAIN_IPV4 = _PLAIN_POD_IPV4.fullmatch  # matches a pod's address that has no leading zeros
_LEADING_ZERO = re.compile(r"(?:^|\.)0\d+(?:\.|$)")
_LONG_LIST = 2000  # from this many characters on, splitting a list costs more than searching it


def is_pod_address(address: str) -> bool:
    """Whether a pod can have this address. Loopback, unspecified and link-local addresses would
    reach the node itself. control/addresses.lua makes the same check in nginx."""
    if ":" not in address:
        return bool(_POD_IPV4.fullmatch(address))
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return False
    # The prefix ::/8 holds the loopback, unspecified and IPv4-mapped addresses.
    return parsed.packed[0] != 0 and not parsed.is_link_local and not parsed.scope_id


def has_leading_zero(address: str) -> bool:
    return bool(_LEADING_ZERO.search(address))


def join(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_of(peer: str) -> str:
    return peer.rpartition(":")[0].strip("[]")


def parse(peer: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    """Returns the address and the port. The peer must be valid, as those in our own lists are."""
    address, port = address_of(peer), int(peer.rpartition(":")[2])
    if ":" in address:
        return ipaddress.IPv6Address(address), port
    return ipaddress.IPv4Address(bytes(map(int, address.split(".")))), port


def has(peers: str, peer: str) -> bool:
    return " " not in peer and f" {peer} " in f" {peers} "


def size(peers: str) -> int:
    return peers.count(" ") + 1 if peers else 0


@functools.lru_cache(maxsize=4)
def _remembered_set(peers: str) -> frozenset[str]:
    return frozenset(peers.split())


def as_set(peers: str) -> frozenset[str]:
    """Returns the peers as a set. The last few long lists are cached, because each event of a large
    backend needs its last list, its new one and the ingress controller's several times."""
    return _remembered_set(peers) if len(peers) >= _LONG_LIST else frozenset(peers.split())


def digest(peers: str) -> int:
    """Returns a hash that ignores the peers' order. It means nothing outside this process."""
    return hash(as_set(peers))


def are_same(one: str, other: str) -> bool:
    return one == other or as_set(one) == as_set(other)


def without_common_ends(one: str, other: str) -> tuple[str, str]:
    """Strips from two long lists the peers with which both begin and both end.

    After a change of one EndpointSlice, little is left, so the caller has less to split and
    compare.
    """
    if min(len(one), len(other)) < _LONG_LIST:
        return one, other
    same = bisect.bisect(range(1, len(one)), False, key=lambda n: not other.startswith(one[:n]))
    start = one.rfind(" ", 0, same) + 1
    one, other = one[start:], other[start:]
    same = bisect.bisect(range(1, len(one)), False, key=lambda n: not other.endswith(one[-n:]))
    _, space, end = one[len(one) - same :].partition(" ")
    return one.removesuffix(space + end), other.removesuffix(space + end)


def is_pod_peer(peer: str) -> bool:
    return is_pod_address(address_of(peer))


def with_addresses(peers: str, addresses: str) -> list[str]:
    wanted = set(addresses.split())
    return [peer for peer in peers.split() if address_of(peer) in wanted]
