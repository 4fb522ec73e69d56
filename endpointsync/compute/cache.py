"""What we know of the cluster: every Service, slice and Ingress, and how they belong together."""

import bisect
import collections
import operator
from collections.abc import Iterable, Iterator

from endpointsync.compute.leftovers import Leftovers
from endpointsync.compute.objects import HEADLESS, Ingress, Kind, Object, Service, Slice

_FORMER_HEADLESS = 1000
_KEY = operator.attrgetter("key")


class Store:
    """The cache of the cluster's objects. The watchers write it, and the snapshots read it."""

    def __init__(self) -> None:
        self.objects: dict[Kind, dict[str, Object]] = {kind: {} for kind in Kind}
        self.problems: dict[tuple[Kind, str], str] = {}
        self.leftovers: set[Leftovers] = set()  # each is told of what changes in slices
        # The keys and identities that headless Services have lately given up.
        self.former_headless = collections.deque[tuple[str, str]](maxlen=_FORMER_HEADLESS)
        self._slices: dict[str, tuple[Slice, ...]] = {}  # by Service, in order
        self._canaries: dict[str, dict[str, Ingress]] = {}  # by backend

    def put(self, kind: Kind, key: str, new: Object | None) -> set[str]:
        """Stores an object, or deletes it. Returns the Services that this touches or, for an
        Ingress, the canary backends."""
        old = self.objects[kind].pop(key, None)
        self.problems.pop((kind, key), None)
        touched = self._unindex(old) if old else set()
        if new:
            self.objects[kind][key] = new
            if new.problem:
                self.problems[kind, key] = new.problem
            touched |= self._index(new)
        if isinstance(new, Slice) and self.leftovers:
            touched |= self._tell_leftovers(old, new)
        if isinstance(old, Service) and old.identity.startswith(HEADLESS):
            still = isinstance(new, Service) and new.identity == old.identity
            if not still:
                self.former_headless.append((key, old.identity))
        return touched - {""}

    def canaries(self, backend: str) -> Iterable[Ingress]:
        """The canary Ingresses that name this backend."""
        return self._canaries.get(backend, {}).values()

    def service(self, key: str) -> Service | None:
        found = self.objects[Kind.SERVICE].get(key)
        return found if isinstance(found, Service) else None

    def slices(self, service: str) -> list[Slice]:
        """The slices with this Service's label, by name, so that all replicas agree on order."""
        return list(self._slices.get(service, ()))

    def candidates(self, name: str) -> Iterator[Service]:
        """Every Service that "<namespace>-<service>-<port>" could stand for."""
        parts = name.split("-")
        for first in range(1, len(parts) - 1):
            namespace = "-".join(parts[:first])
            for last in range(first + 1, len(parts)):
                if service := self.service(f"{namespace}/{'-'.join(parts[first:last])}"):
                    yield service

    def _index(self, new: Object) -> set[str]:
        if isinstance(new, Ingress) and new.canary:
            for backend in new.backends:
                self._canaries.setdefault(backend, {})[new.key] = new
            return set(new.backends)
        if isinstance(new, Slice):
            slices = self.slices(new.service)
            bisect.insort(slices, new, key=_KEY)
            self._slices[new.service] = tuple(slices)
        return {new.service}

    def _unindex(self, old: Object) -> set[str]:
        if isinstance(old, Ingress) and old.canary:
            for backend in old.backends:
                del self._canaries[backend][old.key]
                if not self._canaries[backend]:
                    del self._canaries[backend]
            return set(old.backends)
        if isinstance(old, Slice):
            self._slices[old.service] = tuple(s for s in self._slices[old.service] if s is not old)
            if not self._slices[old.service]:
                del self._slices[old.service]
        return {old.service}

    def _tell_leftovers(self, old: Object | None, new: Slice) -> set[str]:
        before = old.endpoints if isinstance(old, Slice) else ()
        states = {(e.address, e.pod): e.state for e in before}
        changed = [e for e in new.endpoints if states.get((e.address, e.pod)) is not e.state]
        return {
            each.service
            for each in self.leftovers
            if each.notice(new.service, changed, states.keys())
        }
