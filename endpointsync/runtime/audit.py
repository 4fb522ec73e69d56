"""Checks our view against the API server, and nginx against our view, beside the live path.

It writes nothing itself: a difference starts a relist or a resynchronisation. Objects change while
it looks, so a difference counts only if a second, consistent read shows it and the watch then
fails to deliver it.
"""

import asyncio
import random
from collections.abc import Callable, Iterable, Mapping

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.watch import Watcher
from endpointsync.compute import objects
from endpointsync.compute.cache import Store
from endpointsync.compute.objects import SERVICE_LABEL, Kind
from endpointsync.dataplane.nginx import NginxError
from endpointsync.dataplane.plane import Plane
from endpointsync.support import logs, metrics
from endpointsync.support.timing import jitter

_GRACE_SECONDS = 1.0  # how far a healthy watch may trail a read
_NEWS_SECONDS = 5.0  # the least time between two reads that the controller's news prompts
_SECOND_READS = 5
_LIST_SECONDS = 120  # the pages must all be read before the continue token expires


class Audit:
    """The safety net under the watches and the pushes."""

    def __init__(
        self, api: Api, store: Store, watchers: Mapping[Kind, Watcher], planes: list[Plane]
    ) -> None:
        self._api, self._store, self._watchers, self._planes = api, store, watchers, planes

    async def run(self, interval: Callable[[], float]) -> None:
        while True:
            await asyncio.sleep(jitter(interval()))
            try:
                for plane in self._planes:
                    await self._check_nginx(plane)
                for kind in Kind:
                    await self._check_kind(kind, min(interval() / 4, _LIST_SECONDS))
                metrics.AUDITS.inc()
            except (ApiError, NginxError) as error:
                logs.warning("the audit has stopped short", error=str(error))

    async def follow_news(self) -> None:
        """If the controller has a list that we never had, our watch may be lagging."""
        while True:
            await asyncio.sleep(_NEWS_SECONDS + jitter(_GRACE_SECONDS))
            suspects = [each for plane in self._planes for each in plane.snapshot.suspects]
            for plane in self._planes:
                plane.snapshot.suspects.clear()
            if suspects:
                try:
                    await self._check_service(random.choice(suspects))
                except ApiError as error:
                    logs.debug("cannot check the controller's news", error=str(error))

    async def _check_service(self, service: str) -> None:
        namespace, _, name = service.partition("/")
        slices = [each.key for each in self._store.slices(service)]
        await self._confirm(Kind.SLICE, namespace, slices, labelSelector=f"{SERVICE_LABEL}={name}")
        await self._confirm_object(Kind.SERVICE, service)

    async def _check_kind(self, kind: Kind, seconds: float) -> None:
        known = self._store.objects[kind]
        before, suspects = dict(known), []
        async for items, _ in self._api.pages(kind, self._watchers[kind].namespace):
            for key, theirs in filter(None, map(objects.locate, items)):
                old = before.pop(key, None)
                if old is known.get(key) and (old is None or old.resource_version != theirs):
                    suspects.append((key, old))
            await asyncio.sleep(jitter(seconds * len(items) / max(len(known), len(items), 500)))
        await asyncio.sleep(_GRACE_SECONDS)
        unchanged = [key for key, old in (*suspects, *before.items()) if known.get(key) is old]
        for key in random.sample(unchanged, min(len(unchanged), _SECOND_READS)):
            if await self._confirm_object(kind, key):
                return

    async def _confirm_object(self, kind: Kind, key: str) -> bool:
        namespace, _, name = key.partition("/")
        return await self._confirm(kind, namespace, [key], fieldSelector=f"metadata.name={name}")

    async def _confirm(
        self, kind: Kind, namespace: str, expected: Iterable[str], **selectors: str
    ) -> bool:
        """Reads a few objects, and starts a relist if the watch does not bring what they show."""
        watcher = self._watchers[kind]
        true: dict[str, str | None] = dict.fromkeys(expected)
        with watcher.recording() as delivered:
            async for items, _ in self._api.pages(kind, namespace, **selectors):
                true.update(filter(None, map(objects.locate, items)))
            if self._differing(kind, true):
                await asyncio.sleep(_GRACE_SECONDS)
        missed = sorted(self._differing(kind, true) - delivered)
        if missed:
            logs.warning("the watch has missed a change", kind=kind.plural, name=missed[0])
            metrics.AUDIT_DIFFERENCES.labels("api").inc()
            watcher.relist()
        return bool(missed)

    def _differing(self, kind: Kind, true: Mapping[str, str | None]) -> set[str]:
        known = self._store.objects[kind]
        return {
            key
            for key in true
            if true[key] != (known[key].resource_version if key in known else None)
        }

    async def _check_nginx(self, plane: Plane) -> None:
        if name := await plane.audit():
            logs.warning("nginx holds another entry than we pushed", backend=name)
            metrics.AUDIT_DIFFERENCES.labels("nginx").inc()
