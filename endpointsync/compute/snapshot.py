"""The entries that nginx should have, and which of them it has yet to acknowledge.

Invariants:
 * `revision` grows by one with every change of an entry, and only then.
 * A name is in `pending` from a change of its entry until the outbox removes it.
 * An event costs only the backends that it touches.
Times are arguments: there is no clock here.
"""

import bisect
from collections.abc import Container, Iterator, Sequence, Set
from typing import NamedTuple

from endpointsync.compute.affected import EVERY_BACKEND
from endpointsync.compute.backend import Backend, Circumstances, split_name
from endpointsync.compute.binding import Binding
from endpointsync.compute.cache import Store
from endpointsync.compute.catalog import Definition
from endpointsync.compute.ejection import Answer, Ejection
from endpointsync.compute.history import Verdict
from endpointsync.compute.narrator import Narrator
from endpointsync.compute.objects import Kind, order
from endpointsync.compute.resolve import Options
from endpointsync.compute.result import Entry
from endpointsync.compute.steps import Sighting
from endpointsync.compute.waits import Edit, Waits

# The post that we find at our start, and the one that the controller may be working on then.
_POSTS_BEFORE_US = 2


class Sight(NamedTuple):
    """How far the cache can be trusted."""

    blind: bool = False  # Services and slices may have changed without our knowing
    unseen: str = ""  # the kind of rules that may have, so that every backend waits


class Change(NamedTuple):
    """A change of an entry that is on its way to nginx."""

    revision: int
    seen_at: float | None = None  # when we saw the event, if one caused the change
    trigger_time: str = ""  # when Kubernetes says that the change began


class Snapshot:
    """Every backend of one plane, found by its name or by its Service."""

    def __init__(self, store: Store, options: Options, stream: bool) -> None:
        self.store = store
        self.options = options
        self.stream = stream
        self.backends: dict[str, Backend] = {}
        self.revision = 0
        self.posts = 0  # that we have read
        self.pending: dict[str, Change] = {}  # the oldest unacknowledged change of each backend
        self.departed: dict[str, float] = {}  # out of the catalog, but old workers may use them
        self.contested: dict[str, Backend] = {}  # in the catalog, with another list than ours
        self.doubted: dict[str, int] = {}  # those with news, by the last post that brought some
        self.ejected: dict[str, Ejection] = {}  # by peer
        self.thinned: dict[str, Entry] = {}  # the entries that have an ejected peer
        self.waits = Waits()
        self.due: set[str] = set()  # to be refreshed soon, because they may have stopped waiting
        self.narrator = Narrator()
        # Once we may have missed the whole life of an Ingress, the backends that a known one names.
        self.routed: Container[str] | None = None
        self._waiting: set[str] = set()  # whose results are those of a wait
        self._may_eject = False
        self._sight = Sight()
        self._bound: dict[str, list[str]] = {}  # Service -> its backends
        self._names: list[str] = []  # sorted, to find those that a Service's name could give

    def entry(self, name: str) -> Entry | None:
        backend = self.backends.get(name)
        return backend.entry if backend else None

    @property
    def names(self) -> Sequence[str]:
        return self._names

    def awaited(self, name: str) -> str:
        """The object that a backend waits for the controller to load, if there is one."""
        backend = self.backends[name]
        if backend.awaits_service and backend.binding:
            return f"service {backend.binding.service}"
        return self._awaited_rule(name)

    def touch(self, kind: Kind, service: str, now: float, trigger_time: str = "") -> None:
        """Takes note of a change in the cache: of a Service, or of its slices."""
        if kind is Kind.SLICE:
            for name in list(self._bound.get(service, ())):
                self.refresh(name, now, False, (now, trigger_time))
            return
        changed = self.store.service(service)
        edited_at = order(changed.resource_version) if changed else 0
        for name in list(self._named_like(service)):
            self.refresh(name, now, True, (now, trigger_time), edited_at)

    def begin_wait(self, edit: Edit) -> None:
        """A wait for all leaves the entries that have the controller's list: there are too many."""
        self.waits.begin(edit)
        names = set(self.contested if edit.names is EVERY_BACKEND else edit.names)
        for name in names & self.backends.keys():
            names.update(self._share_wait(self.backends[name].definition))
        for name in names & self.backends.keys():
            self.refresh(name, edit.at, False, None, edit.version)

    def end_waits(self, until: float, mark: int) -> None:
        """Workers from this mark on have the edits up to this time."""
        ended = self.waits.end(until)
        for name in self.backends if ended is EVERY_BACKEND else ended & self.backends.keys():
            self.backends[name].since = mark if self.options.rules_first else 0
            self.due.add(name)

    def forget_marks(self) -> None:
        """A new nginx counts from the start."""
        for name, backend in self.backends.items():
            if backend.since:
                backend.since = 0
                self.due.add(name)

    def set_options(self, options: Options) -> None:
        if options != self.options:
            self.options = options
            self.due.update(self.backends)

    def define(self, definition: Definition, now: float) -> None:
        """Takes a definition from the controller."""
        name = definition.name
        is_new = self.departed.pop(name, None) is not None or name not in self.backends
        backend = self.backends.get(name) or self._add(definition)
        if verdict := backend.define(definition, self.store, self.posts < _POSTS_BEFORE_US, now):
            self.narrator.posted(backend, now)
        if verdict is Verdict.NEWS:
            self.doubted[name] = self.posts + 1
        self.due.update(self._share_wait(definition))
        before = None if is_new else backend.sighting
        self._update(backend, now, rebind=True, event=None, edited_at=0)
        if before is None and self.posts == 0:
            before = backend.sighting  # what we find at our start has not just happened
        self._narrate(backend, before, now)

    def depart(self, name: str, now: float) -> None:
        if name not in self.departed:
            self.departed[name] = now
            self.narrator.departed(self.backends[name], now)
        self.contested.pop(name, None)
        self.doubted.pop(name, None)

    def end_post(self) -> None:
        """Follows the last `define` and `depart` of a post. While we are blind, a list that looks
        late may be one that has come back."""
        self.posts += 1
        for name, backend in self.contested.items():
            if backend.history.post_ended() or self._sight.blind:
                self.doubted[name] = self.posts

    def refute(self, posts: int) -> None:
        """Ends the doubts that these first posts have raised."""
        for name in [name for name, post in self.doubted.items() if post <= posts]:
            del self.doubted[name]
            if name in self._waiting:
                self.due.add(name)

    def set_sight(self, sight: Sight, now: float) -> None:
        if sight == self._sight:
            return
        self._sight = sight
        for name in list(self.contested):
            self.refresh(name, now, rebind=False)
        self.due |= self._waiting

    def allow_ejections(self, allowed: bool, now: float) -> None:
        """Either way, those that were made so far end."""
        self._may_eject = allowed
        self.readmit(list(self.ejected), now)

    def eject(self, peer: str, cause: Answer, now: float) -> list[str]:
        """Takes a peer out of every list that has another. Returns the names of those."""
        if not self._may_eject:
            return []
        self.ejected[peer] = Ejection(cause, now)
        for name, backend in self.backends.items():
            if backend.entry and peer in backend.entry.peers:
                self.refresh(name, now, rebind=False)
        return self.without(peer)

    def readmit(self, returning: list[str], now: float) -> None:
        for peer in returning:
            self.ejected.pop(peer, None)
        for name in list(self.thinned):
            self.refresh(name, now, rebind=False)

    def without(self, peer: str) -> list[str]:
        """The backends that a peer has been ejected from."""
        return [name for name, entry in self.thinned.items() if peer in entry.ejected.split()]

    def expire(self, departed_before: float) -> None:
        for name in [n for n, at in self.departed.items() if at <= departed_before]:
            del self.departed[name]
            backend = self.backends.pop(name)
            self.thinned.pop(name, None)
            self._waiting.discard(name)
            self._names.pop(bisect.bisect_left(self._names, name))
            self._index(name, backend.binding, None)
            backend.forget(self.store)
            if backend.entry:
                self._changed(name)

    def start_over(self, name: str, now: float) -> None:
        """nginx has been on the controller's list, so a wait has no pod of ours to keep."""
        if name in self._waiting:
            self.backends[name].start_over()
            self.refresh(name, now, rebind=False)

    def inherit(self, name: str, entry: Entry, unseen: Set[str], now: float) -> None:
        """Takes an entry that an earlier writer has left in nginx."""
        _, stem = split_name(name, self.stream)
        if not stem.startswith(entry.service.replace("/", "-") + "-"):
            return
        backend = self.backends.get(name)
        if backend is None:  # only old workers have it
            service = self.store.service(entry.service)
            ports = service.ports if service else ()
            backend = self._add(Definition(name, entry.identities[0], ports=ports))
            self.departed[name] = now
        for peer in entry.ejected.split() if self._may_eject else ():
            self.ejected.setdefault(peer, Ejection(Answer.INHERITED, now))
        before = backend.binding
        backend.inherit(entry, unseen, self.store, now)
        self._index(name, before, backend.binding)
        edit = self.waits.awaited(name)
        self.refresh(name, now, edited_at=edit.version if edit and not edit.is_single else 0)

    def refresh(
        self,
        name: str,
        now: float,
        rebind: bool = True,
        event: tuple[float, str] | None = None,
        edited_at: int = 0,
    ) -> None:
        if backend := self.backends.get(name):
            before = backend.sighting
            self._update(backend, now, rebind, event, edited_at)
            if name not in self.departed:
                self._narrate(backend, before, now)

    def _awaited_rule(self, name: str) -> str:
        if not self.options.rules_first:
            return ""
        if edit := self.waits.awaited(name):
            return edit.label
        is_orphan = self.routed is not None and name not in self.routed
        return "the deletion of its ingress" if is_orphan else self._sight.unseen

    def _share_wait(self, definition: Definition) -> list[str]:
        """A canary gets requests from every route to its primary. Returns those that now wait."""
        for canary in definition.canaries:
            self.waits.share(definition.name, canary)
        return [canary for canary in definition.canaries if self.waits.awaited(canary)]

    def _narrate(self, backend: Backend, before: Sighting | None, now: float) -> None:
        self.narrator.refreshed(
            backend, before, backend.stock_digest(self.store, self.options), now
        )

    def _update(
        self,
        backend: Backend,
        now: float,
        rebind: bool,
        event: tuple[float, str] | None,
        edited_at: int,
    ) -> None:
        name = backend.definition.name
        binding, entry = backend.binding, backend.entry
        if rebind:
            backend.rebind(self.store, now)
            self._index(name, binding, backend.binding)
        is_awaited = bool(self._awaited_rule(name))
        around = Circumstances(self._sight.blind, is_awaited, name in self.doubted, edited_at)
        backend.update(self.store, self.options, around, self.revision + 1, now)
        (self._waiting.add if backend.waiting else self._waiting.discard)(name)
        if self.ejected:
            backend.exclude(self.ejected)
        if backend.entry and backend.entry.ejected:
            self.thinned[name] = backend.entry
        else:
            self.thinned.pop(name, None)
        if backend.contested and name not in self.departed:
            self.contested[name] = backend
        else:
            self.contested.pop(name, None)
            self.doubted.pop(name, None)
        if backend.entry != entry:
            self._changed(name, *event or ())

    def _changed(self, name: str, seen_at: float | None = None, trigger_time: str = "") -> None:
        self.revision += 1
        self.pending.setdefault(name, Change(self.revision, seen_at, trigger_time))

    def _add(self, definition: Definition) -> Backend:
        bisect.insort(self._names, definition.name)
        backend = self.backends[definition.name] = Backend(definition, self.stream)
        return backend

    def _index(self, name: str, old: Binding | None, new: Binding | None) -> None:
        if old:
            self._bound[old.service].remove(name)
            if not self._bound[old.service]:
                del self._bound[old.service]
        if new:
            self._bound.setdefault(new.service, []).append(name)

    def _named_like(self, service: str) -> Iterator[str]:
        for protocol in ("tcp-", "udp-") if self.stream else ("",):
            prefix = f"{protocol}{service.replace('/', '-')}-"
            at = bisect.bisect_left(self._names, prefix)
            while at < len(self._names) and self._names[at].startswith(prefix):
                yield self._names[at]
                at += 1
