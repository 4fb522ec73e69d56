"""What a pod does with a TCP connect, and the record of one that is out for accepting none."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.model import peers


class ConnectResult(enum.StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    SILENT = "silent"
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"  # the fault is on our side, such as having no free port
    INHERITED = "inherited"  # an earlier sidecar heard it, and nginx's entry does not say which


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


def among(listed: list[str], dead: Mapping[str, Ejection]) -> list[str]:
    """The peers that leave a list: never all. Silence takes at most half, the longest silent
    first, because overload can look the same, and would then spread to the rest."""
    found = [peer for peer in listed if peer in dead]
    silent = [peer for peer in found if dead[peer].cause is not ConnectResult.REFUSED]
    spared = sorted(silent, key=lambda peer: dead[peer].at)[len(listed) // 2 :]
    found = [peer for peer in found if peer not in spared]
    return found if len(found) < len(listed) else []


class Holders:
    """An index from peers, or addresses, to the backends that have them in some list."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, ...]] = {}  # by its hash, which takes less memory
        self._lists: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._lists)

    def of(self, peer: str) -> tuple[str, ...]:
        return self._names.get(hash(peer), ())

    def put(self, name: str, listed: str) -> None:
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
