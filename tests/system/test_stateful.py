"""A seeded random walk: the real snapshot and pusher against the real Lua, over a faulty channel.

Every change of a Service's pods gets a higher address, so a response shows how new its list is.
After each step, the next request on each worker must show:
 * for a backend with an acknowledged list under a live lease, that list or a newer one;
 * for any other, the controller's list, or a list that was pushed under this lease.
A push that is late, repeated or fenced must change nothing.
"""

import asyncio
import contextlib
import json
import os
import random

import pytest

from endpointsync.model import objects
from endpointsync.model.cache import Cache
from endpointsync.model.objects import Kind
from endpointsync.model.resolve import Options
from endpointsync.model.snapshot import Snapshot
from endpointsync.nginx.channel import Channel, NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.nginx.push import LeaseGoal
from tests.lab.apps import address, address_number, slice_body

pytestmark = pytest.mark.timeout(600)
STEPS = 400
SEEDS = range(int(os.environ.get("LAB_SEEDS", "3")))


class Broken(AssertionError):
    pass


class FaultyChannel(Channel):
    def __init__(self, walk):
        super().__init__(f"http://127.0.0.1:{walk.ingress.status_port}", walk.ingress.mount)
        self.walk = walk

    async def call(self, route, message=None):
        fault = self.walk.fault if route in ("push", "claim") else None
        if message:
            self.walk.sent.append((route, message))
        if fault != "lost request":
            reply = await super().call(route, message)
            if message and reply.accepted:
                self.walk.accepted(route, message)
        if fault:
            raise NginxError("unreachable", fault)
        return reply


class Walk:
    def __init__(self, ingress, control, apps, seed):
        self.ingress, self.control, self.apps = ingress, control, apps
        self.random, self.fault, self.trail = random.Random(seed), None, []
        self.backends = ingress.backends()
        self.truth = dict.fromkeys(apps, 0)
        self.posted = dict(self.truth)
        self.acknowledged = {}  # the newest list that nginx has accepted under this lease
        self.sent, self.writers = [], []
        self.lease = None  # the epoch and generation that a push must name

    def accepted(self, route, message):
        if route == "claim":
            self.lease = (message["epoch"], self.control("state").json["generation"])
            return
        if route == "extend":
            if message["epoch"] != self.lease[0]:
                raise Broken(f"a fenced extension was accepted: {message}")
            return
        if (message["epoch"], message["base"]) != self.lease:
            raise Broken(f"a late or fenced push was accepted: {message}")
        self.lease = (message["epoch"], message["generation"])
        for app in self.apps:
            if entry := message["entries"].get(app.backend):
                new = address_number(entry["peers"].partition(":")[0])
                if new < self.acknowledged.get(app, 0):
                    raise Broken(f"{app.backend} was pushed backwards")
                self.acknowledged[app] = new

    def tell(self, plane, app):
        pods = [address(self.truth[app])]
        raws = {Kind.SERVICE: app.service}
        raws[Kind.SLICE] = slice_body("shop", app.name, f"{app.name}-1", pods, app.slice_ports)
        for kind, raw in raws.items():
            key = f"shop/{raw['metadata']['name']}"
            for service in plane.snapshot.cache.put(
                kind, key, objects.parse(kind, raw, key, "1", "")
            ):
                plane.snapshot.touch(kind, service, 0, "")

    async def slice_event(self):
        app = self.random.choice(self.apps)
        self.truth[app] += 1
        for plane in self.writers:
            self.tell(plane, app)

    async def controller_post(self):
        for app in self.apps:
            self.posted[app] = self.random.randint(self.posted[app], self.truth[app])
            (backend,) = [each for each in self.backends if each["name"] == app.backend]
            backend["endpoints"] = [{"address": address(self.posted[app]), "port": "8080"}]
        self.ingress.post(self.backends, wait=False)
        self.ingress.poll_now()

    async def writer_step(self, fault=None, plane=None):
        plane, self.fault = plane or self.random.choice(self.writers), fault
        with contextlib.suppress(NginxError):
            await plane.pusher.step()
            await plane.read_catalog()
        plane.refute(plane.last_post)  # a writer here always has the truth

    async def lost_request(self):
        await self.writer_step("lost request")

    async def lost_reply(self):
        await self.writer_step("lost reply")

    async def replay(self):
        """Delivers a recent message again, or for the first time."""
        if self.sent:
            route, message = self.random.choice(self.sent[-4:])
            if self.control(route, message).status == 200:
                self.accepted(route, message)

    async def second_writer(self):
        if len(self.writers) == 2:
            self.writers.pop(0)
        snapshot = Snapshot(Cache(), Options(), stream=False)
        plane = Plane("http", snapshot, FaultyChannel(self), lambda: LeaseGoal.CLAIM, lambda: None)
        plane.pusher.lease_seconds = 300
        for app in self.apps:
            self.tell(plane, app)
        self.writers.append(plane)

    async def restart_sidecar(self):
        self.writers.pop()
        await self.second_writer()

    async def lapse(self):
        if self.lease:
            state = self.control("state").json
            last = {"base": state["generation"], "generation": state["generation"] + 1}
            assert self.control("push", state | last | {"lease_ms": 1, "entries": {}}).status == 200
            await asyncio.sleep(0.02)
        self.lease, self.acknowledged = None, {}

    async def restart_nginx(self):
        self.ingress.restart()
        self.lease, self.acknowledged = None, {}
        await self.controller_post()

    async def reload_nginx(self):
        self.ingress.reload()

    def check(self):
        for app in self.apps:
            expected = address(self.acknowledged.get(app, self.posted[app]))
            if (served := self.ingress.served(app.host, 1)) != {expected}:
                raise Broken(
                    f"{app.backend} is at {served}, not {expected}, after {self.trail[-12:]}"
                )

    async def run(self):
        weights = {self.slice_event: 20, self.writer_step: 40, self.controller_post: 6}
        weights |= {self.lost_request: 8, self.lost_reply: 6, self.replay: 12, self.lapse: 2}
        weights |= {self.second_writer: 3, self.restart_sidecar: 1, self.reload_nginx: 0.5}
        weights[self.restart_nginx] = 0.25
        await self.controller_post()
        await self.second_writer()
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            self.trail.append(step.__name__)
            await step()
            self.check()
        await self.converge()

    async def converge(self):
        """Once the faults stop, and any dead writer's lease is over, a writer brings the truth."""
        await self.lapse()
        await self.slice_event()
        survivor = self.writers[-1]
        survivor.pusher.lease.renewed_at = float("-inf")  # its heartbeat is due
        for _ in range(8):
            await self.writer_step(plane=survivor)
        if self.acknowledged != self.truth:
            raise Broken(f"no convergence after {self.trail[-12:]}")
        self.check()


@pytest.fixture
def walk(lab, ingress, sidecar):
    apps = [lab.app(f"web{number}", [address(0)]) for number in range(3)]
    store = ingress.mount / "endpointsync/shared/store.lua"  # only a step of the walk ends a lease
    store.write_text(store.read_text().replace("ANSWER_MS = 2000", "ANSWER_MS = 3600000"))

    def walk(seed):
        ingress.restart()
        asyncio.run(Walk(ingress, sidecar.control, apps, seed).run())
        return json.loads(sidecar.control("state").body)

    return walk


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_after_every_step(walk, seed):
    assert walk(seed)["errors"] == 0


@pytest.mark.parametrize(
    "check",
    ["push.epoch ~= state.epoch", "push.base ~= state.generation", "(epoch or 0) >= floor"],
    ids=["epoch", "base generation", "floor"],
)
def test_the_walk_fails_without_a_check(walk, ingress, check):
    store = ingress.mount / "endpointsync/shared/store.lua"
    assert store.read_text().count(check) == 1
    store.write_text(store.read_text().replace(check, "false" if "~=" in check else "true"))
    with pytest.raises(Broken):
        for seed in SEEDS:
            walk(seed)
