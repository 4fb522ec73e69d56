"""The controller and nginx's master. A sync lists the Ingresses, reads the pods and the ConfigMap,
runs `nginx -t`, writes nginx.conf, signals the master and posts. Each step can take its time."""

import asyncio
import math
import time
from typing import NamedTuple

import orjson

from tests.sim.routing import TOTAL_WEIGHT, Routing
from tests.sim.rules import State

_RATE_SECONDS = 3.3
_WATCH_SECONDS = 0.004  # by which the controller's watches trail a write
_CATCH_UP_SECONDS = 0.3  # that those take after the controller has stood still
_REPARSE_SECONDS = 1  # at most, for all Ingresses after an edit of the ConfigMap
_FIXED_HEAD = "# A custom template may begin with any amount of text that never changes.\n" * 4


class Conf(NamedTuple):
    number: int  # two with the same text have the same
    text: str
    state: State


class Posted(NamedTuple):
    """One backend in a post."""

    spec: dict | None
    peers: frozenset[str]
    canary: str | None
    weight: int | None  # if it is a canary itself

    def body(self, name):
        endpoints = [peer.partition(":") for peer in sorted(self.peers)]
        policy = {"weight": self.weight or 0, "weightTotal": TOTAL_WEIGHT}
        policy |= dict.fromkeys(("header", "headerValue", "headerPattern", "cookie"), "")
        optional = {
            "service": self.spec and {"spec": self.spec},
            "endpoints": [{"address": address, "port": port} for address, _, port in endpoints],
            "alternativeBackends": self.canary and [self.canary],
        }
        fixed = {"name": name, "noServer": self.weight is not None, "trafficShapingPolicy": policy}
        return fixed | {field: value for field, value in optional.items() if value}


class Post:
    def __init__(self, backends, state, version):
        self.backends, self.state, self.version = backends, state, version
        self.number, self.at = 0, math.inf  # both are set when nginx first accepts it

    @property
    def text(self):
        return orjson.dumps([each.body(name) for name, each in self.backends.items()]).decode()

    def peers(self, name):
        return self.backends[name].peers if name in self.backends else frozenset()


class Controller:
    def __init__(self, world):
        self._world, self._nginx, self._random = world, world.nginx, world.random
        self._due, self._signalled = asyncio.Event(), asyncio.Event()
        self._conf_numbers, self._posts = {}, 0
        self._other_causes = 0  # such as a renewed default certificate
        self._stalled_until, self._stall = 0, (0, 0)  # the last one's start and end
        self._reparse_seconds = self._random.uniform(0, _REPARSE_SECONDS)
        self.behave()

    def behave(self, habits=(), test_seconds=0.05):
        """`test_seconds` is what `nginx -t` takes."""
        self._habits, self._test_seconds, self._stalled_until = habits, test_seconds, 0
        self._is_always_busy = "other-reloads" in habits and self._random.random() < 0.5

    def wake(self, write):
        self._due.set()
        if write.key[0] == "configmaps":
            asyncio.get_running_loop().call_later(self._reparse_seconds + 0.01, self._due.set)

    def reload_for_another_cause(self):
        self._other_causes += 1
        self._due.set()
        return self._other_causes

    def stall(self, seconds):
        self._stalled_until = time.monotonic() + seconds

    def _has(self, habit, chance):
        return habit in self._habits and self._random.random() < chance

    async def _stand_still(self):
        began = time.monotonic()
        while (left := self._stalled_until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 1) + 1e-6)
            self._stall = began, time.monotonic()

    # What a sync reads

    def _state_at(self, at):
        states = self._world.rules.states
        return next((each for each in reversed(states) if each.at <= at), states[0])

    def _list(self):
        """The ConfigMap's allow list counts only once each Ingress has been parsed again."""
        at = time.monotonic() - _WATCH_SECONDS
        if self._test_seconds < 1 and at < self._stall[1] + _CATCH_UP_SECONDS:
            at = self._stall[0]
        state, parsed = self._state_at(at), self._state_at(at - self._reparse_seconds)
        if parsed.denied != state.denied:
            state = state._replace(denied=parsed.denied, version=parsed.version)
        if state is not self._world.rules.states[-1]:
            self._due.set()
        return state

    def _post(self, state):
        backends, canaries = {}, state.routing.canaries
        weights = dict(canaries.values())
        for name in sorted(state.routing.backends):
            app, canary = self._world.apps.by_backend.get(name), canaries.get(name, (None,))[0]
            spec, peers = (app.spec, app.ready) if app else (None, frozenset())
            backends[name] = Posted(spec, peers, canary, weights.get(name))
        return Post(backends, state, self._world.server.version)

    def _conf(self, state):
        """Also returns all that the controller compares, to see whether it must reload."""
        configmap, servers = self._world.rules.states[-1], state.routing.servers.values()
        secrets = tuple(state.secrets.get(each.secret_namespace) for each in servers)
        content = state.routing.describe(), state.denied, secrets, configmap.uses_gzip
        inputs = content, self._other_causes, configmap.denied
        has_checksum = "no-checksum" not in self._world.habits
        shown = inputs if has_checksum else inputs[:2]
        number = self._conf_numbers.setdefault(shown, len(self._conf_numbers) + 1)
        head = f"# Configuration checksum: {number}\n" if has_checksum else _FIXED_HEAD
        return Conf(number, f"{head}# The servers of nginx.conf {number:06}\n", state), inputs

    # What it does

    async def run(self):
        """As a new container does, with a new nginx."""
        self._nginx.stop()
        self._world.server.version += 1
        self._world.rules.forget_rejected(self._world.server.version)
        if not (self._nginx.file and "old-conf" in self._habits):
            empty = self._world.rules.states[0]._replace(routing=Routing([]))
            self._nginx.write(Conf(0, "# The image's own nginx.conf\n", empty))
        await asyncio.sleep(0.01)
        self._due.set()
        self._signalled.clear()
        await self._load(0.01)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_loading())
            await self._keep_syncing()

    async def _keep_syncing(self):
        running, posted = None, None
        while True:
            await self._due.wait()
            await self._stand_still()
            await asyncio.sleep(0.01)
            self._due.clear()
            if self._is_always_busy and self._random.random() < 0.8:
                self.reload_for_another_cause()
            began, state = time.monotonic(), self._list()
            seconds = self._test_seconds * self._random.uniform(1, 1.25)
            reading = seconds * self._random.choice((0.01, self._random.random() / 2))
            await asyncio.sleep(reading)
            post, (conf, inputs) = self._post(state), self._conf(state)
            if inputs != running:
                await asyncio.sleep(seconds - reading)
            if state.routing.is_broken:
                self._world.note("nginx -t fails")
                self._due.set()
            else:
                if inputs != running:
                    await self._reload(conf)
                    await asyncio.sleep(0 if running else 1)  # the first sync waits for nginx
                has_servers = not running or inputs[0] != running[0]
                await self._keep_posting(post if post.backends != posted else None, has_servers)
                running, posted = inputs, post.backends
            await asyncio.sleep(began + _RATE_SECONDS - time.monotonic())

    async def _reload(self, conf):
        await self._stand_still()
        self._nginx.write(conf)
        self._world.note(f"the controller writes nginx.conf {conf.number}, as of {_of(conf.state)}")
        await asyncio.sleep(min(self._test_seconds / 10, 0.5))
        self._signalled.set()
        if self._has("late-posts", 0.6):
            await asyncio.sleep(self._random.choice((0.3, 3)) + self._parse_seconds())

    async def _keep_posting(self, post, has_servers):
        """If any request of a sync fails, the controller repeats them all from one snapshot."""
        is_refused = post and self._has("refused-posts", 0.15)
        fails = is_refused or ((post or has_servers) and self._has("repeated-posts", 0.3))
        failures = self._random.randint(1, 7) if fails else 0
        await self._stand_still()
        for tries in range(failures + 1):
            is_last = tries == failures
            if is_refused and not is_last:
                self._world.note("nginx refuses a post, and loses the last one")
                with self._world.pending.fault():
                    self._nginx.take_post(None)
            else:
                if post:
                    self._send(post)
                if has_servers:
                    self._world.note(
                        "the controller posts the servers" + ", in vain" * (not is_last)
                    )
                    self._nginx.take_servers(is_last)
            await asyncio.sleep(0 if is_last else 1.3**tries)

    def _send(self, post):
        self._world.pending.note_post(is_repeat=bool(post.number))
        if not post.number:
            self._posts += 1
            post.number, post.at = self._posts, time.monotonic()
        lists = {name: sorted(each.peers) for name, each in post.backends.items()}
        self._world.note(f"the controller posts {post.number}, as of {_of(post.state)}: {lists}")
        self._nginx.take_post(post)

    # The master

    def _parse_seconds(self):
        return self._test_seconds * 0.9 if self._test_seconds < 5 else 0.5

    async def _load(self, seconds):
        conf, began = self._nginx.file, time.monotonic()
        await asyncio.sleep(seconds)
        self._nginx.load(conf, began)
        self._world.follow_worker()

    async def _keep_loading(self):
        while True:
            await self._signalled.wait()
            self._signalled.clear()
            is_slow = self._has("slow-master", 0.7)
            await self._load(self._random.uniform(3, 12) if is_slow else self._parse_seconds())


def _of(state):
    return f"version {state.version}"
