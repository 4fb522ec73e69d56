"""The pods that Kubernetes has dropped from a list, and what nginx may still do with them.

Outside a wait, those that are still in the slices are the last resort. In a wait, those that still
serve stay in use. Kubernetes tells us nothing more of a pod that has left the slices, so we look
out for its address in those of other Services.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from endpointsync.model import peers
from endpointsync.model.objects import UNKNOWN_POD, Endpoint, Slice, State


class Fate(enum.Enum):
    GONE = "it has left the slices, and has most likely exited"
    TAKEN = "another pod has its address and port"


@dataclass(slots=True, eq=False)
class Dropped:
    """One peer of one backend."""

    service: str
    address: str
    port: int
    pod: int
    state: State | Fate
    in_slices: bool = True
    is_listed: bool = False  # by the controller

    @property
    def serves(self) -> bool:
        return self.state in (State.READY, State.DRAINING)

    def follow(self, own: Endpoint | None, waiting: bool) -> None:
        """Takes what its own Service's slices have at its address."""
        if own and (own.pod != self.pod or self.state is not Fate.TAKEN):
            self.pod, self.state = own.pod, own.state
        elif not own and self.state is not Fate.TAKEN:
            # Slices are also dealt out afresh or deleted, while their pods go on serving.
            has_exited = self.in_slices and self.state is not State.READY
            self.state = self.state if waiting and not has_exited else Fate.GONE
        self.in_slices = own is not None

    def turned_up(self, other: Endpoint, where: Slice, is_new: bool) -> bool:
        """Takes a change in another Service's slice. Returns whether that tells us something."""
        before = self.state
        if other.pod == self.pod != UNKNOWN_POD:  # one pod is often in several Services
            if not self.in_slices and isinstance(self.state, State):
                self.state = other.state
        elif is_new and not (self.is_listed and self._may_still_serve(other, where)):
            self.state = Fate.TAKEN
        return self.state is not before

    def _may_still_serve(self, other: Endpoint, where: Slice) -> bool:
        """Dropping such a pod would be worse than stock, which goes on using it."""
        is_near = where.service.partition("/")[0] == self.service.partition("/")[0]
        if is_near and self.pod == UNKNOWN_POD != other.pod:
            return True  # we have only the controller's word for it, so it may be that very pod
        # Pods on the node's network share its address.
        return bool(where.ports) and all(port.number != self.port for port in where.ports)


def _by_address(each: Slice) -> dict[str, Endpoint]:
    return {endpoint.address: endpoint for endpoint in each.endpoints}


def by_address(slices: Sequence[Slice]) -> dict[str, Endpoint]:
    found: dict[str, Endpoint] = {}
    for each in slices:
        found |= each.derived(_by_address)
    return found


def find(addresses: Set[str], slices: Sequence[Slice]) -> dict[str, Endpoint]:
    found: dict[str, Endpoint] = {}
    for each in slices if addresses else ():
        known = each.derived(_by_address)
        for address in known.keys() & addresses:
            found[address] = known[address]
    return found


def _draining(each: Slice) -> list[str]:
    wanted = State.DRAINING  # looking a member up takes longer than the rest of a turn
    return [endpoint.address for endpoint in each.endpoints if endpoint.state is wanted]


def draining(slices: Sequence[Slice]) -> set[str]:
    """The addresses of the terminating pods that still serve."""
    return {address for each in slices for address in each.derived(_draining)}


def replaced(
    listed: str, was: Sequence[Slice], known: Iterable[Dropped], now: Sequence[Slice]
) -> set[str]:
    """The peers at whose address the slices have another pod than when we last saw one there."""
    before: dict[str, Dropped | Endpoint] = {
        **{pod.address: pod for pod in known},
        **by_address(was),
    }
    after = by_address(now)
    changed = {each for each in before.keys() & after.keys() if before[each].pod != after[each].pod}
    return {peer for peer in listed.split() if peers.address_of(peer) in changed}


def new(service: str, peer: str, was: Mapping[str, Endpoint], was_in_use: bool) -> Dropped:
    """`was` is what the slices had before."""
    address, port = peers.address_of(peer), peer.rpartition(":")[2]
    unseen = Endpoint(address, State.READY, ())
    last = was.get(address, unseen)
    state = Fate.GONE if last is unseen and not was_in_use else last.state
    return Dropped(service, address, int(port) if port.isdecimal() else 0, last.pod, state)
