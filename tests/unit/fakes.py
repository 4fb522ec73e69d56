"""An API server and an nginx in memory, for what happens when. system/ has the real ones."""

import asyncio
import collections
import json
import time

from endpointsync.cluster import connection
from endpointsync.cluster.api import Api, ApiError
from endpointsync.cluster.events import Event
from endpointsync.model.entry import Entry
from endpointsync.model.objects import Kind
from endpointsync.nginx.channel import Handover, NginxError, Reply


class Nginx:
    """Accepts every request, and keeps a lease that an unconfirmed post ends."""

    url = "fake"

    def __init__(self):
        self.writer, self.ends_at, self.routes, self.unreadable = "", 0, [], False
        self.posts, self.stored, self.errors = [""], {}, 0
        self.on_connection_closed, self._confirmed = lambda: None, 0
        self.keeps_entries = False  # the last claim came within a lease
        self.posted_at, self.loaded_at, self.left = 0, 1, Handover("", "", 0, 0)
        self.counts, self.requests = [], 0

    def post(self, backends):
        self.posts.append(json.dumps(backends))
        self.posted_at = time.monotonic() if len(self.posts) > 2 else 1  # the first predates a test
        self.ends_at = min(self.ends_at, time.monotonic() + 2)
        self.on_connection_closed()

    async def push(self, message, on_closed):
        self.on_connection_closed = on_closed
        return await self.call("push", message)

    async def call(self, route, message=None):
        self.routes.append(route)
        if route == "claim":
            self.keeps_entries = time.monotonic() < self.ends_at
            self.writer = message["writer"]
        if route == "push":
            self.stored |= message["entries"]
            changes = message.get("changes", self.left.changes + message.get("added_changes", ""))
            digests = message.get("rule_digests", self.left.rule_digests)
            version = int(message["resource_version"])
            self.left = Handover(changes, digests, version, time.monotonic())
        is_alive = route == "claim" or time.monotonic() < self.ends_at
        is_confirmed = route == "release" or (message or {}).get("confirmed_post") == len(
            self.posts
        )
        if (
            message is not None
            and is_alive
            and (is_confirmed or self._confirmed == len(self.posts))
        ):
            self._confirmed = len(self.posts)
            self.ends_at = time.monotonic() + message.get("lease_ms", 0) / 1000
        left = max(0, int((self.ends_at - time.monotonic()) * 1000))
        posts = len(self.posts)
        reply = Reply(True, "0", self.writer, 1, 0, left, str(posts), *[0] * 5, [])
        reply.errors, reply.posts, reply.posted_at = self.errors, posts, self.posted_at
        reply.count_batches, reply.dict_bytes = len(self.counts), 1
        reply.loaded_at, reply.current_at = self.loaded_at, time.monotonic()
        return reply

    def close(self):
        pass

    async def announce_dead_pod(self, peer):
        self.routes.append(f"lost {peer}")

    async def last_post(self, _):
        return bytearray(self.posts[-1].encode())

    async def exchange_counts(self, _):
        """Returns what a test has put in `counts`, as if the workers had counted it."""
        taken, self.counts = self.counts, []
        return taken

    async def requests_taken(self):
        return self.requests

    async def handover(self):
        return self.left

    async def entries(self):
        if self.unreadable:
            raise NginxError("failed", "unreadable")
        alive = self.stored.items() if self.keeps_entries else ()
        return {name: Entry(**fields) for name, fields in alive if fields}


class Server(Api):
    """`fault(verb)` may raise or hang. Each watch lasts as short a time as a real one can."""

    def __init__(self):
        super().__init__()
        self.objects, self.revision = collections.defaultdict(dict), 1
        self.requests, self.watches = [], []
        self.lifetime = connection._SHORTEST_SECONDS

    async def fault(self, verb):
        pass

    def write(self, kind, raw, deliver=True):
        self.revision += 1
        raw = raw | {"metadata": raw["metadata"] | {"resourceVersion": str(self.revision)}}
        self.objects[kind][raw["metadata"]["name"]] = raw
        if deliver:
            self.deliver(kind, raw)
        return raw

    def deliver(self, kind, raw):
        for watch in self.watches:
            if watch.kind is kind:
                watch.queue.put_nowait(Event("MODIFIED", raw))

    def cut(self, error):
        for watch in self.watches:
            watch.queue.put_nowait(error)

    def times(self, verb, kind=Kind.SLICE):
        return [at for at, *what in self.requests if what == [verb, kind.plural]]

    async def request(self, verb, plural):
        self.requests.append((time.monotonic(), verb, plural))
        await asyncio.sleep(0.001)
        await self.fault(verb)

    async def get(self, action, path, query, seconds, pool):
        with self.failures(action):
            async with asyncio.timeout(seconds):
                await self.request("check", action.split()[1])
        self.revision += 1  # in a real cluster, something is always being written
        return {"metadata": {"resourceVersion": str(self.revision)}}, 0

    async def pages(self, kind, namespace, pool, **selectors):
        selectors = {} if kind is Kind.SECRET else selectors
        wanted = "".join(selectors.values()).partition("=")[2]  # slices are named after a Service
        items = [
            raw for name, raw in self.objects[kind].items() if wanted in ("", name.split("-")[0])
        ]
        resource_version = str(self.revision)
        for at in range(0, len(items) or 1, 100):
            with self.failures(f"list {kind.plural}"):
                async with asyncio.timeout(30):
                    await self.request("read" if selectors else "list", kind.plural)
            yield items[at : at + 100], resource_version


class Connection:
    def __init__(self, server, scope, websocket):
        self.server, self.kind, self.queue = server, scope.kind, asyncio.Queue()
        self.websocket, self.action = websocket, f"watch {scope.kind.plural}"

    async def open(self, resource_version):
        await self.server.request("watch", self.kind.plural)
        self.server.watches.append(self)

    async def close(self):
        self.server.watches.remove(self)

    async def read(self, apply, ping_seconds):
        timer = asyncio.get_running_loop().call_later(
            self.server.lifetime, self.queue.put_nowait, 0
        )
        try:
            while item := await self.queue.get():
                if isinstance(item, ApiError):
                    raise item
                apply(item)
        finally:
            timer.cancel()
