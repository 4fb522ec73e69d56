"""Checks a few objects of the cache against a consistent read. A failure counts against us."""

import asyncio
import time
from collections.abc import Mapping

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.freshness import QUIET_SECONDS
from endpointsync.cluster.watch import Watcher
from endpointsync.compute import objects
from endpointsync.compute.cache import Store
from endpointsync.compute.objects import SERVICE_LABEL, Kind, order
from endpointsync.support import logs, metrics

_STEP_SECONDS = 0.05


class Confirmer:
    """Each method says whether the cache is right, or raises ApiError if no answer came in time.

    Objects change while we read, so one is wrong only if the watch then fails to deliver it. That
    starts a listing, and either outcome moves every watch to a new connection.
    """

    def __init__(
        self, api: Api, store: Store, watchers: Mapping[Kind, Watcher], lane: str, seconds: float
    ) -> None:
        self._api = api
        self._store = store
        self._watchers = watchers
        self._lane = lane
        self._seconds = seconds

    async def service(self, key: str) -> bool:
        return await self.slices(key) and await self.one(Kind.SERVICE, key)

    async def slices(self, service: str) -> bool:
        namespace, _, name = service.partition("/")
        known = [each.key for each in self._store.slices(service)]
        selector = {"labelSelector": f"{SERVICE_LABEL}={name}"}
        return await self._confirm(Kind.SLICE, namespace, known, selector)

    async def one(self, kind: Kind, key: str) -> bool:
        namespace, _, name = key.partition("/")
        return await self._confirm(
            kind, namespace, [key], {"fieldSelector": f"metadata.name={name}"}
        )

    async def _confirm(
        self, kind: Kind, namespace: str, known: list[str], selector: dict[str, str]
    ) -> bool:
        with self._watchers[kind].mirror.recording() as events:
            try:
                found, position = await self._read(kind, namespace, selector)
            except ApiError as error:
                metrics.API_ERRORS.labels(kind.plural).inc()
                self._distrust(kind, str(error))
                raise
            true = dict.fromkeys(known, 0) | found
            deadline = time.monotonic() + QUIET_SECONDS
            while wrong := self._wrong(kind, true, position, events):
                if time.monotonic() >= deadline:
                    break
                await asyncio.sleep(_STEP_SECONDS)
        if wrong and not self._watchers[kind].freshness.needs_listing:
            logs.warning("the watch has missed a change", kind=kind.plural, name=wrong[0])
            metrics.AUDIT_DIFFERENCES.labels("api").inc()
            self._distrust(kind, f"the watch of {kind.plural} has missed a change")
            self._watchers[kind].relist()
        return not wrong

    async def _read(
        self, kind: Kind, namespace: str, selector: dict[str, str]
    ) -> tuple[dict[str, int], int]:
        """The resource version of each object, and of the cluster."""
        found: dict[str, int] = {}
        position = ""
        with self._api.failures(f"list {kind.plural}"):
            async with asyncio.timeout(self._seconds):
                async for items, at in self._api.pages(
                    kind, namespace, lane=self._lane, **selector
                ):
                    found |= {key: order(v) for key, v in filter(None, map(objects.locate, items))}
                    position = at
        return found, order(position)

    def _wrong(
        self, kind: Kind, true: Mapping[str, int], position: int, events: Mapping[str, int]
    ) -> list[str]:
        """The objects that are neither as the read has them, 0 being absent, nor newer."""
        cached = self._store.objects[kind]
        ours = {key: order(cached[key].resource_version) if key in cached else 0 for key in true}
        return [
            key
            for key in sorted(true)
            if ours[key] != true[key] and max(ours[key], events.get(key, 0)) <= position
        ]

    def _distrust(self, kind: Kind, reason: str) -> None:
        self._watchers[kind].distrust(reason)
        for watcher in self._watchers.values():
            watcher.replace()  # they are likely to be on the same server
