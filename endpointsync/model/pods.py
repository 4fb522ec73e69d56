"""Tracks when each pod of a backend became ready, and what became of those that left its list.

While nginx has yet to load a changed Ingress or Service, the affected requests must use the
backend's pods as they were before that change. nginx rebuilds that list from these records, which
it gets in the backend's *entry*. The records also keep requests from an address that the ingress
controller still lists, but that another pod has taken since.

Times are resource versions here, because each kind of object has its own watch, and a pod's event
can reach us seconds before the event of an Ingress that was written first.

A *peer* is "address:port". A pod is *born* in a backend when we first see its address, port and uid
ready there. An entry has a birth as "version.uid", such as "5120.3fa9", and a removed pod as
"peer,status,left,birth". *Our list* is the peers that the sidecar gives nginx for the backend.
*Listed* means in the controller's last update of nginx (its *post*).
"""

import enum
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.cache import Cache
from endpointsync.model.entry import Entry
from endpointsync.model.objects import UNKNOWN_POD, Endpoint, Slice, State

_SERVING = (State.READY, State.DRAINING)
# Another Service that has a pod's address, and the uid that it has there.
_OtherPod = tuple[str, int]


class Status(enum.StrEnum):
    """What has become of a pod that the Service's slices no longer give as ready on this port."""

    SERVING = "serving"  # the slices have it as terminating but serving, or on another port
    STOPPED = "stopped"  # they have it as not serving
    # It was ready when it went missing, and stays in the list (see `UpdateContext.keeps`).
    KEPT = "kept"
    GONE = "gone"  # it has left the slices
    TAKEN = "taken"  # another pod has its address


class Removed(NamedTuple):
    """The record of a pod that the slices no longer give as ready, or that only the controller
    lists. It has left our list, unless it is kept."""

    status: Status
    left: int  # the version at which it left the list
    born: int  # the version of its birth, or 0 if it may be used only while the controller lists it
    uid: int
    # The other Services' pods at its address when it left.
    others: frozenset[_OtherPod] | None = None
    shares_address: bool = False  # another pod has its address, though on other ports

    @property
    def in_slices(self) -> bool:
        return self.status in (Status.SERVING, Status.STOPPED)


class Pods(NamedTuple):
    peers: str = ""  # the ready pods, and the kept ones
    births: str = ""
    removed: Mapping[str, Removed] = {}  # by peer


class UpdateContext(NamedTuple):
    """The circumstances of one update of a backend."""

    service: str
    slices: Sequence[Slice]
    earlier_slices: Sequence[Slice]  # those of the last update; none if this is the first
    listed: str  # the controller's peers
    # Its peers in the posts just before, if a pending change covered the backend then or another
    # sidecar has read them. A worker reads a post up to a second late, and until then its covered
    # requests may have only these.
    listed_before: str
    version: int  # the resource version to record for a pod that comes or goes now
    # The Service is gone, has no slices, or differs from the copy in the controller's last post.
    # Kubernetes then deletes or rebuilds the slices while their pods go on serving, so a ready pod
    # that vanishes from them stays in use. The exception is a canary with no listed pod.
    keeps: bool
    # If false, the Service or its slices lack the backend's port, so they give no list.
    has_port: bool
    # Events were skipped, so a pod that has vanished may have been terminating first.
    has_missed_events: bool


def _by_address(each: Slice) -> dict[str, Endpoint]:
    return {endpoint.address: endpoint for endpoint in each.endpoints}


def by_address(slices: Sequence[Slice]) -> dict[str, Endpoint]:
    found: dict[str, Endpoint] = {}
    for each in slices:
        found |= each.derived(_by_address)
    return found


def _draining(each: Slice) -> list[str]:
    wanted = State.DRAINING  # looking up an enum member costs more than the rest of an iteration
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
        f"{peer},{pod.status},{pod.left},{_birth(pod.born, pod.uid)}"
        for peer, pod in removed.items()
    )


def read(entry: Entry) -> Pods:
    removed = {}
    for peer, status, left, birth in (each.split(",") for each in entry.removed.split()):
        removed[peer] = Removed(Status(status), int(left), *_read_birth(birth))
    return Pods(entry.peers, entry.births, removed)


def drop_unlisted(before: Pods, listed: str) -> Pods:
    """Forgets the births of the removed pods that the controller no longer lists. Once both sides
    have removed a pod, no request may go back to it."""
    is_listed = peers.as_set(listed) if before.removed else ()
    removed = {
        peer: pod if peer in is_listed else pod._replace(born=0)
        for peer, pod in before.removed.items()
    }
    return before._replace(removed=removed) if removed else before


def _is_another_pod(pod: Removed, other: Endpoint, where: Slice, context: UpdateContext) -> bool:
    """Whether `other`, an endpoint with this removed pod's address in another Service's slice, is a
    different pod. Without both uids, this is inferred from the namespaces and from whether `other`
    is new at that address."""
    is_new = (where.service, other.short_uid) not in (pod.others or ())
    is_same_namespace = where.service.partition("/")[0] == context.service.partition("/")[0]
    if UNKNOWN_POD not in (pod.uid, other.short_uid):
        return other.short_uid != pod.uid and (is_new or not pod.in_slices)
    if other.short_uid != UNKNOWN_POD and is_same_namespace:
        # We know our pod only from the controller's list, without a uid. The endpoint is in the
        # same namespace, so it may be that very pod, under a renamed Service.
        return not (context.keeps or pod.in_slices)
    # A uid is missing, as in a hand-written slice. An endpoint that was there all along, in the
    # same namespace or while our slices still have the pod, is taken to be the same pod.
    return is_new or not (pod.in_slices or is_same_namespace)


def _displaces(peer: str, pod: Removed, where: Slice, context: UpdateContext) -> bool:
    """Whether another pod with this removed pod's address, in the slice `where`, has taken it over.

    Pods with hostNetwork share the node's address. So a pod on another port does not displace ours
    while our slices or the controller still have ours. Without endpointsync, nginx would go on
    using ours too.
    """
    port = int(peer.rpartition(":")[2])
    has_our_port = not where.ports or any(each.number == port for each in where.ports)
    return has_our_port or not (pod.in_slices or peers.has(context.listed, peer))


def _follow_removed(
    peer: str, pod: Removed, own: Endpoint | None, context: UpdateContext, cache: Cache
) -> Removed:
    """Updates a removed pod's status. `own` is the Service's endpoint at its address, if any."""
    if own and own.short_uid != pod.uid:
        # A new pod of the same Service has the address, so the record starts afresh.
        pod = Removed(Status.GONE, pod.left, 0, own.short_uid)
    if pod.status is Status.TAKEN:
        return pod
    may_keep = own is None or (own.state is State.READY and not context.has_port)
    if pod.status is Status.KEPT and pod.born and context.keeps and may_keep:
        status = Status.KEPT
    elif own:
        status = Status.SERVING if own.state in _SERVING else Status.STOPPED
    else:
        status = Status.GONE
    address = peers.address_of(peer)
    others = [
        (each.derived(_by_address)[address], each)
        for each in cache.slices_with(address)
        if each.service != context.service
    ]
    if pod.others is None:
        pod = pod._replace(
            others=frozenset((where.service, each.short_uid) for each, where in others)
        )
    if status is not pod.status:
        pod = pod._replace(status=status)
    for other, where in others:
        if _is_another_pod(pod, other, where, context):
            if _displaces(peer, pod, where, context):
                return pod._replace(status=Status.TAKEN)
            pod = pod._replace(shares_address=True)
        # The same pod can be in another Service's slices, as after its Service was renamed.
        is_itself = other.short_uid == pod.uid != UNKNOWN_POD
        if is_itself and status is Status.KEPT and other.state not in _SERVING:
            pod = pod._replace(status=Status.GONE)
    return pod


def _is_usable(peer: str) -> bool:
    """Whether nginx can proxy to this peer. The controller lists whatever the slices have, even a
    host name or port 0."""
    port = peer.rpartition(":")[2]
    return peers.is_pod_peer(peer) and port.isdecimal() and 0 < int(port) < 65536


def _first_record(peer: str, birth: str | None, context: UpdateContext) -> Removed:
    """Makes the record of a pod that has just left our list. Without a `birth`, it is a pod that
    only the controller lists."""
    if birth is None:
        return Removed(Status.GONE, context.version, 0, UNKNOWN_POD)
    was_ready = not context.has_missed_events or peers.has(context.listed, peer)
    status = Status.KEPT if was_ready else Status.GONE
    return Removed(status, context.version, *_read_birth(birth))


def _may_have_replaced_a_pod(present: Mapping[str, Endpoint], context: UpdateContext) -> bool:
    """Whether an address may belong to another pod than at the last update. Only the slices that
    have changed since can show that."""
    if len(context.slices) < 2:
        return True  # No slice is unchanged, so looking would save nothing.
    earlier = by_address(context.earlier_slices)
    unchanged = {*map(id, context.slices)} & {*map(id, context.earlier_slices)}
    changed = [e for e in (*context.slices, *context.earlier_slices) if id(e) not in unchanged]
    addresses = {endpoint.address for each in changed for endpoint in each.endpoints}
    return not earlier or any(
        earlier[each].short_uid != present[each].short_uid
        for each in addresses
        if each in earlier and each in present
    )


def follow(before: Pods, ready: str, context: UpdateContext, cache: Cache) -> Pods:
    """Returns the backend's new records, from the old ones and the peers that are `ready` now."""
    present = by_address(context.slices)
    births = dict(zip(before.peers.split(), before.births.split(), strict=False))
    is_listed, is_ready = peers.as_set(context.listed), peers.as_set(ready)
    was_listed = peers.as_set(context.listed_before)
    removed = {}
    for peer in sorted(is_listed.union(births, before.removed) - is_ready):
        pod = before.removed.get(peer) or _first_record(peer, births.get(peer), context)
        own = present.get(peers.address_of(peer))
        if pod.born or _is_usable(peer):
            pod = _follow_removed(peer, pod, own, context, cache)
            if own or peer in is_listed or peer in was_listed or pod.status is Status.KEPT:
                removed[peer] = pod
    for peer, pod in before.removed.items():
        births[peer] = _birth(pod.born, pod.uid) if pod.born else ""

    kept = [peer for peer, pod in removed.items() if pod.status is Status.KEPT]
    in_use = " ".join([*ready.split(), *kept]) if kept else ready
    if (kept or before.removed) and peers.are_same(in_use, before.peers):
        in_use = before.peers  # another order would regroup upstream-hash-by-subset
    # A pod is born if its peer has no birth yet, or one with another uid. Comparing all uids would
    # be most of an update's cost in a large backend, so that is done only if one may differ.
    may_be_new = is_ready.difference(births) | is_ready.intersection(before.removed)
    for peer in is_ready if _may_have_replaced_a_pod(present, context) else may_be_new:
        ending = f".{present[peers.address_of(peer)].short_uid:x}"
        if not births.get(peer, "").endswith(ending):
            births[peer] = f"{context.version}{ending}"
    for peer in kept:
        births[peer] = births.get(peer) or _birth(removed[peer].born, removed[peer].uid)
    pods = Pods(
        in_use, " ".join(map(births.__getitem__, in_use.split())), removed or Pods().removed
    )
    # While the lists differ, a covered request may still need an unlisted pod that serves.
    return drop_unlisted(pods, context.listed) if is_ready == is_listed and not kept else pods


def _addresses(found: Set[str]) -> str:
    return " ".join(sorted(filter(peers.is_pod_address, found)))


def last_resort(pods: Pods, slices: Sequence[Slice], is_stale: bool) -> str:
    """Returns the addresses for a request with no ready pod left. nginx uses only those of them
    that the controller lists.

    They are the removed pods that are still in the slices, and all terminating pods that still
    serve, since a post that we have yet to read may list any of those. While our watch may be stale
    (`is_stale`), pods that have left the slices count too: we may have missed that one is back, as
    when a new selector is undone. But not if another pod has that address on any port, because a
    worker with an older post may list that very port.
    """
    found = {address for each in slices for address in each.derived(_draining)}
    for peer, pod in pods.removed.items():
        if pod.in_slices or (is_stale and pod.status is Status.GONE and not pod.shares_address):
            found.add(peers.address_of(peer))
        else:
            found.discard(peers.address_of(peer))
    return _addresses(found) if found else ""


def unready(pods: Pods, slices: Sequence[Slice]) -> str:
    """The addresses of the removed pods that fail their readiness probe but are not terminating."""
    in_slices = {peers.address_of(p) for p, pod in pods.removed.items() if pod.in_slices}
    present = by_address(slices) if in_slices else {}
    return _addresses({each for each in in_slices if present[each].state is State.UNREADY})
