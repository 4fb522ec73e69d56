"""When the sidecar works, and when it holds back."""

import asyncio
import gc
import json
import time
from types import SimpleNamespace

import pytest

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.own_pod import Controller
from endpointsync.compute import catalog
from endpointsync.config.settings import Settings
from endpointsync.dataplane import push
from endpointsync.dataplane.nginx import Reply
from endpointsync.runtime import engine
from tests.lab.apps import A, B, address
from tests.test_snapshot import SPEC, World


class Nginx:
    """Accepts every request."""

    writer, lease_ms = "", 0

    async def call(self, route, message=None):
        if route == "claim":
            self.writer, self.lease_ms = message["writer"], message["lease_ms"]
        return Reply(True, "0", self.writer, 1, 0, self.lease_ms, "", 0, 0, 0, 0, 1, 1, [])

    async def entries(self):
        return {}


async def until_it_waits(pusher):
    while not (seconds := await pusher.step()):
        pass
    return seconds


def world_with(pods, **definition):
    world = World()
    world.service("a/dns", SPEC)
    world.pods("a/dns", pods)
    text = json.dumps([{"name": "a-dns-53", "service": {"spec": SPEC}, **definition}])
    world.snapshot.define(next(catalog.read(text, {})), 0)
    return world


@pytest.mark.parametrize(
    ("size", "definition", "seconds"),
    [
        (100, {"sessionAffinityConfig": {"name": "cookie"}}, 0),
        (1000, {}, 0.05),
        (1000, {"sessionAffinityConfig": {"name": "cookie"}}, 0.15),
        (1000, {"upstreamHashByConfig": {"upstream-hash-by": "$host"}}, 0.15),
    ],
)
def test_pushes_are_spaced_by_what_a_rebuild_costs(monkeypatch, size, definition, seconds):
    monkeypatch.setattr(push, "time", SimpleNamespace(monotonic=lambda: 0.0))
    world = world_with(map(address, range(size)), **definition)
    pusher = push.Pusher(world.snapshot, Nginx(), lambda: push.Stance.HOLD)
    asyncio.run(until_it_waits(pusher))
    world.pods("a/dns", map(address, range(1, size + 1)))
    wait = asyncio.run(until_it_waits(pusher))
    assert (wait if world.snapshot.pending else 0) == pytest.approx(seconds)


@pytest.mark.parametrize("stance", [push.Stance.HOLD, push.Stance.WATCH])
def test_a_change_wakes_only_a_pusher_with_a_lease(stance):
    world = world_with([A])
    pusher = push.Pusher(world.snapshot, Nginx(), lambda: stance)
    asyncio.run(until_it_waits(pusher))
    world.pods("a/dns", [B])
    assert pusher.alarm.is_set() == (stance is push.Stance.HOLD)


def test_the_collector_comes_back_on_if_the_start_never_ends(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "_UNCOLLECTED_SECONDS", 0.05)
    collecting = []

    async def refuse(*_, **__):
        collecting.append(gc.isenabled())
        raise ApiError("unreachable")
        yield

    async def run():
        controller = Controller(None, "http://127.0.0.1:1", "", None, None, "")
        api, settings = SimpleNamespace(pages=refuse), Settings(lua_dir=tmp_path)
        running = asyncio.create_task(engine.Engine(api, controller, settings).run())
        deadline = time.monotonic() + 30
        while not any(collecting) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        running.cancel()

    asyncio.run(run())
    assert (collecting[0], collecting[-1]) == (False, True)
