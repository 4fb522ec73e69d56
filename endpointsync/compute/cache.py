"""What we know of the cluster: every Service, slice and Ingress, and how they belong together."""

import collections
from collections.abc import Iterable, Iterator
from typing import TypeVar

from endpointsync.compute.leftovers import Leftovers
from endpointsync.compute.objects import HEADLESS, Ingress, Kind, Object, Service, Slice

T = TypeVar("T")
_FORMER_HEADLESS = 1000


def _remove(index: dict[str, dict[str, T]], group: str, key: str) -> None:
    del index[group][key]
    if not index[group]:
        del index[group]


class Store:
    """The cache of the cluster's objects. The watchers write it, and the snapshots read it."""

    def __init__(self) -> None:
        self.objects: dict[Kind, dict[str, Object]] = {kind: {} for kind in Kind}
        self.problems: dict[tuple[Kind, str], str] = {}
        self.leftovers: set[Leftovers] = set()  # each is told of what changes in slices
        # The keys and identities that headless Services have lately given up.
        self.former_headless = collections.deque[tuple[str, str]](maxlen=_FORMER_HEADLESS)
        self._slices: dict[str, dict[str, Slice]] = {}  # by Service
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
        return [each for _, each in sorted(self._slices.get(service, {}).items())]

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
            self._slices.setdefault(new.service, {})[new.key] = new
        return {new.service}

    def _unindex(self, old: Object) -> set[str]:
        if isinstance(old, Ingress) and old.canary:
            for backend in old.backends:
                _remove(self._canaries, backend, old.key)
            return set(old.backends)
        if isinstance(old, Slice):
            _remove(self._slices, old.service, old.key)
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
