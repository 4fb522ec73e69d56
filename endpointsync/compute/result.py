"""What becomes of a backend: one of three results, and the entry that two of them carry."""

from dataclasses import dataclass
from typing import NamedTuple

from endpointsync.compute.reasons import Reason


class Entry(NamedTuple):
    """What nginx is told about one backend."""

    service: str
    identities: tuple[str, ...]  # Lua uses the entry only for a definition with one of these
    peers: str
    draining: str  # terminating pods that keep their sticky sessions
    last_resort: str = ""  # addresses for a request with no peer left, if the controller lists them
    canary: str = ""  # the canary rules under which the peers have entered
    ejected: str = ""  # those of the peers that accept no connection; never all of them

    @property
    def size(self) -> int:
        return len(self.peers) + len(self.draining) + len(self.last_resort) + len(self.ejected)

    @property
    def usable(self) -> list[str]:
        ejected = set(self.ejected.split())
        return [peer for peer in self.peers.split() if peer not in ejected]


@dataclass(frozen=True, slots=True)
class Fresh:
    """The list is what the objects give now."""

    entry: Entry


@dataclass(frozen=True, slots=True)
class Kept:
    """An earlier list stays, less the pods that have left it."""

    entry: Entry
    reason: Reason


@dataclass(frozen=True, slots=True)
class Left:
    """nginx uses the controller's list."""

    reason: Reason


Result = Fresh | Kept | Left
