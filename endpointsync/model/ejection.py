"""Decides which dead pods a backend can do without.

A *peer* is a pod's "address:port". It is *ejected*, that is left out of a backend, when Kubernetes
calls it ready but it accepts no TCP connection. The eject package makes those health checks. This
file has their results, the limit on ejections, and an index to find a peer's backends.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.model import peers


class ConnectResult(enum.StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    SILENT = "silent"  # the connect got no reply
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"  # the fault is on our side, such as having no free port
    INHERITED = "inherited"  # an earlier sidecar ejected the pod, and did not record why


DEAD = frozenset({ConnectResult.REFUSED, ConnectResult.SILENT, ConnectResult.UNREACHABLE})

MEANING = {
    ConnectResult.REFUSED: "it refuses connections",
    ConnectResult.SILENT: "it does not answer connects",
    ConnectResult.UNREACHABLE: "the network has no way to it",
    ConnectResult.INHERITED: "it was out when the sidecar restarted, and has accepted no connection"
    " since",
}


class Ejection(NamedTuple):
    cause: ConnectResult
    at: float


def choose_ejected(listed: list[str], dead: Mapping[str, Ejection]) -> list[str]:
    """Returns the dead peers to eject from a backend's list. If that would be all, it returns none.

    Peers that are dead for another cause than a refusal take up at most half of the list, the
    longest dead first. An overloaded pod can look the same, and ejecting it overloads the rest.
    """
    found = [peer for peer in listed if peer in dead]
    silent = [peer for peer in found if dead[peer].cause is not ConnectResult.REFUSED]
    spared = sorted(silent, key=lambda peer: dead[peer].at)[len(listed) // 2 :]
    found = [peer for peer in found if peer not in spared]
    return found if len(found) < len(listed) else []


class BackendsByPeer:
    """An index from peers, or addresses, to the backends that have them in some list."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, ...]] = {}  # by the peer's hash, which takes less memory
        self._lists: dict[str, str] = {}  # the last list of each backend

    def __len__(self) -> int:
        return len(self._lists)

    def of(self, peer: str) -> tuple[str, ...]:
        """The names of the backends that have this peer or address."""
        return self._names.get(hash(peer), ())

    def put(self, name: str, listed: str) -> None:
        """Replaces a backend's list, which has spaces between its items. "" removes it."""
        before = self._lists.pop(name, "")
        if listed:
            self._lists[name] = listed
        if listed == before:
            return
        old, new = (set(each.split()) for each in peers.without_common_ends(before, listed))
        for key in map(hash, old - new):
            if others := tuple(each for each in self._names.pop(key) if each != name):
                self._names[key] = others
        own = (name,)
        for key in map(hash, new - old):
            self._names[key] = self._names.get(key, ()) + own
