"""Works out for /wait whether nginx may send requests to certain pod addresses, in one backend.

A backend is one port of one Service, and a *plane* is nginx's http or stream subsystem. nginx uses
either the sidecar's list of pods (the *entry*) or the ingress controller's (which comes in an
update called a *post*). While the sidecar is pushing a new entry, nginx may have the old one or the
new one. An address is in or out only if every list that nginx may be using agrees.

A pod that is out can still get two kinds of traffic: its *sticky* sessions, and *last-resort*
requests, which have no ready pod left to try. A `Withholding` exists while nginx has yet to load a
changed Ingress, ConfigMap or Service: the affected requests then stay on the pods from before that
change.

The lists can be long, so each is read once for all the addresses, in pieces that let pushes run in
between. A list is replaced and never changed in place. So `examine` picks up all that it needs
before it first yields, and its result describes that one moment.
"""

import enum
import socket
import time
from collections.abc import Sequence, Set
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.backend import Backend, split_name
from endpointsync.model.cache import Cache
from endpointsync.model.entry import Entry
from endpointsync.model.objects import Slice, State
from endpointsync.model.reasons import MEANING, Reason
from endpointsync.model.withheld import Withholding
from endpointsync.nginx.plane import Plane
from endpointsync.support.timing import paced

# How many addresses are read in one piece, which takes about 0.2 ms.
_PIECE = 500
# For a backend with one of these reasons, nginx's list does not show which pods get the requests.
_OPAQUE = (Reason.SERVICE_UPSTREAM, Reason.EXTERNAL_NAME, Reason.UNREADABLE)


class Membership(enum.Enum):
    """Where an address stands in a backend. The last four count as neither in nor out."""

    IN = enum.auto()
    OUT = enum.auto()
    # The pod is left out because it accepts no connection, but may be back at any moment.
    EJECTED = enum.auto()
    # A push or a post that takes it in or out has yet to take effect.
    CHANGING = enum.auto()
    # The pod is ready, but a pending change keeps some requests from it.
    WITHHELD = enum.auto()
    # The pod has been removed, but a pending change keeps some requests on it.
    STILL_IN_USE = enum.auto()


class Use(NamedTuple):
    """How nginx uses one address in one backend."""

    membership: Membership
    remaining: frozenset[str] = frozenset()  # the traffic that it may get although it is out


class Finding(NamedTuple):
    """The result of examining one backend."""

    # This has only the wanted addresses that are in the backend's lists or its Service's slices.
    uses: dict[bytes, Use]
    # Why `uses` cannot be relied on, or "" if it can.
    why_unsure: str
    # When to examine the backend again, if the passing of time alone will change the finding.
    look_again_at: float | None


class _Sources(NamedTuple):
    """Everything in which one backend can have an address, as it was at one moment."""

    slices: list[Slice]
    posted: str  # the controller's list
    possible: list[Entry | None]  # what nginx may be using; None is the controller's list
    ours: Entry | None  # the sidecar's newest entry
    withholdings: list[tuple[Entry, Withholding]]  # under each of those entries that has one


def pack(address: str) -> bytes:
    """Returns an IP address as bytes, so that all its spellings compare equal. The result is empty
    if the text is not an address."""
    try:
        return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)
    except (OSError, ValueError):
        if ":" not in address and peers.is_pod_address(address):  # it has leading zeros
            return bytes(map(int, address.split(".")))
        return b""


class _Reader:
    """Finds the wanted addresses in lists. Equal lists are read once."""

    def __init__(self, wanted: Set[bytes]) -> None:
        self._wanted = wanted
        self._read: dict[str, set[bytes]] = {"": set()}

    async def among(self, text: str, has_ports: bool = True) -> set[bytes]:
        if text not in self._read:
            words = text.split()
            found: set[bytes] = set()
            async for start in paced(range(0, len(words), _PIECE)):
                piece = words[start : start + _PIECE]
                addresses = map(peers.address_of, piece) if has_ports else piece
                found |= self._wanted & set(map(pack, addresses))
            self._read[text] = found
        return self._read[text]

    async def states(self, slices: Sequence[Slice]) -> dict[bytes, set[State]]:
        found: dict[bytes, set[State]] = {}
        async for each in paced(slices):
            for endpoint in each.endpoints:
                if (address := pack(endpoint.address)) in self._wanted:
                    found.setdefault(address, set()).add(endpoint.state)
        return found


def _slices(backend: Backend, cache: Cache) -> list[Slice]:
    """Returns the EndpointSlices of the backend's Service. If no Service is confirmed, it returns
    those of each Service that the backend's name could mean."""
    if backend.binding:
        return cache.slices(backend.binding.service)
    _, stem = split_name(backend.controller_backend.name, backend.stream)
    return [each for service in cache.candidates(stem) for each in cache.slices(service.key)]


async def _uses_under(
    entry: Entry, reader: _Reader, listed: Set[bytes], terminating_in_use: Set[bytes]
) -> dict[bytes, Use]:
    """Says how nginx uses the wanted addresses if it has this entry.

    `listed` are the addresses that a worker may have in the controller's list. An unready or
    last-resort pod counts only if it is among them. `terminating_in_use` are terminating pods,
    which ENDPOINTSYNC_USE_TERMINATING puts in the entry's list when no pod is ready. They count as
    out, with last-resort traffic.
    """
    in_list = await reader.among(entry.peers)
    usable = await reader.among(" ".join(entry.usable)) if entry.ejected else in_list
    unready = await reader.among(entry.unready, has_ports=False)
    sticky = await reader.among(entry.draining) | (unready & listed)
    fallbacks = await reader.among(entry.last_resort, has_ports=False)
    last_resort = fallbacks & (listed | (terminating_in_use & usable))
    uses = {}
    for address in in_list | sticky | last_resort:
        if address in in_list and address not in usable:
            uses[address] = Use(Membership.EJECTED)
        elif address in in_list and address not in fallbacks & terminating_in_use:
            uses[address] = Use(Membership.IN)
        else:
            kinds = {"sticky": sticky, "last-resort": last_resort}
            remaining = frozenset(kind for kind, members in kinds.items() if address in members)
            uses[address] = Use(Membership.OUT, remaining)
    return uses


def _combine(possible: list[Use], intended: Use) -> Use:
    """Merges the uses of one address. `possible` has one for each list that nginx may be using, and
    `intended` is the one under the sidecar's newest list, which nginx may not have yet."""
    memberships = {use.membership for use in possible}
    if len(memberships) != 1:
        return Use(Membership.CHANGING)
    (membership,) = memberships
    if membership is Membership.OUT and intended.membership is not Membership.OUT:
        return Use(Membership.CHANGING)  # the next push or post brings it in
    return Use(membership, intended.remaining.union(*(use.remaining for use in possible)))


def _surely_lacks(sources: _Sources, wanted: Set[bytes]) -> bool:
    """Whether no wanted address occurs anywhere that `_uses` reads, so that it would find nothing.

    That holds for nearly every backend of a cluster, and is much cheaper to check. A large backend
    gets False, because it must be read in pieces, and so does one with a `Withholding`.
    """
    slices, posted, possible, ours, withholdings = sources
    with_ports, without_ports = {posted}, set[str]()
    for entry in (ours, *possible):
        if entry:
            with_ports.update((entry.peers, entry.draining))
            without_ports.update((entry.unready, entry.last_resort))
    listed, bare = " ".join(with_ports), " ".join(without_ports)
    size = peers.size(listed) + peers.size(bare) + sum([len(each.endpoints) for each in slices])
    if withholdings or size > _PIECE:
        return False
    addresses = {endpoint.address for each in slices for endpoint in each.endpoints}
    addresses.update(map(peers.address_of, listed.split()), bare.split())
    return wanted.isdisjoint(map(pack, addresses))


async def _uses(
    sources: _Sources, wanted: Set[bytes], post_is_new: bool, use_terminating: bool
) -> dict[bytes, Use]:
    """Says how nginx uses the wanted addresses. A list that this reads must also be read by
    `_surely_lacks`, or /wait could call a pod out that is still in that list."""
    slices, posted, possible, ours, withholdings = sources
    reader = _Reader(wanted)
    states = await reader.states(slices)
    theirs = await reader.among(posted)
    # Just after a post, some workers still have the one before, which may have listed any address.
    listed = wanted if post_is_new else theirs
    terminating_in_use = {
        a for a, seen in states.items() if use_terminating and seen == {State.DRAINING}
    }
    under: dict[Entry | None, dict[bytes, Use]] = {}
    for entry in {*possible, ours}:
        if entry is None:
            under[entry] = dict.fromkeys(theirs, Use(Membership.IN))
        else:
            under[entry] = await _uses_under(entry, reader, listed, terminating_in_use)

    absent = Use(Membership.OUT)
    uses = {
        address: _combine(
            [under[entry].get(address, absent) for entry in possible],
            under[ours].get(address, absent),
        )
        for address in theirs.union(states, *under.values())
    }
    for entry, withholding in withholdings:
        in_use = await reader.among(" ".join(withholding.in_use))
        for address in in_use - await reader.among(entry.peers):
            uses[address] = Use(Membership.STILL_IN_USE)
        for address in await reader.among(" ".join(withholding.withheld)) - in_use:
            uses[address] = Use(Membership.WITHHELD)
    return uses


async def examine(plane: Plane, name: str, wanted: Set[bytes]) -> Finding:
    """Finds how nginx uses each of the `wanted` addresses in one backend."""
    backend = plane.snapshot.backends[name]
    controller_backend, ours = backend.controller_backend, backend.entry
    # None stands for the controller's list. Like the Lua module, this ignores an entry that is for
    # another Service than the controller's backend is, which shows in the identity, usually the
    # cluster IP.
    possible = [
        entry if entry and controller_backend.identity in entry.identities else None
        for entry in plane.possible_entries(name)
    ]
    in_effect_at = plane.post_in_effect_at(name)
    post_is_new = time.monotonic() < in_effect_at
    entries = filter(None, dict.fromkeys((*possible, ours)) if any(possible) else ())
    withholdings = [
        (e, found) for e in entries if (found := plane.snapshot.withholding_of(name, e))
    ]
    slices = _slices(backend, plane.snapshot.cache)
    sources = _Sources(slices, controller_backend.peers, possible, ours, withholdings)
    uses = {}
    if not _surely_lacks(sources, wanted):
        uses = await _uses(sources, wanted, post_is_new, plane.snapshot.options.use_terminating)
    why_unsure = ""
    if controller_backend.reason in _OPAQUE:
        why_unsure = MEANING[controller_backend.reason]
    elif not possible:
        why_unsure = "nginx has not confirmed which list it has"
    elif post_is_new and (None in possible or ours is None):
        why_unsure = "the controller's last post may not have reached every worker"
    return Finding(uses, why_unsure, in_effect_at if post_is_new else None)
