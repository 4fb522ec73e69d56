"""Checks that a watch has missed nothing, by comparing a few cached objects with the API server.

A watch that has stopped delivering looks like a quiet cluster. So this file reads some objects with
a consistent list, gives the watch time to catch up with that read, and compares the
resourceVersions.

If the watch has missed a change, all objects of that kind are listed again. After a missed change
or a failed read, the cache counts as stale, and every watch moves to a new connection.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.freshness import QUIET_SECONDS
from endpointsync.cluster.watch import Watcher
from endpointsync.model import objects
from endpointsync.model.cache import Cache
from endpointsync.model.objects import SERVICE_LABEL, Kind, version_number
from endpointsync.support import logs, metrics

_STEP_SECONDS = 0.05
_IDLE_SECONDS = 0.25  # A watch that delivers nothing for this long is taken to have no backlog.


class SpotChecker:
    """Each public method returns whether the cache is right about the objects that it was asked to
    check. It raises ApiError if the read fails or takes longer than `seconds`.

    The cache is right if the watch is open, has delivered every event up to the read or has gone
    idle, and has left each object as the read shows it, or newer.
    """

    def __init__(
        self, api: Api, cache: Cache, watchers: Mapping[Kind, Watcher], pool: str, seconds: float
    ) -> None:
        self._api = api
        self._cache = cache
        self._watchers = watchers
        self._lane = pool
        self._seconds = seconds

    async def services(self, keys: Sequence[str]) -> bool:
        """Checks these Services, each given as namespace/name, and their EndpointSlices."""
        checks = [
            check for key in keys for check in (self._slices(key), self.one(Kind.SERVICE, key))
        ]
        results = await asyncio.gather(*checks, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return all(results)

    async def one(self, kind: Kind, key: str) -> bool:
        namespace, _, name = key.partition("/")
        return await self._check(kind, namespace, [key], {"fieldSelector": f"metadata.name={name}"})

    async def _slices(self, service: str) -> bool:
        namespace, _, name = service.partition("/")
        known = [each.key for each in self._cache.slices(service)]
        selector = {"labelSelector": f"{SERVICE_LABEL}={name}"}
        return await self._check(Kind.SLICE, namespace, known, selector)

    async def _check(
        self, kind: Kind, namespace: str, known: list[str], selector: dict[str, str]
    ) -> bool:
        """Checks the objects that match `selector`. `known` has the keys that the cache expects to
        match, so that an object whose deletion the watch has missed is found too."""
        watcher = self._watchers[kind]
        with watcher.cache_writer.recording() as events:
            try:
                found, resource_version = await self._read(kind, namespace, selector)
            except ApiError as error:
                metrics.API_ERRORS.labels(kind.plural).inc()
                self._distrust(kind, str(error))
                raise
            actual = dict.fromkeys(known, 0) | found
            find_wrong = partial(self._wrong, kind, actual, resource_version, events)
            # A watch gets more time before it is blamed for a difference.
            await watcher.catch_up(
                resource_version,
                _STEP_SECONDS,
                lambda: QUIET_SECONDS if find_wrong() else _IDLE_SECONDS,
            )
            wrong = find_wrong()
        if wrong and not watcher.freshness.needs_list:
            logs.warning("the watch has missed a change", kind=kind.plural, name=wrong[0])
            metrics.AUDIT_DIFFERENCES.labels("api").inc()
            self._distrust(kind, f"the watch of {kind.plural} has missed a change")
            watcher.relist()
        return not wrong and watcher.is_whole

    async def _read(
        self, kind: Kind, namespace: str, selector: dict[str, str]
    ) -> tuple[dict[str, int], int]:
        """Returns the resourceVersion of each matching object, and that of the list itself."""
        found: dict[str, int] = {}
        resource_version = ""
        with self._api.failures(f"list {kind.plural}"):
            async with asyncio.timeout(self._seconds):
                async for items, at in self._api.pages(
                    kind, namespace, pool=self._lane, **selector
                ):
                    found |= {
                        key: version_number(v)
                        for key, v in filter(None, map(objects.locate, items))
                    }
                    resource_version = at
        return found, version_number(resource_version)

    def _wrong(
        self,
        kind: Kind,
        actual: Mapping[str, int],
        resource_version: int,
        events: Mapping[str, int],
    ) -> list[str]:
        """Returns the keys of the objects that the cache has wrong.

        `actual` has each object's resourceVersion in the read, or 0 if it was absent. An object
        that has changed since the read may differ. `events` has the version of each object's last
        event, which is the only trace of a deletion since the read.
        """
        cached = self._cache.objects[kind]
        ours = {
            key: version_number(cached[key].resource_version) if key in cached else 0
            for key in actual
        }
        return [
            key
            for key in sorted(actual)
            if ours[key] != actual[key] and max(ours[key], events.get(key, 0)) <= resource_version
        ]

    def _distrust(self, kind: Kind, reason: str) -> None:
        self._watchers[kind].distrust(reason)
        for watcher in self._watchers.values():
            watcher.replace()  # The other watches are likely to be on the same API server.
