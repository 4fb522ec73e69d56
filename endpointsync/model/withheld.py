"""Estimates which pods of a backend nginx holds back, for `explain`, `diff` and `/wait`.

A change of an Ingress, a ConfigMap or a Service is *pending* until nginx has loaded it. It *covers*
the requests that nginx may then treat differently. Meanwhile a covered request gets no pod that
became ready (was *born*) after the change, unless the ingress controller lists that pod.

Only nginx knows which requests a change covers. This file makes a coarse estimate from the
Ingresses' routes, which errs in only one direction: it may name a change that covers none of the
backend's requests, but misses none that does. No request depends on it.

A *peer* is "address:port". A backend's `entry` is the sidecar's record of it, and its
`controller_backend` is the controller's, whose peers are `listed`.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from endpointsync.model import covers, peers, view
from endpointsync.model.changes import Change, Changes
from endpointsync.model.controller_backends import ControllerBackend
from endpointsync.model.covers import CATCH_ALL, Cover, Path
from endpointsync.model.entry import Entry
from endpointsync.model.rules import Ingress, Route


class Withholding(NamedTuple):
    """What the pending changes do to the requests that they cover."""

    label: str  # the object of the oldest such change, such as "ingress shop/web"
    seen_at: float
    cover: Cover
    is_total: bool  # that change covers every request for the backend
    withheld: list[str]  # the ready peers that a covered request may not use
    in_use: list[str]  # the peers to which a covered request's first try may go
    changes: Sequence[Change] = ()  # all the changes that may hold new pods back

    @property
    def is_for_service(self) -> bool:
        """Whether the change is one of the backend's Service, and not of a rule."""
        return self.label.startswith("service ")


def _wider_names(server: str) -> Iterator[str]:
    """The servers that can answer for a name which has no server of its own."""
    labels = server.split(".")
    yield from (".".join(["*", *labels[at:]]) for at in range(1 + (labels[0] == "*"), len(labels)))
    if server != CATCH_ALL:
        yield CATCH_ALL


def _can_overlap(path: Path, route: Route) -> bool:
    starts = [each.partition(".")[0] for each in (path[1], covers.start_of(route.path))]
    return path[2] + 1 >= len(route.path) and max(starts).startswith(min(starts))


class _Index:
    """The pending changes, by what they cover. Each list has the oldest change first."""

    def __init__(self) -> None:
        self.newest = 0
        self.everything: list[Change] = []
        self.by_backend = collections.defaultdict[str, list[Change]](list)
        self.by_server = collections.defaultdict[str, list[tuple[Change, Path | None]]](list)
        # For each wildcard server and the catch-all, the oldest change that may move one of the
        # hosts that it serves to another server.
        self.beneath: dict[str, Change] = {}
        self.wildcards: list[Change] = []  # changes that name a wildcard host or alias

    def add(self, changes: Iterable[Change]) -> None:
        """Indexes these changes. None may be older than a change that the index already has."""
        for change in sorted(changes, key=lambda each: each.edit.since):
            cover, self.newest = change.edit.cover, change.edit.since
            if cover.everything:
                self.everything.append(change)
            for name in (*cover.backends, *cover.routed_to):
                self.by_backend[name].append(change)
            for server in cover.plain_http:
                self.by_server[server].append((change, None))
            for path in cover.paths:
                self.by_server[path[0]].append((change, path))
            names = {*cover.aliases, *(server for server, *_ in cover.paths)}
            for name in () if cover.is_canary_share else names:
                for wider in _wider_names(name):
                    self.beneath.setdefault(wider, change)
            if any("*" in name for name in names):
                self.wildcards.append(change)


class WithheldPods:
    """Finds the pending changes of a backend, by the Ingresses that route to it."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self._ingresses: dict[str, dict[str, Ingress]] = {}  # by backend and key
        self._with_aliases = collections.Counter[str]()  # for each host, its Ingresses with aliases
        self._index = _Index()
        self._revision = self._pending_revision = 0  # of the table, when it was last indexed

    def put(self, old: Ingress | None, new: Ingress | None) -> None:
        """Updates the index of Ingresses. Call it for each change of an Ingress."""
        if old:
            for name in old.backends:
                del self._ingresses[name][old.key]
                if not self._ingresses[name]:
                    del self._ingresses[name]
            if old.aliases:
                self._with_aliases -= collections.Counter(old.hosts)
        if new:
            for name in new.backends:
                self._ingresses.setdefault(name, {})[new.key] = new
            self._with_aliases.update(new.hosts if new.aliases else ())

    def of(
        self,
        controller_backend: ControllerBackend,
        entry: Entry,
        primaries: Sequence[str],
        cutoff_at: float,
    ) -> Withholding | None:
        """Returns what the pending changes do to this backend's requests, or None if nothing.

        For a canary, `primaries` are the backends from which it takes requests. `entry.cutoff` is
        the resource version of a pending change of the Service, if there is one, and `cutoff_at` is
        when the sidecar saw that change.
        """
        name, listed = controller_backend.name, controller_backend.peers
        if peers.are_same(entry.peers, listed) and not (entry.draining or entry.ejected):
            return None  # the controller lists the same pods, so nginx holds none back
        found = sorted(
            self.covering(controller_backend, primaries), key=lambda each: each.edit.since
        )
        if not (found or entry.cutoff):
            return None
        withholding_changes = (
            found if any(_withholds_new_pods(each, name) for each in found) else []
        )
        own = int(entry.cutoff) if entry.cutoff else math.inf
        born_before, left_from = (
            min([own, *(c.edit.since for c in e[:1])]) for e in (withholding_changes, found)
        )
        covered = view.of_covered_requests(entry, listed, born_before, left_from)
        withheld = sorted(peers.as_set(entry.peers).difference(covered.in_full_use))
        in_use = covered.first_try(entry, bool(controller_backend.canary))
        if not withheld and set(in_use) == set(entry.usable):
            return None
        if own <= (born_before if withheld else left_from):
            return Withholding(
                f"service {entry.service}", cutoff_at, Cover(), True, withheld, in_use
            )
        edit = (withholding_changes if withheld else found)[0].edit
        is_total = bool(entry.cutoff) or self._is_total(edit.cover, controller_backend)
        return Withholding(
            edit.label, edit.seen_at, edit.cover, is_total, withheld, in_use, withholding_changes
        )

    def _is_total(self, cover: Cover, controller_backend: ControllerBackend) -> bool:
        names = controller_backend.name, *controller_backend.canaries
        if cover.everything or any(name in cover.backends for name in names):
            return True
        ingresses = self._ingresses.get(controller_backend.name, {})
        return controller_backend.name in cover.routed_to and all(
            k in cover.ingresses for k in ingresses
        )

    def _present_index(self) -> _Index:
        changes = self.changes
        added = changes.pending_after(self._revision)
        if self._pending_revision != changes.pending_revision or any(
            e.edit.since < self._index.newest for e in added
        ):
            self._index, added = _Index(), changes.pending
        self._index.add(added)
        self._revision, self._pending_revision = changes.revision, changes.pending_revision
        return self._index

    def covering(
        self, controller_backend: ControllerBackend, primaries: Sequence[str]
    ) -> Iterator[Change]:
        """Yields the pending changes that may cover some of this backend's requests."""
        index = self._present_index()
        yield from index.everything
        for name in (controller_backend.name, *controller_backend.canaries, *primaries):
            yield from index.by_backend.get(name, ())
        for name in (
            (controller_backend.name, *primaries) if index.by_server or index.beneath else ()
        ):
            for ingress in self._ingresses.get(name, {}).values():
                for route in ingress.routes:
                    if route.backend == name:
                        yield from self._on_route(route, controller_backend.hashed)

    def _on_route(self, route: Route, is_keyed: bool) -> Iterator[Change]:
        """Yields the changes that may cover a route. On a sticky or hashed backend (`is_keyed`), a
        change of any path of the host counts."""
        index, server = self._index, covers.server_of(route.host)
        for change, path in index.by_server.get(server, ()):
            if is_keyed or path is None or _can_overlap(path, route):
                yield change
                if not change.edit.cover.is_canary_share:
                    break  # no later change holds more back
        has_aliases = route.host in self._with_aliases
        if change_beneath := index.beneath.get(CATCH_ALL if has_aliases else server):
            yield change_beneath
        if has_aliases or server.startswith("*"):
            yield from index.wildcards[:1]


def _withholds_new_pods(change: Change, name: str) -> bool:
    """Whether the change keeps requests from this backend's new pods. A change of a canary's share
    does not do so for the primary, unless the canary has the full weight."""
    cover = change.edit.cover
    return not cover.is_canary_share or change.holds_primary or name in cover.backends
