"""The deadlines and limits of ejection, with pods and an nginx in memory."""

import asyncio
import collections
import contextlib
import time

import pytest

from endpointsync.eject import connect, health_checker, suspects
from endpointsync.eject.ejector import Ejector, Role
from endpointsync.eject.suspects import Suspect
from endpointsync.model.ejection import ConnectResult
from endpointsync.nginx.push import LeaseGoal
from tests.lab.apps import A, B, C, address
from tests.unit.clock import running
from tests.unit.fakes import Nginx
from tests.unit.world import SPEC, World, plane_for

NAME = "a-dns-53"
WORKER_SECONDS = {True: 0.1, False: 0.3}  # for a report of a failure, and of a request that waits


class Rig:
    def __init__(self, monkeypatch, tmp_path):
        self.nginx, self.role = Nginx(), Role.ENFORCE
        self.plane = plane_for(self.nginx, lambda: LeaseGoal.CLAIM, lambda _: self.ejector.review())
        self.world = World(snapshot=self.plane.snapshot)
        self.ejector = Ejector(self.plane, tmp_path, lambda: self.role)
        self.answers = collections.defaultdict(lambda: ConnectResult.ACCEPTED)  # by address
        self.connects, self.lost_syns = [], 0
        monkeypatch.setattr(connect, "connect", self._connect)
        monkeypatch.setattr(suspects, "listen", self._listen)

    async def _connect(self, peer):
        self.connects.append((time.monotonic(), pod := peer.partition(":")[0]))
        answer, self.lost_syns = self.answers[pod], self.lost_syns - 1
        await asyncio.sleep(
            3600 if answer is ConnectResult.SILENT or self.lost_syns >= 0 else 0.001
        )
        return answer

    @contextlib.contextmanager
    def _listen(self, _, take, note_answer):
        self._take, self.note_answer = take, note_answer
        yield

    def add(self, pods, name="dns"):
        spec = SPEC | {"clusterIP": f"198.19.0.{len(self.world.snapshot.backends) + 1}"}
        self.world.service(f"a/{name}", spec)
        self.world.pods(f"a/{name}", pods)
        self.world.post(f"a-{name}-53", spec, *pods)

    @contextlib.asynccontextmanager
    async def running(self):
        async with running(self.plane.pusher.run(), self.plane.follow_posts(), self.ejector.run()):
            await asyncio.sleep(2)
            yield
        await asyncio.sleep(0)

    def report(self, pod, failed=True):
        self._take(Suspect(NAME, f"{pod}:1053", failed))

    @property
    def out(self):
        """As nginx has it."""
        return {peer.partition(":")[0] for peer in self.nginx.stored[NAME]["ejected"].split()}

    async def seconds_until(self, wanted):
        began = time.monotonic()
        while self.out != wanted:
            assert time.monotonic() - began < 600, self.out
            await asyncio.sleep(0.01)
        return time.monotonic() - began

    async def kill(self, pod, answer=ConnectResult.REFUSED):
        """Returns the time from the first request that meets it until it is out."""
        self.answers[pod], failed = answer, answer is not ConnectResult.SILENT
        self.report(pod, failed)
        return WORKER_SECONDS[failed] + await self.seconds_until(self.out | {pod})


@pytest.fixture
def rig(monkeypatch, tmp_path):
    rig = Rig(monkeypatch, tmp_path)
    rig.add([A, B, C])
    return rig


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [(ConnectResult.REFUSED, 0.3), (ConnectResult.SILENT, 2), (ConnectResult.UNREACHABLE, 0.3)],
)
async def test_a_dead_pod_is_out_and_back_in_time(rig, answer, seconds):
    async with rig.running():
        assert await rig.kill(A, answer) < seconds
        await asyncio.sleep(30.01)
        assert rig.out == {A}
        del rig.answers[A]
        assert await rig.seconds_until(set()) < 2
        rig.connects.clear()
        await asyncio.sleep(600)
        assert not rig.connects


async def test_a_pod_that_was_only_slow_a_moment_ago_is_out_in_time_too(rig):
    async with rig.running():
        for pod, answer, seconds in ((A, ConnectResult.REFUSED, 0.3), (B, ConnectResult.SILENT, 2)):
            rig.report(pod, failed=False)
            await asyncio.sleep(0.01)
            assert await rig.kill(pod, answer) < seconds


async def test_a_pod_that_flaps_stays_out_for_longer_each_time(rig):
    async def flap():
        await rig.kill(A)
        del rig.answers[A]
        return await rig.seconds_until(set())

    async with rig.running():
        times = [await flap() for _ in range(8)]
        assert times == pytest.approx([0.5, 2.5, 4.5, 8.5, 16.5, 32.5, 60.5, 60.5], abs=0.6)
        await asyncio.sleep(62)
        assert await flap() < 2


async def test_a_flapping_pod_returns_at_once_when_the_others_die(rig):
    async with rig.running():
        for _ in range(6):
            await rig.seconds_until(set())
            await rig.kill(A)
            del rig.answers[A]
        rig.answers[B] = rig.answers[C] = ConnectResult.REFUSED
        rig.report(B)
        assert await rig.seconds_until(set()) < 2


@pytest.mark.parametrize("lost", [1, 2])
async def test_lost_syns_eject_nothing(rig, lost):
    async with rig.running():
        rig.lost_syns = lost
        rig.report(A, failed=False)
        await asyncio.sleep(0.95)
        assert (
            rig.lost_syns < 0 and rig.nginx.routes.count("push") and not rig.plane.snapshot.ejected
        )


@pytest.mark.parametrize(
    "answer", [ConnectResult.SILENT, ConnectResult.REFUSED, ConnectResult.UNREACHABLE]
)
@pytest.mark.parametrize("seconds", [0.0005, 0.1, 0.3, 0.45, 0.6, 5])
async def test_an_outage_of_our_own_network_ejects_nothing(rig, answer, seconds):
    async with rig.running():
        entries = rig.plane.pusher.entries_pushed
        rig.answers.update(dict.fromkeys((A, B, C), answer))
        rig.report(A)
        await asyncio.sleep(seconds)
        rig.answers.clear()
        await asyncio.sleep(10)
        assert rig.connects and rig.plane.pusher.entries_pushed == entries


async def test_a_fault_on_our_side_is_no_verdict(rig):
    async with rig.running():
        rig.answers[A] = ConnectResult.UNKNOWN
        rig.report(A)
        await asyncio.sleep(5)
        assert not rig.out and {pod for _, pod in rig.connects} == {A}


async def test_two_of_three_can_be_out_but_never_the_last(rig):
    async with rig.running():
        rig.answers[B] = ConnectResult.SILENT
        await rig.kill(A, ConnectResult.SILENT)
        await rig.kill(B)
        rig.answers[C] = ConnectResult.SILENT
        rig.report(C)
        await asyncio.sleep(5)
        assert rig.out == {A, B}
        rig.world.pods("a/dns", [A, B])
        await rig.seconds_until(set())


async def test_a_pod_that_leaves_the_list_gets_no_more_test_connects(rig):
    async with rig.running():
        await rig.kill(A)
        rig.world.pods("a/dns", [B, C])
        rig.connects.clear()
        rig.report(A)
        await asyncio.sleep(5)
        assert not rig.connects and not rig.plane.snapshot.ejected


async def test_a_pause_during_an_examination_ends_it(rig):
    async with rig.running():
        rig.answers[A] = ConnectResult.SILENT
        rig.report(A)
        await asyncio.sleep(0.6)
        rig.role = Role.OFF
        rig.ejector.review()
        rig.connects.clear()
        await asyncio.sleep(5)
        assert not rig.connects and not rig.out


@pytest.mark.parametrize("dead_share", [0, 0.3, 1])
async def test_connects_are_bounded_however_many_pods_are_suspect(rig, dead_share):
    pods = list(map(address, range(1000)))
    rig.world.pods("a/dns", pods)
    for number in range(8):
        rig.add([address(2000 + number)], f"other{number}")
    rig.answers.update(dict.fromkeys(pods[: int(1000 * dead_share)], ConnectResult.SILENT))
    async with rig.running():
        for _ in range(100):
            for pod in pods:
                rig.report(pod, failed=False)
            await asyncio.sleep(0.1)
        assert len(rig.out) == (health_checker.MOST_OUT if dead_share == 0.3 else 0)
        assert 0 < len(rig.connects) / 10 < 600


async def test_slow_pods_do_not_keep_a_dead_one_from_its_examination(rig):
    slow = list(map(address, range(300)))
    rig.world.pods("a/dns", [A, *slow])

    async def keep_reporting():
        while True:
            for pod in slow:
                rig.report(pod, failed=False)
            await asyncio.sleep(0.1)

    async with rig.running(), running(keep_reporting()):
        await asyncio.sleep(10.05)
        assert await rig.kill(A, ConnectResult.SILENT) < 2


def test_a_udp_backend_keeps_a_pod_that_refuses_tcp():
    world = World(stream=True)
    world.service("a/dns", SPEC)
    world.pods("a/dns", [A, B])
    for name in ("tcp-a-dns-53", "udp-a-dns-53"):
        world.post(name, SPEC, A, B)
    world.snapshot.allow_ejections(True, 0)
    assert world.snapshot.eject(f"{A}:1053", ConnectResult.REFUSED, 0) == ["tcp-a-dns-53"]
    assert world.snapshot.eject(f"{A}:2053", ConnectResult.REFUSED, 0) == []


async def test_silence_takes_at_most_half_of_a_backend(monkeypatch, tmp_path):
    rig, pods = Rig(monkeypatch, tmp_path), [address(number) for number in range(5)]
    rig.add(pods)
    async with rig.running():
        for pod in pods[:2]:
            await rig.kill(pod, ConnectResult.SILENT)
        rig.answers[pods[2]] = ConnectResult.SILENT
        rig.report(pods[2], failed=False)
        await asyncio.sleep(10)
        assert rig.out == set(pods[:2])
        await rig.kill(pods[3])
    assert [each for each in rig.nginx.routes if "lost" in each] == [
        f"lost {p}:1053" for p in pods[:2]
    ]


async def _overload(rig, pod):
    rig.answers[pod] = ConnectResult.SILENT
    for _ in range(20):
        rig.report(pod, failed=False)
        await asyncio.sleep(0.5)
        rig.note_answer(f"{pod}:1053", False)
    assert not rig.out


async def test_an_overloaded_pod_is_not_silent_until_it_has_stalled_for_a_minute(rig):
    async with rig.running():
        await _overload(rig, A)
        for _ in range(59):
            rig.report(A)
            await asyncio.sleep(1)
            assert not rig.out
        await asyncio.sleep(2)
        assert await rig.kill(A, ConnectResult.SILENT) < 3


@pytest.mark.parametrize(("pod", "answer"), [(A, ConnectResult.REFUSED), (B, ConnectResult.SILENT)])
async def test_overload_excuses_neither_a_refusal_nor_another_pod(rig, pod, answer):
    async with rig.running():
        await _overload(rig, A)
        assert await rig.kill(pod, answer) < 3


async def test_the_last_answers_of_a_lost_pod_are_no_sign_of_overload(rig):
    rig.answers[A] = ConnectResult.SILENT
    async with rig.running():
        rig.report(A, failed=False)
        await asyncio.sleep(0.2)
        rig.note_answer(f"{A}:1053", False)
        assert await rig.seconds_until({A}) < 2


def test_an_ejection_costs_only_the_backends_that_have_the_pod(rig):
    rig.world = World()
    for number in range(50):
        rig.add([address(number), B], f"other{number}")
    snapshot, computed = rig.world.snapshot, []
    snapshot.allow_ejections(True, 0)
    rig.world.pods("a/other1", [A, B])
    rig.world.pods("a/dns", [B, C])
    snapshot.eject(f"{address(2)}:1053", ConnectResult.REFUSED, 0)
    rig.world.on_step = lambda step: computed.append(step.backend)
    assert snapshot.eject(f"{A}:1053", ConnectResult.REFUSED, 0) == ["a-other1-53"]
    snapshot.readmit([f"{A}:1053"], 0)
    assert computed == ["a-other1-53"] * 2
