"""The entries that nginx should have, and which of them it has yet to acknowledge.

Invariants:
 * `revision` grows by one with every change of an entry, and only then.
 * A name is in `pending` from a change of its entry until the outbox removes it.
 * An event costs only the backends that it touches.
Times are arguments: there is no clock here.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from endpointsync.compute.backend import Backend, Entry, split_name
from endpointsync.compute.binding import Binding
from endpointsync.compute.cache import Store
from endpointsync.compute.catalog import Definition
from endpointsync.compute.objects import Kind
from endpointsync.compute.reasons import Reason
from endpointsync.compute.resolve import Lists, Rules


class Change(NamedTuple):
    """A change of an entry that is on its way to nginx."""

    revision: int
    seen_at: float | None = None  # when we saw the event, if one caused the change
    trigger_time: str = ""  # when Kubernetes says that the change began


class Snapshot:
    """Every backend of one plane, found by its name or by its Service."""

    def __init__(self, store: Store, rules: Rules, stream: bool) -> None:
        self.store = store
        self.rules = rules
        self.stream = stream
        self.backends: dict[str, Backend] = {}
        self.revision = 0
        self.pending: dict[str, Change] = {}  # the oldest unacknowledged change of each backend
        self.departed: dict[str, float] = {}  # out of the catalog, but old workers may use them
        self.suspects: set[str] = set()  # Services of which the controller knows something new
        self._stale_since: float | None = None
        self._bound: dict[str, list[str]] = {}  # Service -> its backends
        self._names: list[str] = []  # sorted, to find those that a Service's name could give

    def entry(self, name: str) -> Entry | None:
        backend = self.backends.get(name)
        return backend.entry if backend else None

    def touch(self, kind: Kind, service: str, now: float, trigger_time: str = "") -> None:
        """Takes note that a Service, or one of its slices, has changed in the cache."""
        names = self._named_like(service) if kind is Kind.SERVICE else self._bound.get(service, ())
        for name in list(names):
            self.refresh(name, now, kind is Kind.SERVICE, (now, trigger_time))

    def define(self, definition: Definition, now: float) -> float | None:
        """Takes a definition from the controller. Returns by how long we were ahead of its list."""
        name = definition.name
        self.departed.pop(name, None)
        old = self.backends[name].definition if name in self.backends else None
        if old is definition:
            return None
        backend = self.backends.get(name) or self._add(definition)
        backend.definition = definition
        self.refresh(name, now)
        if old and old.peers == definition.peers:
            return None
        past = backend.last_had(definition.peers)
        backend.defined_at = now
        backend.overruled = bool(old) and not (past and definition.peers)
        if past is None:
            backend.news_at = now
            if old and backend.entry:
                self.suspects.add(backend.entry.service)
        if past is None or backend.overruled:
            self.refresh(name, now)
        return now - past.at if old and past else None

    def depart(self, name: str, now: float) -> None:
        self.departed.setdefault(name, now)

    def expire(self, departed_before: float) -> None:
        for name in [n for n, at in self.departed.items() if at <= departed_before]:
            del self.departed[name]
            backend = self.backends.pop(name)
            self._names.pop(bisect.bisect_left(self._names, name))
            self._index(name, backend.binding, None)
            if backend.entry:
                self._changed(name)

    def inherit(self, name: str, entry: Entry, now: float) -> None:
        """Takes over what an earlier writer knew, where the cluster no longer tells us."""
        backend = self.backends.get(name)
        _, stem = split_name(name, self.stream)
        if not stem.startswith(entry.service.replace("/", "-") + "-"):
            return
        if backend is None:
            backend = self._add(Definition(name, entry.identities[0]))
            self.depart(name, now)
        bound = backend.binding
        inherited = Binding(entry.service, entry.identities)
        if bound and bound.service == entry.service:
            inherited = Binding(entry.service, bound.identities + entry.identities)
        elif backend.definition.identity not in entry.identities:
            return
        else:
            backend.lists = None
        backend.binding = inherited
        if backend.lists is None:
            backend.lists = Lists(entry.peers, entry.draining)
        self._index(name, bound, inherited)
        self.refresh(name, now)

    def set_stale(self, last_proof: float | None, now: float) -> None:
        """While stale, a backend goes back to the controller if that has had news of it since."""
        before, self._stale_since = self._stale_since, last_proof
        if before != last_proof:
            since = min(at for at in (before, last_proof) if at is not None)
            for name in [n for n, backend in self.backends.items() if backend.news_at > since]:
                self.refresh(name, now)

    def refresh(
        self, name: str, now: float, rebind: bool = True, event: tuple[float, str] | None = None
    ) -> None:
        backend = self.backends.get(name)
        if backend is None:
            return
        binding, entry = backend.binding, backend.entry
        if rebind:
            backend.rebind(self.store)
            self._index(name, binding, backend.binding)
        backend.update(self.store, self.rules, self.revision + 1, now)
        if backend.entry and self._stale_since is not None and backend.news_at > self._stale_since:
            backend.entry, backend.reason = None, Reason.STALE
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
