"""An API server in memory, whose watches can lag, go mute, fall silent and overtake each other.

It goes by the plural of a kind, so it serves whichever kinds the sidecar asks for.
"""

import asyncio
import collections
import contextlib
import math
import time
from typing import NamedTuple

from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.events import Event
from endpointsync.support.timing import Alarm

LISTS = ("services", "endpointslices")  # the other kinds hold rules
_LATENCY = 0.004


class Write(NamedTuple):
    key: tuple[str, str, str]  # the plural, the namespace and the name
    version: int
    at: float
    event: Event


class Selection:
    """The objects that a list or a watch is about."""

    def __init__(self, plural, namespace, labelSelector="", fieldSelector=""):
        self.plural, self._namespace = plural, namespace
        self._label = labelSelector.partition("=") if labelSelector else None
        terms = (term.partition("=") for term in fieldSelector.split(","))
        self._fields = {field: value for field, _, value in terms}

    def has(self, write):
        plural, namespace, name = write.key
        if plural != self.plural or self._namespace not in (None, namespace):
            return False
        labels = write.event.object["metadata"].get("labels", {})
        is_labelled = not self._label or labels.get(self._label[0]) == self._label[2]
        is_named = self._fields.get("metadata.name", name) == name
        return is_labelled and is_named and self._fields.get("metadata.name!") != name


class Server(Api):
    def __init__(self, pod):
        super().__init__()
        self.version, self.oldest = 1, 0  # a watch from before the oldest version gets a 410
        self.log = collections.defaultdict(list)  # by plural
        self.lag = collections.defaultdict(float)  # of the watches, by plural
        self.refusals = {}  # an error, or None to hang, by plural
        self.watches = []
        self.on_write = self.on_told = lambda write: None
        self.told_at = -math.inf  # when the sidecar last heard of a change
        self.ever_told = {}  # the newest version of each object that any start of it has had
        self._latest, self._untold = {}, {}  # the last write of each object, and those it lacks
        self._told = {}  # the version of each object that the running sidecar has, and since when
        self._pod = pod

    def write(self, plural, raw, deleted=False):
        self.version += 1
        raw = raw | {"metadata": raw["metadata"] | {"resourceVersion": str(self.version)}}
        key = plural, raw["metadata"].get("namespace", ""), raw["metadata"]["name"]
        event = Event("DELETED" if deleted else "MODIFIED", raw)
        write = Write(key, self.version, time.monotonic(), event)
        self._latest[key] = self._untold[key] = write
        self.log[plural].append(write)
        for watch in self.watches:
            if watch.selection.has(write):
                watch.add(write)
        self.on_write(write)
        return self.version

    def end_watches(self, plurals, error=None):
        for watch in self.watches:
            if watch.selection.plural in plurals:
                watch.end(error)

    # What the sidecar can know

    def forget_sidecar(self):
        self._told, self._untold = {}, dict(self._latest)

    def tell(self, write):
        if write.version > self._told.get(write.key, (0,))[0]:
            self.told_at = time.monotonic()
            self._told[write.key] = write.version, self.told_at
            self.ever_told[write.key] = max(write.version, self.ever_told.get(write.key, 0))
            if self._latest[write.key] is write:
                del self._untold[write.key]
            self.on_told(write)

    def heard_at(self, write):
        """When the running sidecar last heard of that object, if it has had this write."""
        version, at = self._told.get(write.key, (0, 0))
        return at if version >= write.version else math.inf

    def _is_watched(self, write):
        return any(each.selection.has(write) and not each.has_ended for each in self.watches)

    def rules_under_way(self):
        """The writes of rules that the sidecar lacks, although their watch looks open to it."""
        plurals = {key[0]: None for key in self._untold if key[0] not in LISTS}
        writes = (write for plural in plurals for write in self.log[plural])
        return [
            each for each in writes if self.heard_at(each) == math.inf and self._is_watched(each)
        ]

    def has_told_all(self):
        """Apart from the ConfigMaps and Secrets that the sidecar does not watch."""
        return not any(
            key[0] in (*LISTS, "ingresses") or self._is_watched(write)
            for key, write in self._untold.items()
        )

    # What the sidecar calls

    async def request(self, plural):
        await asyncio.sleep(_LATENCY)
        if plural in self.refusals:
            error = self.refusals[plural]
            await asyncio.sleep(0 if error else 10)
            raise error or ApiError("the API server has gone silent")

    async def get(self, action, path, query=None, seconds=30, pool=""):
        plural = action.split()[1]
        if plural == "pods":
            return self._pod, 0
        if self.refusals:
            with self.failures(action):
                async with asyncio.timeout(seconds):
                    await self.request(plural)
        else:
            await self.request(plural)
        self.version += 1  # in a real cluster, something is always being written
        return {"metadata": {"resourceVersion": str(self.version)}}, 0

    async def pages(self, kind, namespace, *, pool, **selectors):
        await self.request(kind.plural)
        selection = Selection(kind.plural, namespace, **selectors)
        writes = list(filter(selection.has, self._latest.values()))
        yield [e.event.object for e in writes if e.event.type != "DELETED"], str(self.version)
        for write in writes if pool.startswith("listing") else ():
            self.tell(write)


class Watch:
    """In the place of the sidecar's Connection."""

    def __init__(self, server, scope, websocket):
        self._server, self.websocket = server, websocket
        self.selection = Selection(scope.kind.plural, scope.namespace, **scope.selectors)
        self.action = f"watch {scope.kind.plural}"
        self.is_mute, self.has_ended = False, False
        self._backlog, self._alarm, self._error = collections.deque(), Alarm(), None

    def add(self, write):
        self._backlog.append(write)
        self._alarm.set()

    def end(self, error):
        self.has_ended, self._error = True, error
        self._alarm.set()

    async def open(self, resource_version):
        await self._server.request(self.selection.plural)
        if int(resource_version) < self._server.oldest:
            raise ApiError("too old", 410)
        later = (
            e for e in self._server.log[self.selection.plural] if e.version > int(resource_version)
        )
        self._backlog.extend(filter(self.selection.has, later))
        self._server.watches.append(self)

    async def close(self):
        with contextlib.suppress(ValueError):
            self._server.watches.remove(self)

    async def read(self, apply, _):
        while not self.has_ended:
            wait = None
            if self._backlog and not self.is_mute:
                lag = _LATENCY + self._server.lag[self.selection.plural]
                wait = self._backlog[0].at + lag - time.monotonic()
            if wait is not None and wait <= 1e-9:
                write = self._backlog.popleft()
                self._server.tell(write)
                apply(write.event)
            else:
                await self._alarm.sleep(wait)
        if self._error:
            raise self._error
