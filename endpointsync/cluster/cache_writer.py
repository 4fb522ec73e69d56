"""Writes the watch events and the lists of one kind of object into the cache.

A list runs while the watch goes on, and a new watch may repeat events of the one it replaces. This
file compares resourceVersions, so that neither puts an older object in place of a newer one.

It also keeps the resourceVersion that the cache has reached. If the watch misses events, a list
makes up for them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.events import MAX_EVENT_BYTES, OVERSIZED, Event
from endpointsync.model import objects, rules
from endpointsync.model.cache import Cache
from endpointsync.model.objects import Kind, Object, Slice, version_number
from endpointsync.support import logs, metrics
from endpointsync.support.timing import paced

# A listener is called after each change in the cache, with three arguments: the kind; the key of
# the affected Service or, for kinds other than Services and EndpointSlices, of the object itself;
# and the slice's last-change-trigger-time annotation, or "" if there is no new one.
Listener = Callable[[Kind, str, str], None]
_TOO_LARGE = f"it is over the limit of {MAX_EVENT_BYTES} bytes"


class ListResult:
    """Collects a list page by page. It keeps every key, but only the objects that differ from the
    cache, so that unchanged objects take no new memory."""

    def __init__(self) -> None:
        self.resource_version = ""
        self.keys: set[str] = set()
        self.changed: dict[str, Object] = {}


class CacheWriter:
    """The only writer of one kind of object in the cache. `annotations` is the controller's
    annotation prefix, or None if that is unknown."""

    def __init__(
        self, kind: Kind, cache: Cache, listener: Listener, annotations: str | None
    ) -> None:
        self._resource_version = ""
        self._kind = kind
        self._cache = cache
        self._listener = listener
        self._annotations = annotations
        self._recordings: dict[int, dict[str, int]] = {}
        # Every change counts as missed until the first list has finished.
        cache.resource_versions[kind] = cache.missed_from[kind] = 0

    @property
    def resource_version(self) -> str:
        """The resourceVersion from which a watch resumes, or "" if there is none to resume from."""
        return self._resource_version

    @resource_version.setter
    def resource_version(self, resource_version: str) -> None:
        self._resource_version = resource_version
        if version := version_number(resource_version):
            # Versions go back only when etcd is restored from a backup. Any object may then differ.
            if version < self._cache.resource_versions[self._kind]:
                self._cache.missed_from[self._kind] = 0
            self._cache.resource_versions[self._kind] = version

    def note_missed_events(self) -> None:
        """Records in the cache that events after the present resourceVersion may be missing. Until
        `end_missed_events`, a change is then dated to the first missed version, the earliest it can
        have been."""
        self._cache.missed_from.setdefault(
            self._kind, self._cache.resource_versions[self._kind] + 1
        )

    def end_missed_events(self) -> None:
        self._cache.missed_from.pop(self._kind, None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Mapping[str, int]]:
        """While the block runs, notes the resource version of each object's last event."""
        latest: dict[str, int] = {}
        self._recordings[id(latest)] = latest
        try:
            yield latest
        finally:
            del self._recordings[id(latest)]

    def apply(self, event: Event) -> bool:
        """Applies a watch event, and returns whether it was a new change of an object. An event of
        type ERROR is raised as an ApiError."""
        if event.type == "ERROR":
            status = event.object if isinstance(event.object, dict) else {}
            code = status.get("code")
            message = f"cannot watch {self._kind.plural}: {status.get('message')}"
            raise ApiError(message, code if isinstance(code, int) else 0)
        if event.type == "BOOKMARK":
            with contextlib.suppress(KeyError, TypeError):
                self._advance(objects.field(event.object["metadata"], "resourceVersion", ""))
        if event.type not in ("ADDED", "MODIFIED", "DELETED"):
            return False
        located = self._locate(event.object)
        # A list, or the watch that this one has replaced, may have brought it already.
        if located is None or not self._advance(located[1]):
            return False
        key = located[0]
        for latest in self._recordings.values():
            latest[key] = version_number(self.resource_version)
        deleted = event.type == "DELETED"
        new = None if deleted else self._parse(event.object, *located, event.oversized)
        trigger = self._trigger_time(key, new)
        for touched in self._cache.put(self._kind, key, new):
            self._listener(self._kind, touched, trigger)
        return True

    async def add_page(self, list_result: ListResult, items: list[Any]) -> None:
        known = self._cache.objects[self._kind]
        async for raw in paced(items):
            if located := self._locate(raw):
                key, resource_version = located
                list_result.keys.add(key)
                if key not in known or known[key].resource_version != resource_version:
                    list_result.changed[key] = self._parse(raw, *located, OVERSIZED in raw)

    async def swap_in(self, list_result: ListResult, events: Mapping[str, int]) -> None:
        """Applies a finished list to the cache in one step, and then tells the listener.

        `events` is a `recording` that began before the list. An object with an event newer than the
        list is left alone, or the list would undo that event.
        """
        known = self._cache.objects[self._kind]
        keys = [*(known.keys() - list_result.keys), *list_result.changed]
        older = [
            key
            for key in keys
            if events.get(key, 0) <= version_number(list_result.resource_version)
        ]
        touched: set[str] = set()
        for key in older:
            touched |= self._cache.put(self._kind, key, list_result.changed.get(key))
        self._advance(list_result.resource_version)
        async for each in paced(touched):
            self._listener(self._kind, each, "")

    def _advance(self, resource_version: str) -> bool:
        """Moves the resourceVersion forward. Returns False if the cache has reached it already."""
        if version_number(resource_version) <= version_number(self.resource_version):
            return False
        self.resource_version = resource_version
        return True

    def _trigger_time(self, key: str, new: Object | None) -> str:
        """Returns a slice's last-change-trigger-time, unless the cached slice has the same. Such a
        time belongs to an earlier change, and would make this one look slow in the metrics."""
        old = self._cache.objects[self._kind].get(key)
        if not isinstance(new, Slice):
            return ""
        repeated = isinstance(old, Slice) and old.trigger_time == new.trigger_time
        return "" if repeated else new.trigger_time

    def _locate(self, raw: Any) -> tuple[str, str] | None:
        located = objects.locate(raw)
        if located is None:
            metrics.BAD_OBJECTS.labels(self._kind.plural).inc()
            logs.warning("skipped an object without a name or version", kind=self._kind.plural)
        return located

    def _parse(self, raw: Any, key: str, resource_version: str, oversized: bool) -> Object:
        refusal = _TOO_LARGE if oversized else ""
        if self._kind.affects_endpoints:
            parsed = objects.parse(self._kind, raw, key, resource_version, refusal)
        else:
            parsed = rules.parse(self._kind, raw, key, resource_version, refusal, self._annotations)
        if parsed.problem and parsed.problem != self._cache.problems.get((self._kind, key)):
            metrics.BAD_OBJECTS.labels(self._kind.plural).inc()
            logs.warning("bad object", kind=self._kind.plural, name=key, problem=parsed.problem)
        return parsed
