"""The pods of one backend while we follow its Service: from each new list to its entry."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from endpointsync.model import dropped, peers
from endpointsync.model.cache import Cache
from endpointsync.model.catalog import Definition
from endpointsync.model.dropped import Dropped, Fate
from endpointsync.model.entry import Entry
from endpointsync.model.objects import Slice, order
from endpointsync.model.resolve import Lists
from endpointsync.model.usable import Usable, usable


class Circumstances(NamedTuple):
    """All that a backend's entry depends on, apart from the cache and the options."""

    blind: bool  # Services and slices may have changed without our knowing
    has_gap: bool  # the slices may skip states, as after a listing or a rest
    rule_is_awaited: bool
    has_news: bool  # the controller's, which we have yet to refute
    edited_at: int  # the resource version of the change of rules that we are just told of


def _newest(slices: Sequence[Slice]) -> int:
    return max((order(each.resource_version) for each in slices), default=0)


@dataclass(slots=True)
class Pods:
    service: str
    fresh: Lists | None = None  # what the objects gave last
    slices: tuple[Slice, ...] = ()  # the Service's, as we last saw them
    _followed: int = 0  # their newest resource version that has come in without a wait
    _was_waiting: bool = False
    _had: Lists | None = None  # what nginx has had from us; else it has the controller's
    admitted: str = ""  # those of them that a wait keeps only while the controller lists them
    _dropped: dict[str, Dropped] | None = None  # by peer

    @classmethod
    def inherited(
        cls, entry: Entry, fresh: Lists | None, listed: str, unseen: Set[str], cache: Cache
    ) -> "Pods":
        """As an earlier writer left them. It has not seen the pods at the `unseen` addresses."""
        had, slices = Lists(entry.peers, entry.draining), cache.slices(entry.service)
        pods = cls(entry.service, fresh or had, tuple(slices), _newest(slices), False, had)
        pods.admitted = entry.admitted
        in_use, is_listed = peers.as_set(entry.peers), peers.as_set(listed)
        pods._doubt({p for p in in_use if p in is_listed or peers.address_of(p) in unseen}, listed)
        # It may have seen another pod at an address that it does not use.
        used = {*map(peers.address_of, in_use), *entry.last_resort.split()}
        gone = {peer: dropped.new(entry.service, peer, {}, False) for peer in is_listed - in_use}
        for pod in gone.values():
            pod.state = pod.state if pod.address in used else Fate.TAKEN
        pods._set_dropped(gone, cache)
        return pods

    def forget(self, cache: Cache) -> None:
        self._set_dropped({}, cache)

    def start_over(self) -> None:
        self._had = None

    def posted(self, listed: str) -> None:
        """A wait keeps no pod that both sides have dropped, or that only the controller had."""
        if doubted := {*(self._dropped or ()), *self.admitted.split()}:
            self._let_go(doubted.difference(listed.split()))

    def update(
        self,
        fresh: Lists,
        slices: tuple[Slice, ...],
        definition: Definition,
        around: Circumstances,
        waiting: bool,
        cache: Cache,
    ) -> Usable:
        listed = definition.peers
        if waiting:
            self._review_kept(slices, listed, around)
        else:
            self._followed = _newest(slices)
        self._follow_dropped(fresh, slices, listed, waiting, cache)
        found = usable(
            fresh,
            self._had.peers if self._had else listed,
            listed,
            self._dropped or {},
            dropped.draining(slices),
            waiting=waiting,
            blind=around.blind,
            sticky=definition.sticky,
        )
        if waiting and found.peers != fresh.peers and peers.are_same(found.peers, fresh.peers):
            fresh = fresh._replace(peers=found.peers)  # in the order that nginx has
        self.admitted = self._gained(found.peers) if waiting else ""
        self._had = fresh if found[:2] == fresh else Lists(found.peers, found.draining)
        self.fresh, self.slices, self._was_waiting = fresh, slices, waiting
        return found

    def _review_kept(self, slices: tuple[Slice, ...], listed: str, around: Circumstances) -> None:
        if 0 < around.edited_at < self._followed:
            # Each kind has its own watch, so changes from after a rule can reach us before it.
            # A wait that was under way has dropped only pods that it had to.
            self._had, self._followed = self._had if self._was_waiting else None, 0
            self._doubt(peers.as_set(self._had.peers if self._had else ""), listed)
        if self._had and slices != self.slices:
            had, known = self._had.peers, (self._dropped or {}).values()
            self._let_go(dropped.replaced(had, self.slices, known, slices))
            if around.has_gap:
                present = dropped.by_address(slices)
                self._doubt({p for p in had.split() if peers.address_of(p) not in present}, listed)

    def _doubt(self, unseen: Set[str], listed: str) -> None:
        """We have lost sight of these peers for a while, and other pods may have their addresses
        now. So a wait keeps them only as long as the controller lists them."""
        self.admitted = " ".join(sorted({*unseen, *self.admitted.split()}))
        self._let_go(unseen - peers.as_set(listed))

    def _let_go(self, gone: Set[str]) -> None:
        if self._had and gone:
            kept = " ".join(peer for peer in self._had.peers.split() if peer not in gone)
            self._had = self._had._replace(peers=kept)

    def _gained(self, in_use: str) -> str:
        """The peers that nginx has not had from us since before this wait."""
        own = set(self._had.peers.split() if self._had else ()).difference(self.admitted.split())
        return " ".join(peer for peer in in_use.split() if peer not in own)

    def _follow_dropped(
        self, fresh: Lists, slices: tuple[Slice, ...], listed: str, waiting: bool, cache: Cache
    ) -> None:
        known, had = self._dropped or {}, self._had or Lists(listed, "")
        if not (known or had.draining) and had.peers == fresh.peers == listed:
            return
        in_use, is_listed, ready = map(peers.as_set, (had.peers, listed, fresh.peers))
        missing = (in_use - ready) | (is_listed - ready) | ({*known, *had.draining.split()} - ready)
        new = missing.difference(known)
        earlier = dropped.find(set(map(peers.address_of, new)), self.slices) if new else {}
        pods = {
            peer: known.get(peer) or dropped.new(self.service, peer, earlier, peer in in_use)
            for peer in missing
        }
        present = dropped.find({pod.address for pod in pods.values()}, slices)
        found = {}
        for peer, pod in pods.items():
            pod.follow(present.get(pod.address), waiting)
            pod.is_listed = peer in is_listed
            if pod.in_slices or pod.is_listed or (waiting and peer in in_use):
                found[peer] = pod
        self._set_dropped(found, cache)

    def _set_dropped(self, pods: dict[str, Dropped], cache: Cache) -> None:
        cache.look_out(set(pods.values()), set((self._dropped or {}).values()))
        self._dropped = pods or None
