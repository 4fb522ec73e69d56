"""When each pod of a backend came and went. A covered request gets the list as it was at a change.

Times are resource versions here, because each kind of object has its own watch, and a pod's event
can reach us seconds before the event of a rule that was written first.

A pod is *born* in a backend when we first see its address, port and uid ready there. An entry has
a birth as "version.uid", such as "5120.3fa9", and a removed pod as "peer,standing,left,birth".
"""

import enum
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.cache import Cache
from endpointsync.model.entry import Entry
from endpointsync.model.objects import UNKNOWN_POD, Endpoint, Slice, State

_SERVING = (State.READY, State.DRAINING)
_Holder = tuple[str, int]  # another Service that has a pod's address, and the uid that it has there


class Standing(enum.StrEnum):
    """Of a pod that the Service's slices no longer give as ready on this port."""

    SERVING = "serving"  # the slices have it as terminating but serving, or on another port
    STOPPED = "stopped"  # they have it as not serving
    KEPT = "kept"  # it was ready when it went missing, and stays in the list for now
    GONE = "gone"  # it has left the slices
    TAKEN = "taken"  # another pod has its address


class Removed(NamedTuple):
    standing: Standing
    left: int  # the version at which it left the list
    born: int  # 0 if only the controller's list can bring it back into use
    uid: int
    others: frozenset[_Holder] | None = None  # who else had its address when it left

    @property
    def in_slices(self) -> bool:
        return self.standing in (Standing.SERVING, Standing.STOPPED)


class Pods(NamedTuple):
    peers: str = ""  # the ready pods, and the kept ones
    births: str = ""
    removed: Mapping[str, Removed] = {}  # by peer


class Moment(NamedTuple):
    """The circumstances of one update of a backend."""

    service: str
    slices: Sequence[Slice]
    listed: str  # by the controller
    version: int  # what comes or goes now gets this one
    # The Service differs from the post, or has no slices. Slices are then deleted or dealt out
    # afresh while their pods go on serving, so a ready pod that leaves them is kept.
    keeps: bool
    has_port: bool  # or else the slices give no list, although they may have ready pods
    has_gap: bool  # we may have missed that such a pod was terminating


def _by_address(each: Slice) -> dict[str, Endpoint]:
    return {endpoint.address: endpoint for endpoint in each.endpoints}


def by_address(slices: Sequence[Slice]) -> dict[str, Endpoint]:
    found: dict[str, Endpoint] = {}
    for each in slices:
        found |= each.derived(_by_address)
    return found


def _draining(each: Slice) -> list[str]:
    wanted = State.DRAINING  # looking a member up takes longer than the rest of a turn
    return [endpoint.address for endpoint in each.endpoints if endpoint.state is wanted]


def _birth(version: int, uid: int) -> str:
    return f"{version}.{uid:x}"


def _read_birth(text: str) -> tuple[int, int]:
    version, _, uid = text.partition(".")
    return int(version), int(uid, 16)


def versions_of_births(entry: Entry) -> Iterator[tuple[str, int]]:
    for peer, birth in zip(entry.peers.split(), entry.births.split(), strict=False):
        yield peer, _read_birth(birth)[0]


def write_removed(removed: Mapping[str, Removed]) -> str:
    return " ".join(
        f"{peer},{pod.standing},{pod.left},{_birth(pod.born, pod.uid)}"
        for peer, pod in removed.items()
    )


def read(entry: Entry) -> Pods:
    removed = {}
    for peer, standing, left, birth in (each.split(",") for each in entry.removed.split()):
        removed[peer] = Removed(Standing(standing), int(left), *_read_birth(birth))
    return Pods(entry.peers, entry.births, removed)


def drop_unlisted(before: Pods, listed: str) -> Pods:
    """A pod that both we and the controller have removed is of no more use to any request."""
    is_listed = peers.as_set(listed) if before.removed else ()
    removed = {
        peer: pod if peer in is_listed else pod._replace(born=0)
        for peer, pod in before.removed.items()
    }
    return before._replace(removed=removed) if removed else before


def _has_taken(peer: str, pod: Removed, other: Endpoint, where: Slice, moment: Moment) -> bool:
    """Whether the endpoint in another Service's slice is another pod, in this one's place."""
    is_new = (where.service, other.short_uid) not in (pod.others or ())
    is_near = where.service.partition("/")[0] == moment.service.partition("/")[0]
    if UNKNOWN_POD not in (pod.uid, other.short_uid):
        is_another = other.short_uid != pod.uid and (is_new or not pod.in_slices)
    elif other.short_uid != UNKNOWN_POD and is_near:
        # Only the controller has told us of our pod. It may be this one, in a renamed Service.
        is_another = not (moment.keeps or pod.in_slices)
    else:
        is_another = is_new or not (pod.in_slices or is_near)
    if not is_another or not where.ports:
        return is_another
    # Pods on the node's network share its address, and stock goes on using ours.
    port = int(peer.rpartition(":")[2])
    return any(each.number == port for each in where.ports) or not (
        pod.in_slices or peers.has(moment.listed, peer)
    )


def _follow_removed(
    peer: str, pod: Removed, own: Endpoint | None, moment: Moment, cache: Cache
) -> Removed:
    if own and own.short_uid != pod.uid:
        pod = Removed(Standing.GONE, pod.left, 0, own.short_uid)  # the Service's next pod is there
    if pod.standing is Standing.TAKEN:
        return pod
    is_ready = own is None or (own.state is State.READY and not moment.has_port)
    if pod.standing is Standing.KEPT and pod.born and moment.keeps and is_ready:
        standing = Standing.KEPT
    elif own:
        standing = Standing.SERVING if own.state in _SERVING else Standing.STOPPED
    else:
        standing = Standing.GONE
    address = peers.address_of(peer)
    others = [
        (each.derived(_by_address)[address], each)
        for each in cache.slices_with(address)
        if each.service != moment.service
    ]
    if pod.others is None:
        pod = pod._replace(
            others=frozenset((where.service, each.short_uid) for each, where in others)
        )
    if standing is not pod.standing:
        pod = pod._replace(standing=standing)
    for other, where in others:
        if _has_taken(peer, pod, other, where, moment):
            return pod._replace(standing=Standing.TAKEN)
        is_itself = other.short_uid == pod.uid != UNKNOWN_POD  # as after its Service was renamed
        if is_itself and standing is Standing.KEPT and other.state not in _SERVING:
            pod = pod._replace(standing=Standing.GONE)
    return pod


def _is_usable(peer: str) -> bool:
    """The controller lists whatever the slices have, such as a host name or port 0."""
    port = peer.rpartition(":")[2]
    return peers.is_pod_peer(peer) and port.isdecimal() and 0 < int(port) < 65536


def _first_record(peer: str, birth: str | None, moment: Moment) -> Removed:
    """For a pod that has just left our list or, without a birth, that only the controller has."""
    if birth is None:
        return Removed(Standing.GONE, moment.version, 0, UNKNOWN_POD)
    was_ready = not moment.has_gap or peers.has(moment.listed, peer)
    standing = Standing.KEPT if was_ready else Standing.GONE
    return Removed(standing, moment.version, *_read_birth(birth))


def follow(before: Pods, ready: str, moment: Moment, cache: Cache) -> Pods:
    """From a backend's pods until now, and the list that its slices give now."""
    present = by_address(moment.slices)
    births = dict(zip(before.peers.split(), before.births.split(), strict=False))
    is_listed, is_ready = peers.as_set(moment.listed), peers.as_set(ready)
    removed = {}
    for peer in sorted(is_listed.union(births, before.removed) - is_ready):
        pod = before.removed.get(peer) or _first_record(peer, births.get(peer), moment)
        own = present.get(peers.address_of(peer))
        if pod.born or _is_usable(peer):
            pod = _follow_removed(peer, pod, own, moment, cache)
            if own or peer in is_listed or pod.standing is Standing.KEPT:
                removed[peer] = pod
    for peer, pod in before.removed.items():
        births[peer] = _birth(pod.born, pod.uid) if pod.born else ""

    kept = [peer for peer, pod in removed.items() if pod.standing is Standing.KEPT]
    in_use = " ".join([*ready.split(), *kept]) if kept else ready
    if (kept or before.removed) and peers.are_same(in_use, before.peers):
        in_use = before.peers  # another order would reshuffle the subsets of a hashed backend
    found = []
    for peer in in_use.split():
        birth = births.get(peer, "")
        if peer in is_ready:
            ending = f".{present[peers.address_of(peer)].short_uid:x}"
            birth = birth if birth.endswith(ending) else f"{moment.version}{ending}"
        found.append(birth or _birth(removed[peer].born, removed[peer].uid))
    pods = Pods(in_use, " ".join(found), removed or Pods().removed)
    return drop_unlisted(pods, moment.listed) if is_ready == is_listed and not kept else pods


def _addresses(found: Set[str]) -> str:
    return " ".join(sorted(filter(peers.is_pod_address, found)))


def last_resort(pods: Pods, slices: Sequence[Slice], is_blind: bool) -> str:
    """The addresses to which a request with no ready pod left may go, if the controller lists them.

    A post that we have yet to read may list any terminating pod. And a blind sidecar may have
    missed that a pod is back in the slices, as when a new selector is undone.
    """
    found = {address for each in slices for address in each.derived(_draining)}
    for peer, pod in pods.removed.items():
        if pod.in_slices or (is_blind and pod.standing is Standing.GONE):
            found.add(peers.address_of(peer))
        else:
            found.discard(peers.address_of(peer))
    return _addresses(found) if found else ""


def unready(pods: Pods, slices: Sequence[Slice]) -> str:
    """The addresses of the removed pods that fail their readiness probe but are not terminating."""
    stopped = {peers.address_of(p) for p, pod in pods.removed.items() if pod.in_slices}
    present = by_address(slices) if stopped else {}
    return _addresses({each for each in stopped if present[each].state is State.UNREADY})
