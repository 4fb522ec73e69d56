"""A controller that is late: it reads the Ingresses, then the pods, tests, reloads and posts."""

import asyncio
import time

from endpointsync.model.objects import Kind
from tests.sim.nginx import Posted

_RATE_SECONDS = 3.3


class Controller:
    def __init__(self, cluster, nginx, random, on_step):
        self.stalled_until, self.syncs = 0, []  # when each that wrote or posted began and ended
        self._apps, self._nginx = [*cluster.apps, cluster.bystander], nginx
        self._random, self._on_step = random, on_step
        self._test_seconds = random.choice((0.05, 0.5, 3))  # for nginx -t, and again for the master
        self._due, self._loading = asyncio.Event(), asyncio.Event()
        cluster.on_change = self._due.set

    def _rules(self):
        return {app.backend: (app.rule, app.timeout) for app in self._apps if app.is_routed}

    def _post(self, rules):
        return {
            app.backend: Posted(app.spec, frozenset(app.ready_peers()), app.versions[Kind.SLICE])
            for app in self._apps
            if app.backend in rules
        }

    async def run(self):
        """As a new container does, with a new nginx."""
        rules = self._rules()
        self._nginx.start(rules)
        self._nginx.take_post(posted := self._post(rules))
        self._nginx.poll()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._load())
            tasks.create_task(self._poll())
            await self._sync(rules, posted)

    async def _sync(self, written, posted):
        while True:
            await self._due.wait()
            while (left := self.stalled_until - time.monotonic()) > 0:
                await asyncio.sleep(left + 1e-6)
            await asyncio.sleep(0.01)
            self._due.clear()
            began, rules = time.monotonic(), self._rules()
            await asyncio.sleep(self._random.uniform(0, self._test_seconds / 2))
            post = self._post(rules)
            if rules != written:
                await asyncio.sleep(self._test_seconds)
                self._nginx.write(rules)
                self._loading.set()
                self._on_step(f"the controller writes {rules}")
                await asyncio.sleep(self._test_seconds / 10)
            if post != posted:
                self._nginx.take_post(post)
                self._on_step(
                    f"the controller posts { {n: sorted(p.peers) for n, p in post.items()} }"
                )
            if (rules, post) != (written, posted):
                self.syncs.append((began, time.monotonic() + self._test_seconds))
            written, posted = rules, post
            await asyncio.sleep(began + _RATE_SECONDS - time.monotonic())

    async def _load(self):
        while True:
            await self._loading.wait()
            self._loading.clear()
            await asyncio.sleep(self._test_seconds * 0.9)
            self._nginx.load()

    async def _poll(self):
        while True:
            await asyncio.sleep(1)
            self._nginx.poll()
            self._on_step("")
