"""One backend: from the controller's definition and the cache to its entry in nginx."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from endpointsync.compute import peers, resolve
from endpointsync.compute.binding import Binding, bind
from endpointsync.compute.cache import Store
from endpointsync.compute.catalog import Definition
from endpointsync.compute.objects import State
from endpointsync.compute.reasons import IN_TRANSITION, Reason
from endpointsync.compute.resolve import Lists, Rules, Target

_HISTORY = 32


class Entry(NamedTuple):
    """What nginx is told about one backend."""

    service: str
    identities: tuple[str, ...]  # Lua uses the entry only for a definition with one of these
    peers: str
    draining: str  # terminating pods that keep their sticky sessions

    @property
    def size(self) -> int:
        return len(self.peers) + len(self.draining)


class Past(NamedTuple):
    """A list that we have had."""

    revision: int
    at: float
    digest: int
    size: int


def split_name(name: str, stream: bool) -> tuple[str | None, str]:
    """The protocol, None for HTTP, and the rest: "<namespace>-<service>-<port>"."""
    return (name[:3].upper(), name[4:]) if stream else (None, name)


@dataclass(slots=True)
class Backend:
    """One of the controller's backends, with what we make of it."""

    definition: Definition
    stream: bool
    binding: Binding | None = None
    lists: Lists | None = None  # the last ones computed under this binding
    entry: Entry | None = None  # None leaves the backend to the controller
    reason: Reason | None = None  # beside an entry, it means that the last list is being kept
    history: list[Past] = field(default_factory=list)
    defined_at: float = -math.inf  # when the controller's list last changed
    news_at: float = -math.inf  # when it last changed to one that we had not had
    overruled: bool = False  # since our last list, the controller has sent news or an empty list
    doubted: str = ""  # an identity that has fitted two Services

    def last_had(self, listed: str) -> Past | None:
        """The last time that we had this list, if that was recently."""
        digest = peers.digest(listed)
        return next((past for past in reversed(self.history) if past.digest == digest), None)

    def target(self, store: Store) -> Target | Reason:
        service = store.service(self.binding.service) if self.binding else None
        if service is None:
            return Reason.SERVICE_GONE
        if not service.readable:
            return Reason.UNREADABLE
        if not service.identity:
            return Reason.EXTERNAL_NAME
        protocol, stem = split_name(self.definition.name, self.stream)
        wanted = stem[len(service.key) + 1 :]
        return resolve.find_port(service, wanted, protocol) or Reason.PORT_GONE

    def rebind(self, store: Store) -> None:
        _, stem = split_name(self.definition.name, self.stream)
        in_doubt = bool(self.doubted) and self.doubted == self.definition.identity
        result = bind(self.definition, stem, self.binding, in_doubt, store)
        self.doubted = self.definition.identity if result is Reason.AMBIGUOUS else ""
        if isinstance(result, Reason):
            self.binding, self.lists, self.reason = None, None, result
        else:
            if self.binding and self.binding.service != result.service:
                self.lists, self.history = None, []
            self.binding = result

    def update(self, store: Store, rules: Rules, revision: int, now: float) -> None:
        """Computes the entry. `revision` is the one that a changed list is recorded under."""
        self.entry = None
        if self.binding is None:
            return
        result = self._compute(self.binding.service, store, rules)
        if isinstance(result, Reason):
            self.reason = result
            self.lists = (
                self._kept(self.binding.service, store) if result in IN_TRANSITION else None
            )
        else:
            self.reason = None
            self._take(result, revision, now)
        if self.lists:
            identities = tuple(sorted(self.binding.identities))
            self.entry = Entry(self.binding.service, identities, *self.lists)

    def _compute(self, service: str, store: Store, rules: Rules) -> Lists | Reason:
        if not rules.covers(service):
            return Reason.EXCLUDED
        target = self.target(store)
        if isinstance(target, Reason):
            return target
        slices = [each for each in store.slices(service) if resolve.counts(each, rules)]
        if not all(each.readable for each in slices):
            return Reason.UNREADABLE
        result = resolve.resolve(target, slices, rules, self.definition.sticky)
        if isinstance(result, Lists) and not result.peers and self.definition.canary:
            return Lists("", "")  # or it would draw new sessions, only to refuse them
        return result

    def _take(self, lists: Lists, revision: int, now: float) -> None:
        digest = peers.digest(lists.peers)
        if not self.history or self.history[-1].digest != digest:
            self.history.append(Past(revision, now, digest, peers.size(lists.peers)))
            del self.history[:-_HISTORY]
            self.overruled = False
        # A mere reordering is no change, and would reshuffle the subsets of a hashed backend.
        if not self.lists or any(
            old != new and peers.digest(old) != peers.digest(new)
            for old, new in zip(self.lists, lists, strict=True)
        ):
            self.lists = lists

    def _kept(self, service: str, store: Store) -> Lists | None:
        """The last list, less the pods that the Service's slices no longer show as ready."""
        if self.lists is None or self.overruled:
            return None
        slices = store.slices(service)
        if self.reason is Reason.SERVICE_GONE or not slices:
            return self.lists
        ready = {e.address for each in slices for e in each.endpoints if e.state is State.READY}
        return Lists(
            " ".join(p for p in self.lists.peers.split() if peers.address_of(p) in ready), ""
        )
