"""Checks now and then that no watch event and no update to nginx has been lost.

It compares the cache with a full list from the API server, and each pod list in nginx (an *entry*)
with what nginx has acknowledged. A *plane* is nginx's HTTP or stream subsystem.

The audit repairs nothing itself. A difference makes the watcher list again, or has nginx's entries
read and corrected. Objects change while the audit reads them, so a difference from the API server
counts only if a second read confirms it.
"""

import asyncio
import random
from collections.abc import Callable, Mapping

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.freshness import QUIET_SECONDS
from endpointsync.cluster.spot_check import SpotChecker
from endpointsync.cluster.watch import Watcher
from endpointsync.model import objects
from endpointsync.model.cache import Cache
from endpointsync.model.objects import Kind
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs, metrics
from endpointsync.support.timing import jitter, paced

# The most differing objects of one kind that are read again. One confirmed difference is enough,
# because it has the whole kind listed again.
_SECOND_READS = 5
_SECOND_READ_SECONDS = 30
# The longest time over which the pages of a list are spread. They must all be read before the
# continue token expires.
_LIST_SECONDS = 120


async def _wrong_entry(plane: Plane) -> str | None:
    """Returns a backend for which nginx has another entry than it has acknowledged, if any."""
    if not plane.holding:
        return None
    outbox = plane.pusher.outbox
    before = dict(outbox.acknowledged)
    found = await plane.channel.entries()
    async for name in paced(before.keys() | found.keys()):
        if outbox.acknowledged.get(name) is not before.get(name):
            continue  # it was pushed while we read
        if name in plane.snapshot.unpushed or not plane.holding:
            continue
        if (name in found) != (name in before) or found.get(name) != before.get(name):
            return name
    return None


class Audit:
    def __init__(
        self, api: Api, cache: Cache, watchers: Mapping[Kind, Watcher], planes: list[Plane]
    ) -> None:
        self._api = api
        self._cache = cache
        self._watchers = watchers
        self._planes = planes
        self._spot_checker = SpotChecker(api, cache, watchers, "audit", _SECOND_READ_SECONDS)

    async def run(self, interval: Callable[[], float]) -> None:
        while True:
            await asyncio.sleep(jitter(interval()))
            try:
                for plane in self._planes:
                    await self._check_nginx(plane)
                for watcher in self._watchers.values():
                    if not watcher.forbidden:
                        await self._check_kind(watcher, min(interval() / 4, _LIST_SECONDS))
                metrics.AUDITS.inc()
            except (ApiError, NginxError) as error:
                logs.warning("the audit has stopped short", error=str(error))

    async def _check_kind(self, watcher: Watcher, seconds: float) -> None:
        """Lists one kind of object slowly, over about `seconds`, and compares resourceVersions."""
        cached = self._cache.objects[watcher.kind]
        unlisted, differing = dict(cached), []
        kind, namespace, _ = watcher.scope
        async for items, _ in self._api.pages(
            kind, namespace, pool="audit", **watcher.scope.selectors
        ):
            for key, resource_version in filter(None, map(objects.locate, items)):
                old = unlisted.pop(key, None)
                if old is None or old.resource_version != resource_version:
                    differing.append((key, old))
            await asyncio.sleep(jitter(seconds * len(items) / max(len(cached), len(items), 500)))
        await asyncio.sleep(QUIET_SECONDS)
        # An object that the watch has changed since was only in flight, and is no difference.
        unchanged = [key for key, old in (*differing, *unlisted.items()) if cached.get(key) is old]
        for key in random.sample(unchanged, min(len(unchanged), _SECOND_READS)):
            if not await self._spot_checker.one(watcher.kind, key):
                return

    async def _check_nginx(self, plane: Plane) -> None:
        if name := await _wrong_entry(plane):
            logs.warning("nginx has another entry than we pushed", backend=name)
            plane.pusher.resynchronise()
            metrics.AUDIT_DIFFERENCES.labels("nginx").inc()
