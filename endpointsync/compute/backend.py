"""One backend: from the controller's definition and the cache to its result."""

import dataclasses
import enum
import math
from collections.abc import Container
from typing import NamedTuple

from endpointsync.compute import canary, leftovers, peers, resolve
from endpointsync.compute.binding import Binding, bind, may_have_had_twin
from endpointsync.compute.cache import Store
from endpointsync.compute.catalog import Definition
from endpointsync.compute.history import History, Past, Standing, Verdict
from endpointsync.compute.leftovers import Leftovers
from endpointsync.compute.objects import Slice, order
from endpointsync.compute.reasons import IN_TRANSITION, Reason
from endpointsync.compute.resolve import Lists, Rules, Target
from endpointsync.compute.result import Entry, Fresh, Kept, Left, Result
from endpointsync.compute.steps import Sighting

__all__ = ["Backend", "Entry", "Ingresses", "Past", "Sight", "split_name"]


class Ingresses(enum.Enum):
    CURRENT = "a canary is on hold if its Ingress says so"
    UNSURE = "every canary is on hold"
    FORBIDDEN = "none is, as we may not read Ingresses"


class Sight(NamedTuple):
    """How far the cache can be trusted."""

    blind: bool = False  # Services and slices may have changed without our knowing
    ingresses: Ingresses = Ingresses.FORBIDDEN


def split_name(name: str, stream: bool) -> tuple[str | None, str]:
    """The protocol, None for HTTP, and the rest: "<namespace>-<service>-<port>"."""
    return (name[:3].upper(), name[4:]) if stream else (None, name)


class Backend:
    """Owns all that is known of one backend. After any other call, `update` gives the result."""

    __slots__ = (
        *("definition", "stream", "result", "history", "defined_at", "_bound", "_doubted"),
        *("_lists", "_may_keep", "_slices", "_leftovers", "_gate"),
    )

    def __init__(self, definition: Definition, stream: bool) -> None:
        self.definition = definition
        self.stream = stream
        self.result: Result = Left(Reason.UNCONFIRMED)
        self.history = History()
        self.defined_at = -math.inf  # when the controller's list last changed
        self._bound: Binding | Reason = Reason.UNCONFIRMED
        self._doubted = ""  # an identity that has fitted two Services, or may have
        self._lists: Lists | None = None  # the last fresh ones
        self._may_keep = True  # the controller has not moved on from them, to news or to nothing
        self._slices: tuple[Slice, ...] = ()  # the Service's, as we last saw them
        self._leftovers: Leftovers | None = None
        self._gate: canary.Gate | None = None

    @property
    def binding(self) -> Binding | None:
        return self._bound if isinstance(self._bound, Binding) else None

    @property
    def entry(self) -> Entry | None:
        return None if isinstance(self.result, Left) else self.result.entry

    @property
    def reason(self) -> Reason | None:
        return None if isinstance(self.result, Fresh) else self.result.reason

    @property
    def contested(self) -> bool:
        """Whether we have a list, in use or overruled, that is not the controller's."""
        return self.history.differs and (self.entry is not None or self.reason is Reason.STALE)

    @property
    def takes_tcp(self) -> bool:
        return split_name(self.definition.name, self.stream)[0] != "UDP"

    @property
    def sighting(self) -> Sighting:
        listed = self._lists.peers if self._lists else None
        if self.entry and self.reason in IN_TRANSITION:
            listed = self.entry.peers
        return Sighting(listed, self.entry.ejected if self.entry else "", self.reason, self._slices)

    def stock_digest(self, store: Store, rules: Rules) -> int | None:
        """Of the list that the controller should have, if we know it."""
        if not (self.entry and self.history.steps):
            return None
        if self.reason in IN_TRANSITION:
            return peers.digest("")  # the controller keeps no list
        if (stock := rules.as_stock()) is not rules:
            slices = tuple(each for each in self._slices if resolve.counts(each, stock))
            answer = self._resolve(self.entry.service, slices, store, stock)
            return peers.digest(answer.peers) if isinstance(answer, Lists) else None
        return self.history.steps[-1].digest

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

    def define(self, definition: Definition, store: Store, predates_us: bool, now: float) -> bool:
        """Takes the backend from a post. Returns whether the controller's list has changed.

        `predates_us` says that the post may be older than all that the cache has seen.
        """
        is_first = self.defined_at == -math.inf
        if is_first or definition.identity != self.definition.identity:
            known = self.binding and definition.identity in self.binding.identities
            unseen = is_first and predates_us
            if not known and may_have_had_twin(definition.identity, self._stem, unseen, store):
                self._doubted = definition.identity
        self.definition = definition
        verdict = self.history.posted(definition.peers, now)
        if verdict is None:
            return False
        self.defined_at = now
        self._may_keep = is_first or (verdict is not Verdict.NEWS and bool(definition.peers))
        return True

    def rebind(self, store: Store, now: float) -> None:
        identity = self.definition.identity
        in_doubt = bool(identity) and identity == self._doubted
        bound = bind(self.definition, self._stem, self.binding, in_doubt, store)
        self._doubted = identity if bound in (Reason.AMBIGUOUS, Reason.UNPROVEN) else ""
        self._follow(bound, store, now)

    def inherit(self, entry: Entry, store: Store, now: float) -> None:
        """Takes over what an earlier writer knew, where the cluster no longer tells us."""
        if self.binding and self.binding.service == entry.service:
            self._bound = Binding(entry.service, self.binding.identities + entry.identities)
        elif self.definition.identity in entry.identities:
            self._follow(Binding(entry.service, entry.identities), store, now)
            self._doubted = ""
        else:
            return
        self._lists = self._lists or Lists(entry.peers, entry.draining)
        if entry.last_resort:
            self._track_leftovers(entry.service, store).inherit(entry.last_resort)
        if entry.canary and entry.canary == self.definition.canary_rules:
            self._canary_gate().inherit(entry.peers)

    def update(self, store: Store, rules: Rules, sight: Sight, revision: int, now: float) -> None:
        """Computes the result. `revision` is the one that a changed list is recorded under."""
        if isinstance(self._bound, Reason):
            self._leave(self._bound, store)
            return
        binding = self._bound
        slices = tuple(s for s in store.slices(binding.service) if resolve.counts(s, rules))
        answer = self._resolve(binding.service, slices, store, rules)
        if isinstance(answer, Lists):
            self._take(answer, revision, now)
            self._slices = slices
            self.result = self._decide(binding, None, store, sight)
        elif answer in IN_TRANSITION and self._lists and self._may_keep:
            if answer is Reason.SERVICE_GONE or not slices:  # its slices go one by one
                slices = tuple({each.key: each for each in (*self._slices, *slices)}.values())
            self._slices = slices
            self.result = self._decide(binding, answer, store, sight)
        else:
            self._leave(answer, store)

    def exclude(self, dead: Container[str]) -> None:
        """Follows `update`, and marks the dead peers unless that would leave none."""
        if isinstance(self.result, Left) or not self.takes_tcp:
            return
        listed = self.result.entry.peers.split()
        ejected = [peer for peer in listed if peer in dead]
        if 0 < len(ejected) < len(listed):
            entry = self.result.entry._replace(ejected=" ".join(ejected))
            self.result = dataclasses.replace(self.result, entry=entry)

    def forget(self, store: Store) -> None:
        """Drops all that was remembered of the Service's pods."""
        if self._leftovers is not None:
            store.leftovers.discard(self._leftovers)
        self._leftovers = None
        self._lists = None
        self._slices = ()
        self._gate = None

    @property
    def _stem(self) -> str:
        return split_name(self.definition.name, self.stream)[1]

    def _follow(self, bound: Binding | Reason, store: Store, now: float) -> None:
        if isinstance(bound, Binding) and self.binding and bound.service != self.binding.service:
            self.forget(store)
            self.history = History()
            self.history.posted(self.definition.peers, now)
        self._bound = bound

    def _leave(self, reason: Reason, store: Store) -> None:
        self.forget(store)
        self.history.trust()
        self.result = Left(reason)

    def _resolve(
        self, service: str, slices: tuple[Slice, ...], store: Store, rules: Rules
    ) -> Lists | Reason:
        if not rules.covers(service):
            return Reason.EXCLUDED
        target = self.target(store)
        if isinstance(target, Reason):
            return target
        if not all(each.readable for each in slices):
            return Reason.UNREADABLE
        return resolve.resolve(target, list(slices), rules, self.definition.sticky)

    def _take(self, lists: Lists, revision: int, now: float) -> None:
        is_first = not self.history.steps
        if is_new := self.history.record(lists.peers, revision, now):
            self._may_keep = True
        # A mere reordering is no change, and would reshuffle the subsets of a hashed backend.
        if (
            self._lists
            and (is_first or not is_new)
            and peers.are_same(self._lists.peers, lists.peers)
        ):
            lists = lists._replace(peers=self._lists.peers)
        if lists.peers == self.definition.peers:  # one copy of each saves 1 MiB in 5,000 Services
            lists = lists._replace(peers=self.definition.peers)
        if self._lists and peers.are_same(self._lists.draining, lists.draining):
            lists = lists._replace(draining=self._lists.draining)
        self._lists = lists

    def _decide(self, binding: Binding, kept: Reason | None, store: Store, sight: Sight) -> Result:
        """From the last fresh lists, which `kept` says are not the present ones."""
        assert self._lists
        listed, draining = self._lists
        if kept:
            listed = self._track_leftovers(binding.service, store).keep(listed, self._slices)
            draining = ""
        last_resort = self._last_resort(binding.service, kept, store, sight)
        if self.history.standing is Standing.OVERRULED:
            return Left(Reason.STALE)
        if self.definition.canary:
            admitted = self._admit(listed, store, sight)
            if admitted != listed:
                listed, kept = admitted, kept or Reason.CANARY_HOLD
            if not listed:
                draining = ""  # or it would draw new sessions, only to refuse them
        identities = tuple(sorted(binding.identities))
        rules = self.definition.canary_rules
        entry = Entry(binding.service, identities, listed, draining, last_resort, rules)
        return Kept(entry, kept) if kept else Fresh(entry)

    def _track_leftovers(self, service: str, store: Store) -> Leftovers:
        if self._leftovers is None:
            self._leftovers = Leftovers(service)
            store.leftovers.add(self._leftovers)
        return self._leftovers

    def _last_resort(self, service: str, kept: Reason | None, store: Store, sight: Sight) -> str:
        addresses: set[str] = set()
        if sight.blind and (kept or self.history.differs):  # any pod that we dropped may be back
            addresses = set(map(peers.address_of, self.definition.peers.split()))
        if self._leftovers is not None or leftovers.terminating(self._slices):
            tracked = self._track_leftovers(service, store)
            if not kept:
                tracked.keep("", ())
            addresses |= tracked.last_resort(self._slices, self.definition.peers)
            addresses -= tracked.reused
            if not tracked:
                store.leftovers.discard(tracked)
                self._leftovers = None
        return " ".join(sorted(filter(peers.is_pod_address, addresses)))

    def _canary_gate(self) -> canary.Gate:
        if self._gate is None or self._gate.rules != self.definition.canary_rules:
            self._gate = canary.Gate(self.definition.canary_rules)
        return self._gate

    def _admit(self, listed: str, store: Store, sight: Sight) -> str:
        hold_since = None
        if sight.ingresses is not Ingresses.FORBIDDEN:
            hold_since = canary.unposted_since(
                self.definition, store.canaries(self.definition.name)
            )
        if sight.ingresses is Ingresses.UNSURE and hold_since is None:
            hold_since = math.inf
        position = max((order(each.resource_version) for each in self._slices), default=0)
        return self._canary_gate().admit(listed, self.definition.peers, position, hold_since)
