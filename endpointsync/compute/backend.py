"""One backend: from the controller's definition and the cache to its result."""

import dataclasses
import math
from collections.abc import Container, Sequence, Set
from typing import NamedTuple

from endpointsync.compute import dropped, peers, resolve
from endpointsync.compute.binding import Binding, bind, may_have_had_twin
from endpointsync.compute.cache import Store
from endpointsync.compute.catalog import Definition
from endpointsync.compute.dropped import Dropped, Fate
from endpointsync.compute.history import History, Verdict
from endpointsync.compute.objects import HEADLESS, Service, Slice, order
from endpointsync.compute.reasons import Reason
from endpointsync.compute.resolve import NO_PODS, Lists, Options, Target
from endpointsync.compute.result import Entry, Fresh, Left, Result, Waiting
from endpointsync.compute.steps import Sighting
from endpointsync.compute.usable import usable


class Circumstances(NamedTuple):
    """All that a backend's result depends on, apart from the cache and the options."""

    blind: bool  # Services and slices may have changed without our knowing
    rule_is_awaited: bool
    has_news: bool  # the controller's, which we have yet to refute
    edited_at: int  # the resource version of the change of rules that we are just told of


def split_name(name: str, stream: bool) -> tuple[str | None, str]:
    """The protocol, None for HTTP, and the rest: "<namespace>-<service>-<port>"."""
    return (name[:3].upper(), name[4:]) if stream else (None, name)


def _is_posted(service: Service | None, definition: Definition) -> bool:
    """Whether nginx has this Service and its ports. A headless one's identity has its selector."""
    if service is None or service.ports != definition.ports:
        return False
    identities = {service.identity, definition.identity}
    return len(identities) == 1 or all(each.startswith(HEADLESS) for each in identities)


def _newest(slices: Sequence[Slice]) -> int:
    return max((order(each.resource_version) for each in slices), default=0)


class Backend:
    """Owns all that is known of one backend. After any other call, `update` gives the result."""

    __slots__ = (
        *("definition", "stream", "result", "history", "defined_at", "since", "waiting"),
        *("awaits_service", "_bound", "_doubted", "_fresh", "_slices", "_followed", "_had"),
        *("_admitted", "_dropped"),
    )

    def __init__(self, definition: Definition, stream: bool) -> None:
        self.definition = definition
        self.stream = stream
        self.result: Result = Left(Reason.UNCONFIRMED)
        self.history = History()
        self.defined_at = -math.inf  # when the controller's list last changed
        self.since = 0  # the mark from which workers have its rules
        self.waiting = False  # the result is that of a wait
        self.awaits_service = False  # the controller has yet to post a change of the Service
        self._bound: Binding | Reason = Reason.UNCONFIRMED
        self._doubted = ""  # an identity that has fitted two Services, or may have
        self._fresh: Lists | None = None  # what the objects gave last
        self._slices: tuple[Slice, ...] = ()  # the Service's, as we last saw them
        self._followed = 0  # their newest resource version that has come in without a wait
        self._had: Lists | None = None  # what nginx has had from us; else it has the controller's
        self._admitted = ""  # those of them that posts have brought during this wait
        self._dropped: dict[str, Dropped] | None = None  # by peer

    @property
    def binding(self) -> Binding | None:
        return self._bound if isinstance(self._bound, Binding) else None

    @property
    def entry(self) -> Entry | None:
        return None if isinstance(self.result, Left) else self.result.entry

    @property
    def reason(self) -> Reason | None:
        if isinstance(self.result, Left):
            return self.result.reason
        return Reason.WAITING if isinstance(self.result, Waiting) else None

    @property
    def contested(self) -> bool:
        """Whether we have a list that is not the controller's."""
        return self.history.differs and not isinstance(self.result, Left)

    @property
    def takes_tcp(self) -> bool:
        return split_name(self.definition.name, self.stream)[0] != "UDP"

    @property
    def sighting(self) -> Sighting:
        entry, listed = self.entry, self._fresh.peers if self._fresh else None
        if entry and self.awaits_service and not listed:
            return Sighting(entry.peers, entry.ejected, self.reason, self._slices, is_kept=True)
        return Sighting(listed, entry.ejected if entry else "", self.reason, self._slices)

    def stock_digest(self, store: Store, options: Options) -> int | None:
        """Of the list that the controller should have, if we know it."""
        if not (self.entry and self.history.steps):
            return None
        if (stock := options.as_stock()) is not options:
            slices = tuple(each for each in self._slices if resolve.counts(each, stock))
            answer = self._resolve(self.entry.service, slices, store, stock)
            return peers.digest(answer.peers) if isinstance(answer, Lists) else None
        return self.history.steps[-1].digest

    def target(self, store: Store) -> Target | Reason | None:
        """None if the Service or its port does not exist."""
        service = store.service(self.binding.service) if self.binding else None
        if service is None:
            return None
        if not service.readable:
            return Reason.UNREADABLE
        if not service.identity:
            return Reason.EXTERNAL_NAME
        protocol, stem = split_name(self.definition.name, self.stream)
        return resolve.find_port(service, stem[len(service.key) + 1 :], protocol)

    def define(
        self, definition: Definition, store: Store, predates_us: bool, now: float
    ) -> Verdict | None:
        """Takes the backend from a post. Returns None if the controller's list is as before.

        `predates_us` says that the post may be older than all that the cache has seen.
        """
        is_first = self.defined_at == -math.inf
        if is_first or definition.identity != self.definition.identity:
            known = self.binding and definition.identity in self.binding.identities
            unseen = is_first and predates_us
            if not known and may_have_had_twin(definition.identity, self._stem, unseen, store):
                self._doubted = definition.identity
        self.definition = definition
        if (verdict := self.history.posted(definition.peers, now)) is None:
            return None
        self.defined_at = now
        # A wait keeps no pod that both sides have dropped, or that only the controller had.
        if doubted := {*(self._dropped or ()), *self._admitted.split()}:
            self._let_go(doubted.difference(definition.peers.split()))
        return verdict

    def rebind(self, store: Store, now: float) -> None:
        identity = self.definition.identity
        in_doubt = bool(identity) and identity == self._doubted
        bound = bind(self.definition, self._stem, self.binding, in_doubt, store)
        self._doubted = identity if bound in (Reason.AMBIGUOUS, Reason.UNPROVEN) else ""
        self._follow(bound, store, now)

    def inherit(self, entry: Entry, unseen: Set[str], store: Store, now: float) -> None:
        """Takes over what an earlier writer knew, where the cluster no longer tells us. It has not
        seen the present pods at the `unseen` addresses."""
        if self.binding and self.binding.service == entry.service:
            self._bound = Binding(entry.service, self.binding.identities + entry.identities)
        elif self.definition.identity in entry.identities:
            self._follow(Binding(entry.service, entry.identities), store, now)
            self._doubted = ""
        else:
            return
        self.since = max(self.since, entry.since)
        self._had = Lists(entry.peers, entry.draining)
        self._fresh = self._fresh or self._had
        self._admitted, self._followed = entry.admitted, _newest(store.slices(entry.service))
        had, listed = peers.as_set(entry.peers), peers.as_set(self.definition.peers)
        self._doubt({peer for peer in had if peer in listed or peers.address_of(peer) in unseen})
        # It may have seen another pod at an address that it does not use.
        used = {*map(peers.address_of, entry.peers.split()), *entry.last_resort.split()}
        pods = {p: dropped.new(entry.service, p, {}, False) for p in self.definition.peers.split()}
        for pod in pods.values():
            pod.state = pod.state if pod.address in used else Fate.TAKEN
        gone = pods.keys() - entry.peers.split()
        self._set_dropped({peer: pods[peer] for peer in gone}, store)

    def update(
        self, store: Store, options: Options, around: Circumstances, revision: int, now: float
    ) -> None:
        """Computes the result. `revision` is the one that a changed list is recorded under."""
        if isinstance(self._bound, Reason):
            self._leave(self._bound, store)
            return
        binding = self._bound
        slices = tuple(s for s in store.slices(binding.service) if resolve.counts(s, options))
        answer = self._resolve(binding.service, slices, store, options)
        if isinstance(answer, Reason):
            self._leave(answer, store)
            return
        fresh = self._take(answer, revision, now)
        is_posted = _is_posted(store.service(binding.service), self.definition)
        self.awaits_service = not is_posted or (answer is NO_PODS and bool(self.definition.peers))
        # The end of a wait must not bring back a pod that a post has rightly taken out.
        goes_on = self.waiting and around.has_news and self.history.differs
        self.waiting = self.awaits_service or around.rule_is_awaited or goes_on
        if not self.waiting:
            self._followed = _newest(slices)
        elif 0 < around.edited_at < self._followed:
            # Each kind has its own watch, so pods from after a rule can reach us before it.
            self._had, self._followed = None, 0
        elif self._had and slices != self._slices:
            known = (self._dropped or {}).values()
            self._let_go(dropped.replaced(self._had.peers, self._slices, known, slices))
            if around.blind:
                had, present = self._had.peers.split(), dropped.by_address(slices)
                self._doubt({peer for peer in had if peers.address_of(peer) not in present})
        self._follow_dropped(binding.service, fresh, slices, store)
        self.result = self._decide(binding, fresh, slices, around.blind)
        self._slices = slices

    def exclude(self, dead: Container[str]) -> None:
        """Follows `update`, and marks the dead peers unless that would leave none."""
        if isinstance(self.result, Left) or not self.takes_tcp:
            return
        listed = self.result.entry.peers.split()
        ejected = [peer for peer in listed if peer in dead]
        if 0 < len(ejected) < len(listed):
            entry = self.result.entry._replace(ejected=" ".join(ejected))
            self.result = dataclasses.replace(self.result, entry=entry)

    def start_over(self) -> None:
        self._had = None

    def forget(self, store: Store) -> None:
        """Drops all that was remembered of the Service's pods."""
        self._set_dropped({}, store)
        self._fresh = self._had = None
        self._slices = ()
        self.waiting = self.awaits_service = False

    @property
    def _stem(self) -> str:
        return split_name(self.definition.name, self.stream)[1]

    def _follow(self, bound: Binding | Reason, store: Store, now: float) -> None:
        if isinstance(bound, Binding) and self.binding and bound.service != self.binding.service:
            self.forget(store)
            self.history = History()
            self.history.posted(self.definition.peers, now)
        self._bound = bound

    def _doubt(self, unseen: Set[str]) -> None:
        """We have lost sight of these peers for a while, and other pods may have their addresses
        now. So a wait keeps them only as long as the controller lists them."""
        self._admitted = " ".join(sorted({*unseen, *self._admitted.split()}))
        self._let_go(unseen - set(self.definition.peers.split()))

    def _let_go(self, gone: Set[str]) -> None:
        if self._had and gone:
            kept = " ".join(peer for peer in self._had.peers.split() if peer not in gone)
            self._had = self._had._replace(peers=kept)

    def _leave(self, reason: Reason, store: Store) -> None:
        self.forget(store)
        self.result = Left(reason)

    def _resolve(
        self, service: str, slices: tuple[Slice, ...], store: Store, options: Options
    ) -> Lists | Reason:
        if not options.covers(service):
            return Reason.EXCLUDED
        target = self.target(store)
        if not isinstance(target, Target):
            return target or NO_PODS
        if not all(each.readable for each in slices):
            return Reason.UNREADABLE
        return resolve.resolve(target, list(slices), options, self.definition.sticky)

    def _take(self, lists: Lists, revision: int, now: float) -> Lists:
        is_first = not self.history.steps
        is_new = self.history.record(lists.peers, revision, now)
        last = self._fresh
        # A mere reordering is no change, and would reshuffle the subsets of a hashed backend.
        if last and (is_first or not is_new) and peers.are_same(last.peers, lists.peers):
            lists = lists._replace(peers=last.peers)
        if lists.peers == self.definition.peers:  # one copy of each saves 1 MiB in 5,000 Services
            lists = lists._replace(peers=self.definition.peers)
        if last and peers.are_same(last.draining, lists.draining):
            lists = lists._replace(draining=last.draining)
        self._fresh = lists
        return lists

    def _decide(
        self, binding: Binding, fresh: Lists, slices: tuple[Slice, ...], blind: bool
    ) -> Result:
        listed = self.definition.peers
        had = self._had or Lists(listed, "")
        found = usable(
            *(fresh, had.peers, listed, self._dropped or {}, dropped.draining(slices)),
            waiting=self.waiting,
            blind=blind,
            sticky=self.definition.sticky,
        )
        if self.waiting and found.peers != fresh.peers and peers.are_same(found.peers, fresh.peers):
            self._fresh = fresh = fresh._replace(peers=found.peers)  # in the order that nginx has
        self._admitted = self._gained(found.peers) if self.waiting else ""
        is_fresh = found[:2] == fresh[:2]
        self._had = fresh if is_fresh else Lists(found.peers, found.draining)
        identities = tuple(sorted(binding.identities))
        entry = Entry(binding.service, identities, *found, self._admitted, since=self.since)
        return Fresh(entry) if is_fresh else Waiting(entry)

    def _gained(self, in_use: str) -> str:
        """The peers that nginx has not had from us since before this wait."""
        own = set(self._had.peers.split() if self._had else ()).difference(self._admitted.split())
        return " ".join(peer for peer in in_use.split() if peer not in own)

    def _follow_dropped(
        self, service: str, fresh: Lists, slices: tuple[Slice, ...], store: Store
    ) -> None:
        known, had = self._dropped or {}, self._had or Lists(self.definition.peers, "")
        if not (known or had.draining) and had.peers == fresh.peers == self.definition.peers:
            return
        in_use, listed, ready = map(peers.as_set, (had.peers, self.definition.peers, fresh.peers))
        missing = (in_use - ready) | (listed - ready) | ({*known, *had.draining.split()} - ready)
        new = missing.difference(known)
        earlier = dropped.find(set(map(peers.address_of, new)), self._slices)
        pods = {p: known.get(p) or dropped.new(service, p, earlier, p in in_use) for p in missing}
        present = dropped.find({pod.address for pod in pods.values()}, slices)
        found = {}
        for peer, pod in pods.items():
            pod.follow(present.get(pod.address), self.waiting)
            pod.is_listed = peer in listed
            if pod.in_slices or pod.is_listed or (self.waiting and peer in in_use):
                found[peer] = pod
        self._set_dropped(found, store)

    def _set_dropped(self, pods: dict[str, Dropped], store: Store) -> None:
        store.look_out(set(pods.values()), set((self._dropped or {}).values()))
        self._dropped = pods or None
