"""One seed's world: it runs the sidecar, changes the cluster and injects faults."""

import asyncio
import contextlib
import math
import random
import tempfile
import time
from pathlib import Path
from unittest import mock

from endpointsync.cluster import connection, own_pod
from endpointsync.cluster.api import ApiError
from endpointsync.config.settings import Settings
from endpointsync.model.objects import Kind
from endpointsync.observe.timeline import Past, Timeline
from endpointsync.runtime import engine, memory
from tests.sim.api import Server, Watch
from tests.sim.cluster import Cluster
from tests.sim.controller import Controller
from tests.sim.nginx import Nginx
from tests.sim.promises import RECOVERY_SECONDS, Broken, Promises
from tests.unit import clock

_KINDS = (Kind.SERVICE, Kind.SLICE, Kind.INGRESS)
_RULE_STEPS = ("guard", "delete_ingress", "move_port", "delete_service", "create_service")
_PLAY_SECONDS = 45
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 12
_ASK_SECONDS = 0.3  # to see an edit and ask nginx; only a later sync is known to follow the edit


class World:
    def __init__(self, seed, directory):
        self.random, self.steps = random.Random(seed), []
        self.settings = Settings(lua_dir=directory, max_stale_seconds="15")
        self.server = Server(lambda kind: self.promises.told(kind))
        self.cluster, self.nginx = Cluster(self.server, self.random), Nginx(self.step)
        self.controller = Controller(self.cluster, self.nginx, self.random, self.step)
        self.promises = Promises(self)
        self.calm_since = -RECOVERY_SECONDS + time.monotonic() + 2  # no fault has been injected
        self.can_push_since = math.inf  # a sidecar is running, and reaches nginx
        self.cut_off_since = math.inf  # from the API server
        self.rule_changed_at = {app.backend: -math.inf for app in self.cluster.apps}
        self._began, self._faults, self._mutes = time.monotonic(), 0, 0
        self._tasks, self._failure, self._engine = {}, asyncio.Future(), None

    def step(self, text):
        if text:
            self.steps.append(f"{time.monotonic() - self._began:7.3f} {text}")
        try:
            self.promises.check()
        except Broken as broken:  # the sidecar may be the caller, and must not catch it
            self._fail(broken)

    def _fail(self, error):
        if not self._failure.done():
            self.steps.append(f"{time.monotonic() - self._began:7.3f} !! {error!r}")
            self._failure.set_result((error, len(self.steps)))

    def _start(self, name, coroutine):
        def ended(task):
            if not task.cancelled() and task.exception():
                self._fail(task.exception())

        self._tasks[name] = asyncio.create_task(coroutine)
        self._tasks[name].add_done_callback(ended)

    async def _stop(self, name):
        self._tasks[name].cancel()
        await asyncio.wait([self._tasks.pop(name)])

    def _start_sidecar(self):
        self.server.told.clear()
        controller = own_pod.Controller(None, "", "", None, None, "")
        self._engine = engine.Engine(
            self.server, controller, self.settings, Timeline(Past.beginning(0))
        )
        self._start("sidecar", self._engine.run())

    def _pause(self, least, most):
        return asyncio.sleep(self.random.uniform(least, most))

    def _some_kinds(self):
        return self.random.choice((_KINDS, _KINDS, *((kind,) for kind in _KINDS)))

    # The faults. Those of one path come one after the other.

    async def restart_sidecar(self):
        await self._stop("sidecar")
        await self._pause(0.05, self.random.choice((1, 14)))
        self._start_sidecar()

    async def restart_nginx(self):
        await self._stop("controller")
        self._start("controller", self.controller.run())

    async def shadow(self):
        self._engine.configure(self.settings.model_copy(update={"mode": "shadow"}))
        await self._pause(0.1, 8)
        self._engine.configure(self.settings)

    async def lose_requests(self):
        self.nginx.fault = self.random.choice(("lost request", "lost reply"))
        await self._pause(0.01, self.random.choice((0.5, 14)))
        self.nginx.fault = None
        for route, message in self.random.sample(self.nginx.sent, min(3, len(self.nginx.sent))):
            await self._pause(0, 0.2)
            self.nginx.apply(route, message)  # they were only slow

    async def outage(self):
        kinds = self._some_kinds()
        errors = (ApiError("refused"), ApiError("throttled", 429, 1), ApiError("forbidden", 403))
        self.server.refusals = dict.fromkeys(kinds, self.random.choice((*errors, None)))
        self.server.end_watches(kinds, ApiError("the connection was cut"))
        self.cut_off_since = time.monotonic() if Kind.SLICE in kinds else math.inf
        await self._pause(0.1, self.random.choice((2, 30)))
        self.server.refusals, self.cut_off_since = {}, math.inf
        self.server.oldest = self.server.version * (self.random.random() < 0.3)

    async def mute_watches(self):
        kinds = self._some_kinds()
        muted = [watch for watch in self.server.watches if watch.kind in kinds]
        for watch in muted:
            watch.is_mute = True
        for watch in muted:  # a ping finds each in the end
            await self._pause(1, 8)
            watch.end(ApiError("the API server has gone silent"))

    async def lag_watches(self):
        for kind in self._some_kinds():
            self.server.lag[kind] = self.random.choice((0.02, 0.5, 3))
        await self._pause(2, 10)
        self.server.lag.clear()

    async def renew_watches(self):
        self.server.end_watches(self._some_kinds())

    async def _inject(self, faults, stops_pushes):
        while True:
            await self._pause(0, 25)
            if time.monotonic() > self._began + _PLAY_SECONDS:
                return
            fault = self.random.choice(faults)
            self._faults, self.calm_since = self._faults + 1, math.inf
            self.can_push_since = math.inf if stops_pushes else self.can_push_since
            self.step(f"-- {fault.__name__}")
            await fault()
            self._faults -= 1
            if stops_pushes:
                self.can_push_since = time.monotonic() + 2  # to list, claim and compare
            if not self._faults:
                self.calm_since = time.monotonic()
            for name, at in self.rule_changed_at.items():  # the sidecar may hear of them only now
                self.rule_changed_at[name] = at if at == -math.inf else math.inf
            self.step(f"-- end of {fault.__name__}")

    async def _operate(self):
        pace = self.random.choice((0.5, 1.5, 4))
        while time.monotonic() < self._began + _PLAY_SECONDS:
            await self._pause(0, self.random.choice((0.003, pace, 2 * pace)))
            app, name, result = self.cluster.step()
            if name in _RULE_STEPS:
                is_calm = time.monotonic() > self.calm_since + RECOVERY_SECONDS
                self.rule_changed_at[app.backend] = (
                    time.monotonic() + _ASK_SECONDS if is_calm else math.inf
                )
            if self.random.random() < 0.02:
                self.controller.stalled_until = time.monotonic() + self.random.uniform(5, 20)
            self.step(f"{app.backend}: {name} {result}")

    async def _settle(self):
        """With the faults over, every backend must come to be early again."""
        self.controller.stalled_until = 0
        for app in self.cluster.apps:
            if app.create_service() or (not app.is_routed and app.guard()):
                self.rule_changed_at[app.backend] = math.inf
            app.is_routed or app.guard()
        await asyncio.sleep(max(0, self.calm_since + RECOVERY_SECONDS - time.monotonic()))
        for name, at in self.rule_changed_at.items():
            self.rule_changed_at[name] = min(at, time.monotonic())
        for done in range(1, _MOST_ROUNDS):  # it has its say after three syncs, which may be slow
            checked = self.promises.checked[4]
            for app in self.cluster.apps:
                self.step(f"{app.backend}: select_other_pods {app.select_other_pods()}")
            await asyncio.sleep(9)
            if done >= _LEAST_ROUNDS and self.promises.checked[4] >= checked + len(
                self.cluster.apps
            ):
                return
        raise AssertionError("promise 4 has had no say")

    async def _play(self):
        self._start("controller", self.controller.run())
        await asyncio.sleep(0)
        self._start_sidecar()
        await asyncio.sleep(2)
        self.can_push_since = time.monotonic()
        ours = [self.restart_sidecar, self.restart_nginx, self.shadow, self.lose_requests]
        theirs = [self.outage, self.mute_watches, self.lag_watches, self.renew_watches]
        has_faults = self.random.random() < 0.9
        injecting = [self._inject(ours, True), self._inject(theirs, False)] if has_faults else []
        async with asyncio.TaskGroup() as tasks:
            for job in (self._operate(), *injecting):
                tasks.create_task(job)
        await self._settle()
        self._failure.set_result((None, len(self.steps)))

    async def run(self):
        """Returns the error that has ended it, if any."""
        self._start("play", self._play())
        error, steps = await self._failure
        await self._stop("play")
        for name in list(self._tasks):
            await self._stop(name)
        del self.steps[steps:]
        return error


def play(seed):
    """Returns the world as it has ended, and the error that has ended it, if any."""
    result = []

    async def run(directory):
        world = World(seed, Path(directory))
        with mock.patch.object(engine, "Channel", lambda *_: world.nginx):
            result.extend([world, await world.run()])

    random.seed(seed)  # for the sidecar's own jitter
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(connection, "Connection", Watch),
        mock.patch.object(memory, "loading", contextlib.nullcontext),
    ):
        clock.run(run(directory))
    return result
