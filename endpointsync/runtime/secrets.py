"""Watches the names and resourceVersions of Secrets, but only while some Ingress names one.

A Secret in an `auth-secret` or `auth-tls-secret` annotation decides who may reach a pod, so a
change of it counts as a change of that Ingress. The Secrets' data is never requested.
"""

import asyncio
from collections.abc import Callable

from endpointsync.cluster.watch import Watcher
from endpointsync.model.cache import Cache
from endpointsync.model.objects import Kind
from endpointsync.model.rules import Ingress
from endpointsync.support.timing import Alarm


class SecretWatch:
    def __init__(self, cache: Cache, new_watcher: Callable[[], Watcher]) -> None:
        self.watcher: Watcher | None = None
        # The Ingresses that name a Secret, by namespace/name.
        self.ingresses: dict[str, Ingress] = {}
        # For each Secret, the keys of the Ingresses that name it.
        self._named_by: dict[str, set[str]] = {}
        self._cache = cache
        self._new_watcher = new_watcher
        self._changed = Alarm()

    @property
    def is_current(self) -> bool:
        return self.watcher is None or self.watcher.is_current

    def named_by(self, secret: str) -> list[str]:
        return sorted(self._named_by.get(secret, ()))

    def put(self, key: str, new: Ingress | None, since: int) -> None:
        """Notes that an Ingress has changed, or is deleted if `new` is None. Starts the watch with
        the first Ingress that names a Secret, and stops it with the last.

        `since` is the resourceVersion of the Ingress's change. The Secrets that a new watch lists
        count as having changed at that version.
        """
        old = self.ingresses.pop(key, None)
        for secret in old.secrets if old else ():
            self._named_by[secret].remove(key)
            if not self._named_by[secret]:
                del self._named_by[secret]
        for secret in new.secrets if new else ():
            assert new
            self.ingresses[key] = new
            self._named_by.setdefault(secret, set()).add(key)
        if bool(self.ingresses) != bool(self.watcher):
            self._cache.objects[Kind.SECRET].clear()
            self.watcher = self._new_watcher() if self.ingresses else None
            self._cache.missed_from[Kind.SECRET] = since
            self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                watcher = self.watcher
                task = tasks.create_task(watcher.run()) if watcher else None
                while self.watcher is watcher:
                    await self._changed.sleep(None)
                if task:
                    task.cancel()
