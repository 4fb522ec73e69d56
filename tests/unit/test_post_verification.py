"""The whole engine on a fake clock, when the controller's posts differ from many of our lists."""

import asyncio

import pytest

from endpointsync.cluster.events import Event
from endpointsync.model.backend import Backend
from endpointsync.model.objects import Kind
from endpointsync.nginx.outbox import Outbox
from tests.lab.apps import DRAINING, UNREADY, A, B, C, address, endpoint, slice_body
from tests.unit.clock import running
from tests.unit.rig import Rig
from tests.unit.world import SLICE_PORTS, SPEC, World

WEB = "a-web-53"


class Crowd(Rig):
    def grow(self, count):
        self.specs = {f"s{n}": SPEC | {"clusterIP": address(50_000 + n)} for n in range(count)}
        for name, spec in self.specs.items():
            metadata = {"namespace": "a", "name": name}
            self.server.write(Kind.SERVICE, {"metadata": metadata, "spec": spec})
        self.set_all(A)
        self.post_all(A)

    def set_all(self, pod, deliver=True):
        for name in self.specs:
            self.server.write(Kind.SLICE, slice_body("a", name, name, [pod], SLICE_PORTS), deliver)

    def post_all(self, *pods):
        listed = [{"address": pod, "port": "1053"} for pod in pods]
        self.nginx.post(
            [
                {"name": f"a-{name}-53", "service": {"spec": spec}, "endpoints": listed}
                for name, spec in self.specs.items()
            ]
        )


@pytest.fixture
def crowd(monkeypatch, tmp_path):
    return Crowd(monkeypatch, tmp_path)


@pytest.mark.parametrize(("count", "posted"), [(1000, []), (400, [C])], ids=["between", "unknown"])
async def test_one_freshness_check_keeps_every_list_that_is_right(crowd, count, posted):
    async def from_the_cache(_):
        await asyncio.sleep(0.08)

    crowd.grow(count)
    async with running(crowd.engine.run()):
        await asyncio.sleep(2)
        crowd.server.fault = from_the_cache
        crowd.set_all(endpoint(A, UNREADY))
        crowd.set_all(A)
        await asyncio.sleep(0.1)
        crowd.post_all(*posted)
        await asyncio.sleep(3)
        assert crowd.engine.planes[0].holding and crowd.nginx.routes.count("claim") == 1
    assert {each["peers"] for each in crowd.nginx.stored.values()} == {f"{A}:1053"}
    assert 0 < len(crowd.server.times("read")) <= 5


async def test_a_newer_post_wins_over_a_backlog_and_the_backlog_is_not_listed_again(crowd):
    crowd.grow(100)
    crowd.configure(lease_seconds=60)
    async with running(crowd.engine.run()):
        await asyncio.sleep(2)
        listings = len(crowd.server.times("list"))
        crowd.set_all(B, deliver=False)
        crowd.post_all(B)
        (watch,) = [each for each in crowd.server.watches if each.kind is Kind.SLICE]
        for number, name in enumerate(crowd.specs):
            await asyncio.sleep(0.1)
            watch.queue.put_nowait(Event("MODIFIED", crowd.server.objects[Kind.SLICE][name]))
            assert number < 21 or not crowd.engine.planes[0].holding
        await asyncio.sleep(3)
        assert crowd.engine.planes[0].holding and len(crowd.server.times("list")) == listings


async def test_no_claim_is_made_over_a_post_that_only_looks_late(crowd):
    crowd.configure(mode="shadow", lease_seconds=60)
    async with running(crowd.engine.run()):
        await asyncio.sleep(2)
        for pods in ([A, B], [B], [C]):
            crowd.server.write(Kind.SLICE, slice_body("a", "web", "web-1", pods, SLICE_PORTS))
            await asyncio.sleep(0.1)
        crowd.post(A, B)
        await asyncio.sleep(3)
        crowd.move(B, deliver=False)
        crowd.post(B)
        crowd.configure(mode="enforce")
        for _ in range(50):
            await asyncio.sleep(0.1)
            assert crowd.held in (None, B)
        assert crowd.held == B


def world_of(count, pods):
    world = World()
    for number in range(count):
        spec = SPEC | {"clusterIP": address(50_000 + number)}
        world.service(f"a/s{number}", spec)
        world.pods(f"a/s{number}", [address(number)])
        world.post(f"a-s{number}-53", spec, address(number))
        world.pods(f"a/s{number}", pods(number))
    return world


def test_a_post_is_confirmed_only_with_the_last_outdated_entry():
    world = world_of(300, lambda _: [A])
    outbox = Outbox(world.snapshot, list)
    assert not outbox.leaves_outdated(outbox.heartbeat(0))  # nginx has no entry at all
    while world.snapshot.unpushed:
        outbox.accept(outbox.take(0), [], 0)
    for number in range(300):
        world.pods(f"a/s{number}", [B])
    first = outbox.take(0)
    assert outbox.leaves_outdated(first)
    outbox.accept(first, [], 0)
    assert not outbox.leaves_outdated(outbox.take(0))


def test_an_event_visits_none_of_the_backends_that_drain_or_wait(monkeypatch):
    world = world_of(3000, lambda number: [endpoint(address(number), DRAINING)])
    world.edit(*(f"a-s{number}-53" for number in range(1500, 3000)))
    update, visited = Backend.update, []
    monkeypatch.setattr(
        Backend, "update", lambda it, *rest: visited.append(it) or update(it, *rest)
    )
    world.pods("a/s0", [A])
    assert [each.controller_backend.name for each in visited] == ["a-s0-53"]


async def test_a_large_backend_is_computed_once_for_the_events_of_its_rest(crowd, monkeypatch):
    def roll(number):
        pods = list(map(address, range(number, number + 2000)))
        crowd.server.write(Kind.SLICE, slice_body("a", "web", "web-1", pods, SLICE_PORTS))

    async with running(crowd.engine.run()):
        await asyncio.sleep(2)
        plane = crowd.engine.planes[0]
        update, visits = Backend.update, []
        monkeypatch.setattr(Backend, "update", lambda *every: visits.append(1) or update(*every))
        for number in range(100):
            roll(number)
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        backend = plane.snapshot.backends[WEB]
        assert backend.summary.our_peers.startswith(f"{address(99)}:") and 5 < len(visits) < 15
        assert crowd.held == address(99)
        roll(100)
        await asyncio.sleep(0.001)
        assert crowd.held == address(100)


def test_after_a_rest_a_pod_that_has_left_the_slices_is_kept_only_while_it_is_listed():
    """It may have been terminating in one of the events that were taken together."""
    world, others = World(), list(map(address, range(100, 400)))
    world.service("a/web", SPEC)
    world.post(WEB, SPEC, *others, A)
    world.pods("a/web", [*others, A, B])
    world.service("a/web", SPEC | {"ports": [*SPEC["ports"], {"name": "more", "port": 1}]})
    world.pods("a/web", others)
    assert set(world.outcome(WEB).split()) == {f"{each}:1053" for each in (*others, A)}


async def test_a_post_that_gains_a_pod_is_unexplained_even_if_we_once_had_its_list(crowd):
    """Our watch is mute while a new pod takes the address of one that has come and gone."""
    crowd.grow(1)
    async with running(crowd.engine.run()):
        await asyncio.sleep(2)
        crowd.set_all(B)
        crowd.set_all(C)
        await asyncio.sleep(0.1)
        crowd.set_all(B, deliver=False)
        crowd.post_all(B)
        await asyncio.sleep(2.01)
        peers = crowd.nginx.stored["a-s0-53"]["peers"]
        assert peers == f"{B}:1053" or not crowd.engine.planes[0].holding
