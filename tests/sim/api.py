"""An API server in memory, whose watches can lag, go mute, fall silent and overtake each other."""

import asyncio
import collections
import contextlib
import time
from typing import NamedTuple

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.events import Event
from endpointsync.model.objects import SERVICE_LABEL

_LATENCY = 0.004


class Written(NamedTuple):
    version: int
    at: float
    event: Event


class Server(Api):
    def __init__(self, on_told):
        super().__init__()
        self.version, self.oldest = 1, 0  # a watch from before the oldest version gets a 410
        self.objects, self.log = collections.defaultdict(dict), collections.defaultdict(list)
        self.lag = collections.defaultdict(float)  # of the watches, by kind
        self.refusals = {}  # an error, or None to hang, by kind
        self.watches = []
        self.told = collections.defaultdict(int)  # the sidecar has had all up to this, by kind
        self._on_told = on_told

    def write(self, kind, raw, deleted=False):
        self.version += 1
        raw = raw | {"metadata": raw["metadata"] | {"resourceVersion": str(self.version)}}
        key = raw["metadata"]["namespace"], raw["metadata"]["name"]
        self.objects[kind][key] = raw
        if deleted:
            del self.objects[kind][key]
        event = Event("DELETED" if deleted else "MODIFIED", raw)
        self.log[kind].append(Written(self.version, time.monotonic(), event))
        for watch in self.watches:
            watch.news.set()
        return self.version

    def end_watches(self, kinds, error=None):
        for watch in self.watches:
            if watch.kind in kinds:
                watch.end(error)

    def is_watched(self, kind):
        """Whether the sidecar has a watch that looks open to it."""
        return any(watch.kind is kind and not watch.has_ended for watch in self.watches)

    def tell(self, kind, version):
        if version > self.told[kind]:
            self.told[kind] = version
            self._on_told(kind)

    async def request(self, kind):
        await asyncio.sleep(_LATENCY)
        if kind in self.refusals:
            error = self.refusals[kind]
            await asyncio.sleep(0 if error else 10)
            raise error or ApiError("the API server has gone silent")

    async def get(self, action, path, query, seconds, lane):
        (kind,) = [each for each in self.log if each.plural == action.split()[1]]
        with self.failures(action):
            async with asyncio.timeout(seconds):
                await self.request(kind)
        self.version += 1  # in a real cluster, something is always being written
        return {"metadata": {"resourceVersion": str(self.version)}}, 0

    async def pages(self, kind, namespace, lane, labelSelector="", fieldSelector=""):
        await self.request(kind)
        items = [
            raw
            for (theirs, name), raw in self.objects[kind].items()
            if namespace in (None, theirs)
            and fieldSelector in ("", f"metadata.name={name}")
            and labelSelector
            in ("", f"{SERVICE_LABEL}={raw['metadata'].get('labels', {}).get(SERVICE_LABEL)}")
        ]
        version = self.version
        yield items, str(version)
        if lane.startswith("listing"):
            self.tell(kind, version)


class Watch:
    """In the place of the sidecar's Connection."""

    def __init__(self, server, scope, websocket):
        self.server, self.kind, self.websocket = server, scope.kind, websocket
        self.action = f"watch {scope.kind.plural}"
        self.news, self.is_mute, self.has_ended = asyncio.Event(), False, False
        self._position, self._error = 0, None

    def end(self, error):
        self.has_ended, self._error = True, error
        self.news.set()

    async def open(self, position):
        await self.server.request(self.kind)
        self._position = int(position)
        if self._position < self.server.oldest:
            raise ApiError("too old", 410)
        self.server.watches.append(self)

    async def close(self):
        with contextlib.suppress(ValueError):
            self.server.watches.remove(self)

    async def read(self, apply, _):
        log = self.server.log[self.kind]
        index = sum(each.version <= self._position for each in log)
        while not self.has_ended:
            self.news.clear()
            wait = None
            if index < len(log) and not self.is_mute:
                wait = log[index].at + _LATENCY + self.server.lag[self.kind] - time.monotonic()
            if wait is not None and wait <= 1e-9:
                self.server.tell(self.kind, log[index].version)
                apply(log[index].event)
                index += 1
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self.news.wait()
        if self._error:
            raise self._error
