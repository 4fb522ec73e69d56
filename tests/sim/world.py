"""One seed's world: it runs the sidecar, changes the cluster and injects faults."""

import asyncio
import contextlib
import math
import os
import random
import time
import traceback
from typing import NamedTuple
from unittest import mock

from endpointsync.cluster import connection, own_pod
from endpointsync.cluster.api import ApiError
from endpointsync.config.settings import Settings
from endpointsync.nginx.channel import Channel
from endpointsync.observe.timeline import History, Timeline
from endpointsync.runtime import memory
from endpointsync.runtime.engine import Engine
from endpointsync.support import loopback
from tests.sim import apps, clock, habits, rules
from tests.sim.api import Server, Watch
from tests.sim.controller import Controller
from tests.sim.nginx import Nginx
from tests.sim.pending import Pending
from tests.sim.promises import Promises

_KINDS = ("services", "endpointslices", "ingresses", "configmaps", "secrets")
_QUICK_SECONDS, _SLOW_SECONDS = (0.05, 0.5, 3), (5, 5, 5, 8, 8, 12, 20, 32)  # for nginx -t
_MOST_ROUNDS = 40
_FLAGS = (
    "/nginx-ingress-controller",
    f"--configmap={rules.NAMESPACE}/{rules.CONFIGMAP}",
    f"--tcp-services-configmap={rules.NAMESPACE}/{rules.TCP_CONFIGMAP}",
)


class Broken(NamedTuple):
    cause: str  # for a leak, the step that wrote the rule
    steps: int  # how many there have been, with the one that says so


def _own_pod(has_hidden_flags):
    container = {"name": "controller", "image": "controller:v1.15.1"}
    container |= {"command": ["/start.sh"]} if has_hidden_flags else {"args": list(_FLAGS)}
    metadata = {"namespace": rules.NAMESPACE, "name": "controller", "uid": "controller"}
    return {"metadata": metadata, "spec": {"containers": [container]}}


class World:
    def __init__(self, seed, lua, chosen_habits):
        self.random, self._began = random.Random(seed), time.monotonic()
        drawn = habits.draw(self.random)
        self.habits = drawn if chosen_habits is None else frozenset(chosen_habits)
        self._steps, self.broken = [], {}  # the second has the first failure of each check
        self.changes = 0  # that the operators have made
        self.settings = Settings(lua_dir=lua.volume, max_stale_seconds="15")
        self.server = server = Server(_own_pod("hidden-flags" in self.habits))
        spec = {"controller": "k8s.io/ingress-nginx"}
        server.write("ingressclasses", {"metadata": {"name": "nginx"}, "spec": spec})
        self.apps = apps.Apps(server.write, self.random, "canaries" in self.habits)
        self.rules = rules.Rules(server.write, self.random, self.habits)
        self.nginx = Nginx(lua, self.rules.requests, self.note, lambda: self.promises.look())
        self.pending = Pending(self.nginx, self.rules.written)
        self.controller, self.promises = Controller(self), Promises(self)
        server.on_write, server.on_told = self.controller.wake, self.promises.told
        self.rules.on_edit, self.apps.on_service = self.pending.note_edit, self.pending.note_service
        lua.on_error = lambda text: self.fail("errors", text)
        self.can_push_since = math.inf  # a sidecar is running, and reaches nginx
        self.cut_off_since = math.inf  # from the API server
        self.stopped_since = math.inf  # no sidecar is running
        self._tasks, self._has_ended, self._engine, self._tick = {}, asyncio.Event(), None, None
        self.note(f"the habits are {sorted(self.habits)}")
        for ingress in self.rules.written.values():
            self.note(rules.describe(ingress))

    def note(self, *parts):
        self._steps.append((time.monotonic() - self._began, parts))

    def steps(self, count=None):
        return [f"{at:7.3f} {' '.join(map(str, parts))}" for at, parts in self._steps[:count]]

    def fail(self, check, text, cause=""):
        """The world goes on, so that one broken promise hides no other."""
        if check not in self.broken and not self._has_ended.is_set():
            self.note(f"!! {check}: {text}")
            self.broken[check] = Broken(cause, len(self._steps))

    def _start(self, name, coroutine):
        def ended(task):
            if not task.cancelled() and (error := task.exception()):
                self._crash(name, error)

        self._tasks[name] = asyncio.create_task(coroutine)
        self._tasks[name].add_done_callback(ended)

    def _crash(self, name, error):
        self.fail("errors", f"{name}: {''.join(traceback.format_exception(error))}".strip())
        self._has_ended.set()

    async def _stop(self, name):
        self._tasks[name].cancel()
        await asyncio.wait([self._tasks.pop(name)])

    async def _run_sidecar(self):
        self.server.forget_sidecar()
        controller = await own_pod.discover(self.server, self.settings)
        self._engine = Engine(
            self.server, controller, self.settings, Timeline(History.beginning(0))
        )
        await self._engine.run()

    def follow_worker(self):
        """Runs the newest worker's timers from now on, and reviews the promises as often."""
        if self._tick:
            self._tick.cancel()
        self._tick = asyncio.get_running_loop().call_later(1, self._each_second)

    def _each_second(self):
        self._tick = None
        try:
            if self.nginx.workers:
                self.nginx.tick()
                self.pending.review()
                self.promises.review()
                self.follow_worker()
        except Exception as error:
            self._crash("nginx", error)

    def _pause(self, least, most):
        return asyncio.sleep(self.random.uniform(least, most))

    async def _last(self, least, most):
        """Half of the faults end just after a post, when the sidecar has the most to find out."""
        await self._pause(least, most)
        if self.random.random() < 0.5:
            self.nginx.posted.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.nginx.posted.wait(), 4)
                await self._pause(0, 0.1)

    def _some_kinds(self):
        return self.random.choice((_KINDS, _KINDS, _KINDS[2:], *((kind,) for kind in _KINDS[:3])))

    # The faults. Those of one path come one after the other.

    async def restart_sidecar(self):
        await self._stop("sidecar")
        self.nginx.on_connection_closed, self.stopped_since = None, time.monotonic()
        await self._last(0.05, self.random.choice((1, 14)))
        self.stopped_since = math.inf
        self._start("sidecar", self._run_sidecar())

    async def restart_controller(self):
        await self._stop("controller")
        self._start("controller", self.controller.run())

    async def shadow(self):
        self._engine.configure(self.settings.model_copy(update={"mode": "shadow"}))
        await self._last(0.1, 4)
        self._engine.configure(self.settings)

    async def lose_requests(self):
        self.nginx.fault = self.random.choice(("lost request", "lost reply"))
        await self._last(0.01, self.random.choice((0.5, 14)))
        self.nginx.fault = None
        for request in self.random.sample(self.nginx.sent, min(3, len(self.nginx.sent))):
            await self._pause(0, 0.2)
            if self.nginx.workers:
                self.nginx.deliver(request)  # they were only slow

    async def outage(self):
        kinds = self._some_kinds()
        errors = (ApiError("refused"), ApiError("throttled", 429, 1), ApiError("forbidden", 403))
        self.server.refusals = dict.fromkeys(kinds, self.random.choice((*errors, None)))
        self.note("-- of", kinds)
        self.server.end_watches(kinds, ApiError("the connection was cut"))
        self.cut_off_since = time.monotonic() if "endpointslices" in kinds else math.inf
        await self._pause(0.1, self.random.choice((2, 30)))
        self.server.refusals, self.cut_off_since = {}, math.inf
        self.server.oldest = self.server.version * (self.random.random() < 0.5)

    async def mute_watches(self):
        self.note("-- of", kinds := self._some_kinds())
        muted = [watch for watch in self.server.watches if watch.selection.plural in kinds]
        for watch in muted:
            watch.is_mute = True
        began = time.monotonic()
        for seconds in sorted(self.random.uniform(1, 16) for _ in muted):
            await asyncio.sleep(began + seconds - time.monotonic())
            watch = muted.pop(self.random.randrange(len(muted)))
            watch.end(ApiError("the API server has gone silent"))  # a ping finds each in the end

    async def lag_watches(self):
        for kind in self._some_kinds():
            self.server.lag[kind] = self.random.choice((0.02, 0.5, 3))
        self.note("-- by", dict(self.server.lag))
        await self._pause(2, 10)
        self.server.lag.clear()

    async def renew_watches(self):
        self.server.end_watches(self._some_kinds())

    async def _inject(self, faults, stops_pushes, until):
        longest = 4 if "many-faults" in self.habits else 25
        while (pause := self.random.uniform(0, longest)) < until - time.monotonic():
            await asyncio.sleep(pause)
            fault = self.random.choice(faults)
            self.can_push_since = math.inf if stops_pushes else self.can_push_since
            self.note(f"-- {fault.__name__}")
            with self.pending.fault():
                await fault()
            if stops_pushes:
                self.can_push_since = time.monotonic() + 2  # to list, claim and compare
            self.note(f"-- end of {fault.__name__}")

    # The operators

    def _did(self, name, result):
        if result:
            self.changes += 1
            self.note(f"version {self.server.version}, {name}: {result}")
        return result

    def _change_app(self, step=None, app=None):
        step = step or self.random.choices(list(apps.STEPS), list(apps.STEPS.values()))[0]
        app = app or self.random.choice(self.apps.changing)
        return self._did(f"{app.backend} {step.__name__}", step(app))

    def _change_rule(self, step):
        return self._did(step.__name__, self.rules.take(step))

    def _reload_for_another_cause(self):
        number = self.controller.reload_for_another_cause()
        if self.random.random() < 0.3:
            self.rules.write_tcp_configmap(number)
        self._did("reload_for_another_cause", number)

    async def _operate(self, until, scale):
        """In some seeds most steps are edits of rules, and in others hardly any. In half of
        them pods change only in spells, so that some syncs write nginx.conf and post no backend."""
        pace = self.random.choice((0.5, 1.5, 4)) * scale
        share_of_rules = self.random.choice((0.05, 0.15, 0.15, 0.4))
        steps = rules.steps(self.habits)
        spell = self.random.choice((0, self.random.uniform(5, 10) * scale))
        while time.monotonic() < until:
            await self._pause(0, self.random.choice((0.003, pace, 2 * pace)))
            if "other-reloads" in self.habits and self.random.random() < 0.15:
                self._reload_for_another_cause()
            elif self.random.random() < share_of_rules:
                while not self._change_rule(
                    *self.random.choices(list(steps), list(steps.values()))
                ):
                    pass
            elif not spell or (time.monotonic() - self._began) // spell % 3 == 2:
                while not self._change_app():
                    pass
            if self.random.random() < 0.02:
                self.controller.stall(seconds := self.random.uniform(5, 20))
                self.note(f"the controller stands still for {seconds:.1f} s")

    async def _settle(self):
        """With the faults over and a quick controller, every change must stop being pending."""
        self.note("-- the world settles")
        self.controller.behave()
        self._change_rule(rules.Rules.remove_snippet)
        while self._change_rule(rules.Rules.repair) or self._change_rule(
            rules.Rules.create_ingress
        ):
            pass
        for app in self.apps.changing:
            self._change_app(apps.App.create_service, app)
        await asyncio.sleep(max(0, self.pending.sure_at - time.monotonic()))
        posted = self.apps.by_backend["bank-web-80"]  # its Ingress names no other Service
        for _ in range(_MOST_ROUNDS):
            is_settled = not self.pending.of(self.nginx.workers[0])
            if is_settled:  # so that only we can have brought the next pods
                self.controller.stall(math.inf)
            for app in self.apps.changing if is_settled else [posted]:
                self._change_app(apps.App.select_other_pods, app)
            await asyncio.sleep(3.4)
            if is_settled:
                return
        self.fail("errors", "changes stay pending beside a quick controller")

    async def _play(self):
        self._start("controller", self.controller.run())
        self._start("sidecar", self._run_sidecar())
        await asyncio.sleep(3)
        self.can_push_since = time.monotonic()
        test_seconds = self.random.choice(
            _SLOW_SECONDS if "slow" in self.habits else _QUICK_SECONDS
        )
        self.controller.behave(self.habits, test_seconds)
        until = time.monotonic() + 35 + 3 * test_seconds
        ours = [self.restart_sidecar, self.shadow, self.lose_requests]
        restarts = ("restarts" in self.habits) + 3 * ("old-conf" in self.habits)
        ours += [self.restart_controller] * restarts
        theirs = [self.outage, self.mute_watches, self.lag_watches, self.renew_watches]
        paths = [(ours, True), (theirs, False)]
        if "many-faults" not in self.habits:
            paths = self.random.choice(([], [], paths[:1], paths[1:], paths))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._operate(until, 1 + test_seconds / 10))
            for faults, stops_pushes in paths:
                tasks.create_task(self._inject(faults, stops_pushes, until))
        await self._settle()
        self._has_ended.set()

    async def run(self):
        self._start("play", self._play())
        await self._has_ended.wait()
        for name in list(self._tasks):
            await self._stop(name)


def play(seed, lua, chosen_habits=None):
    """Returns the world as it has ended. Without `chosen_habits`, the seed draws them."""

    async def run():
        world = World(seed, lua, chosen_habits)

        async def open_connection(_channel, on_closed):
            """Pushes do without the lasting connection, but its end still tells of a post."""
            world.nginx.on_connection_closed = on_closed

        with (
            mock.patch.object(loopback, "exchange", world.nginx.exchange),
            mock.patch.object(Channel, "_open_connection", open_connection),
        ):
            await world.run()
        return world

    lua.clear_volume()
    random.seed(seed)  # for the sidecar's own jitter
    with (
        mock.patch.object(connection, "Connection", Watch),
        mock.patch("secrets.token_hex", lambda size: random.randbytes(size).hex()),
        mock.patch.multiple(memory, loading=contextlib.nullcontext, trim=lambda: None),
    ):
        os.environ["POD_NAMESPACE"] = rules.NAMESPACE
        return clock.run(run())
