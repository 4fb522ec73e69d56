"""Pods that a backend goes on using after its Service has stopped offering them.

Those are the pods of a kept list, and the terminating pods that serve as a last resort. Kubernetes
will not tell us when they are gone, so each is dropped as soon as its address turns up elsewhere.
"""

from collections.abc import Iterable, Sequence, Set

from endpointsync.compute import peers
from endpointsync.compute.objects import UNKNOWN_POD, Endpoint, Slice, State

_TERMINATING = (State.DRAINING, State.STOPPING)


def _terminating_in(each: Slice) -> dict[str, int]:
    return {e.address: e.pod for e in each.endpoints if e.state in _TERMINATING}


def _addresses_in(each: Slice) -> list[str]:
    return [e.address for e in each.endpoints]


def terminating(slices: Sequence[Slice]) -> dict[str, int]:
    """The address and identity of each terminating pod."""
    found: dict[str, int] = {}
    for each in slices:
        found |= each.derived(_terminating_in)
    return found


class Leftovers:
    """One backend's. The cache tells it of every change in a slice."""

    def __init__(self, service: str) -> None:
        self.service = service
        self.reused: set[str] = set()  # addresses that another pod has now
        self._unready: set[str] = set()  # kept pods that another Service shows as not ready
        self._kept: dict[str, int] = {}
        self._terminating: dict[str, int] = {}
        self._last_seen: Set[str] = frozenset()  # the last terminating pods that both sides had
        self._theirs = ""  # the controller's list
        self._listed: set[str] = set()  # its addresses

    def __bool__(self) -> bool:
        return bool(self._kept or self._terminating)

    def notice(
        self, service: str, changed: Iterable[Endpoint], known: Set[tuple[str, int]]
    ) -> bool:
        """Takes the endpoints that have changed in a slice, which had the `known` addresses and
        pods before. Returns whether that tells us something.

        One pod is often in several Services. Then its identity shows that it is still there, and
        the other slice says whether it is ready.
        """
        if service == self.service:
            return False
        before = self.reused.copy(), self._unready.copy()
        for each in changed:
            ours = self._kept.get(each.address, self._terminating.get(each.address))
            if ours is None:
                continue
            if ours == UNKNOWN_POD or ours != each.pod:
                if (each.address, each.pod) not in known:
                    self.reused.add(each.address)
            elif each.state is State.UNREADY:
                self._unready.add(each.address)
            else:
                self._unready.discard(each.address)
        return (self.reused, self._unready) != before

    def inherit(self, last_resort: str) -> None:
        self._terminating = dict.fromkeys(last_resort.split(), UNKNOWN_POD) | self._terminating

    def keep(self, listed: str, slices: Sequence[Slice]) -> str:
        """What is left of a list: the pods that are ready in the slices, if any are known."""
        addresses = {peer: peers.address_of(peer) for peer in listed.split()}
        ready = dict.fromkeys(addresses.values(), UNKNOWN_POD)
        if slices:
            ready = {
                e.address: e.pod for s in slices for e in s.endpoints if e.state is State.READY
            }
        self._kept = {address: ready[address] for address in addresses.values() if address in ready}
        self._unready &= self._kept.keys()
        usable = self._kept.keys() - self.reused - self._unready
        return " ".join(peer for peer, address in addresses.items() if address in usable)

    def last_resort(self, slices: Sequence[Slice], theirs: str) -> set[str]:
        """The addresses to fall back on. nginx uses those that the controller lists, in `theirs`.

        A pod that has left the slices has most likely exited, so it counts only if no other does.
        Then the last to leave come first: a new selector takes pods out that still answer.
        """
        present = terminating(slices)
        if theirs != self._theirs:
            self._theirs, self._listed = theirs, set(map(peers.address_of, theirs.split()))
        listed = self._listed
        missing = (self._terminating.keys() - present.keys()) & listed
        if missing:
            missing.difference_update(*(each.derived(_addresses_in) for each in slices))
        gone = {address: self._terminating[address] for address in missing}
        self._terminating = gone | present
        self.reused &= self._terminating.keys() | self._kept.keys()
        usable = present.keys() - self.reused
        if both := usable & listed:
            self._last_seen = both
            return usable
        left = self._terminating.keys() - self.reused
        return usable | (left & self._last_seen) if left & self._last_seen & listed else left
