"""/wait on the fake clock: when it answers, what wakes it, and how much work that is."""

import asyncio
import contextlib
import json
import time

import pytest

from endpointsync.api.wait import checker as wait_checker
from endpointsync.api.wait import membership as wait_backend
from endpointsync.api.wait import other_replicas as wait_others
from endpointsync.api.wait import query as wait_query
from endpointsync.api.wait.query import WaitError
from endpointsync.api.wait.route import WaitRoute
from endpointsync.api.wait.this_replica import NoSuchBackend
from endpointsync.cluster import connection
from endpointsync.cluster.api import ApiError
from endpointsync.cluster.own_pod import Controller, Pod
from endpointsync.config.local import is_paused, pause_file
from endpointsync.config.settings import Settings
from endpointsync.model.ejection import ConnectResult
from endpointsync.model.objects import Kind
from endpointsync.nginx.channel import NginxError
from endpointsync.observe.timeline import History, Timeline
from endpointsync.runtime import engine
from tests.lab.apps import (
    DRAINING,
    STOPPING,
    UNREADY,
    A,
    B,
    C,
    D,
    address,
    endpoint,
    ingress_body,
    slice_body,
)
from tests.unit import fakes
from tests.unit.clock import running

WEB = "a-web-80"
US, SECOND, THIRD = (f"198.18.9.{n}" for n in (1, 2, 3))
HTTP = [{"name": "http", "port": 8080}]
HEALTH = [{"name": "wait", "port": 10271}]
STICKY = {"sessionAffinityConfig": {"name": "cookie"}}


class SlowNginx(fakes.Nginx):
    delay, down = 0.001, False

    async def call(self, route, message=None):
        await asyncio.sleep(self.delay)
        if self.down:
            raise NginxError("unreachable", "cannot reach nginx")
        return await super().call(route, message)


class Rig:
    """Stands in for the sidecar, around a real engine."""

    idle_because = "starting"

    def __init__(self, monkeypatch, directory):
        self.server, self.nginx = fakes.Server(), SlowNginx()
        self.settings = Settings(lua_dir=directory)
        self.engine, self.waits = None, WaitRoute(self)
        self._specs, self._posted = {}, {}
        monkeypatch.setattr(connection, "Connection", fakes.Connection)
        monkeypatch.setattr(engine, "Channel", lambda *_: self.nginx)
        self.pods("web", [A, B])
        self.post("web", A, B)

    @property
    def planes(self):
        return self.engine.planes if self.engine else []

    @property
    def paused(self):
        return is_paused(self.settings)

    def configure(self, **settings):
        self.settings = self.settings.model_copy(update=settings)
        if self.engine:
            self.engine.configure(self.settings)

    def pods(self, name, pods, namespace="a", ports=HTTP, part=1):
        if name not in self._specs:
            spec = {"ports": [{"name": "http", "port": 80, "targetPort": 8080}]}
            self._specs[name] = spec = spec | {"clusterIP": f"198.19.0.{len(self._specs) + 1}"}
            metadata = {"namespace": namespace, "name": name}
            self.server.write(Kind.SERVICE, {"metadata": metadata, "spec": spec})
            self.server.write(Kind.INGRESS, ingress_body(namespace, name, name, name, 80))
        self.server.write(Kind.SLICE, slice_body(namespace, name, f"{name}-{part}", pods, ports))

    def post(self, name, *pods, **more):
        listed = [{"address": pod, "port": "8080"} for pod in pods]
        service = {"spec": self._specs[name]}
        self._posted[name] = {"name": f"a-{name}-80", "service": service, "endpoints": listed}
        self._posted[name] |= more
        self.nginx.post(list(self._posted.values()))

    @contextlib.asynccontextmanager
    async def running(self, **settings):
        self.configure(**settings)
        controller = Controller(None, "", "", None, None, "", pod=Pod("ingress", "our-uid", (US,)))
        self.engine = engine.Engine(
            self.server, controller, self.settings, Timeline(History.beginning(0))
        )
        async with running(self.engine.run()):
            await asyncio.sleep(5)
            yield
        self.engine = None

    async def ask(self, caller=A, is_local=False, **parameters):
        """The status, and the answer with how long it took."""
        began = time.monotonic()
        try:
            query = wait_query.parse({k: str(v) for k, v in parameters.items()}, caller)
            status, answer = 200, await self.waits.wait(query, is_local)
        except WaitError as error:
            status, answer = error.status, {"error": str(error), **error.fields}
        except NoSuchBackend:
            status, answer = 404, {}
        seconds = time.monotonic() - began
        await asyncio.sleep(0.001)  # for the checker to end
        return answer | {"status": status, "seconds": seconds}

    async def begin(self, **parameters):
        """A call that is still waiting a while later."""
        call = asyncio.create_task(self.ask(**parameters))
        await asyncio.sleep(2.3)
        assert not call.done(), call.result()
        return call

    async def memberships(self, pod, backend=WEB):
        asked = {"backend": backend, "address": pod, "timeout": 0}
        return [s for s in ("in", "out") if (await self.ask(**asked, state=s))["status"] == 200]


@pytest.fixture
def rig(monkeypatch, tmp_path):
    return Rig(monkeypatch, tmp_path)


@pytest.fixture
def examined(monkeypatch):
    """The backends that have been examined, in order."""
    names = []

    def examine(plane, name, wanted):
        names.append(name)
        return wait_backend.examine(plane, name, wanted)

    monkeypatch.setattr(wait_checker, "examine", examine)
    return names


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"address": "pod"}, "address must be an IP address"),
        ({"address": ""}, "address must be an IP address"),
        ({"state": "gone"}, "state must be in or out"),
        ({"replicas": D}, "replicas must be all"),
        ({"replicas": ""}, "replicas must be all"),
        ({"known": "false"}, "known must be true"),
        *(
            ({"timeout": each}, "timeout must be 0 to 600")
            for each in ("nan", "-1", "601", "11m", "5x")
        ),
        ({"caller": "127.0.0.6"}, "no pod's; give the address"),
        ({"caller": "::1"}, "no pod's; give the address"),
    ],
)
async def test_bad_input_is_refused_with_the_reason(rig, parameters, complaint):
    answer = await rig.ask(**parameters)
    assert answer["status"] == 400 and complaint in answer["error"]


def test_every_spelling_of_an_address_is_the_same():
    pack = wait_backend.pack
    assert pack("198.018.0.011") == pack(A) != pack(B)
    assert pack("FD00:18:0::A") == pack("fd00:18::a") != b""
    assert pack("pod.test") == pack("\0") == b""


async def test_the_acknowledgement_itself_ends_the_wait(rig):
    async with rig.running():
        call = await rig.begin()
        rig.nginx.delay, changed_at = 0.4, time.monotonic()
        rig.pods("web", [B])
        assert (await call)["status"] == 200
        assert time.monotonic() - changed_at == pytest.approx(0.4, abs=0.005)
        assert not rig.planes[0].subscribers


async def test_without_a_backend_the_address_must_leave_each_one(rig):
    rig.pods("admin", [A, C])
    rig.post("admin", A, C)
    async with rig.running():
        rig.pods("web", [B])
        call = await rig.begin(is_local=True)
        told, local = await rig.ask(timeout=1), await rig.ask(timeout=1, is_local=True)
        assert (told["status"], told["seconds"]) == (504, pytest.approx(1))
        assert "admin" not in str(told) and "a-admin-80" in local["error"]
        rig.pods("admin", [C])
        assert (await call)["backends"] == ["a-admin-80", WEB]
        assert "backends" not in await rig.ask()


async def test_an_address_that_no_backend_knows_is_no_success_by_accident(rig):
    async with rig.running():
        for parameters in ({"caller": D}, {"address": D}, {"caller": D, "backend": WEB}):
            answer = await rig.ask(**parameters)
            assert (answer["status"], answer["seconds"]) == (404, pytest.approx(30))
            assert "not known as a pod" in answer["error"]
        for parameters in ({"backend": WEB}, {"known": "true"}):
            answer = await rig.ask(address=D, **parameters)
            assert (answer["status"], answer["known"]) == (200, False)
        rig.pods("web", [A, B, endpoint(D, UNREADY)])
        await asyncio.sleep(1)
        assert (await rig.ask(caller=D))["known"]


async def test_an_address_may_arrive_with_its_backend(rig):
    async with rig.running():
        calls = [await rig.begin(caller=D, state="in", **b) for b in ({}, {"backend": "a-new-80"})]
        rig.pods("new", [D])
        rig.post("new", D)
        assert [(await call)["status"] for call in calls] == [200, 200]
        assert (await rig.ask(backend="a-typo-80"))["status"] == 404


@pytest.mark.parametrize(
    ("settings", "pods", "listed", "remaining"),
    [
        ({}, [endpoint(A, DRAINING), B], [A, B], ["last-resort"]),
        ({}, [endpoint(A, STOPPING)], [A, B], ["last-resort"]),
        ({}, [endpoint(A, DRAINING), B], [B], []),
        ({}, [endpoint(A, UNREADY), B], [A, B], ["last-resort", "sticky"]),
        ({}, [endpoint(A, UNREADY), B], [B], []),
        ({"drain_sticky": True}, [endpoint(A, DRAINING), B], [B], ["sticky"]),
        ({"drain_sticky": True}, [endpoint(A, DRAINING), B], [A, B], ["last-resort", "sticky"]),
        ({"use_terminating": True}, [endpoint(A, DRAINING)], [], ["last-resort"]),
    ],
)
async def test_a_terminating_pod_is_out_and_the_answer_says_what_it_still_gets(
    rig, settings, pods, listed, remaining
):
    rig.post("web", A, B, **STICKY)
    async with rig.running(**settings):
        assert await rig.memberships(A) == ["in"]
        rig.pods("web", pods)
        await asyncio.sleep(0.1)
        rig.post("web", *listed, **STICKY)
        await asyncio.sleep(3)
        assert (await rig.ask(timeout=0))["remaining_traffic"] == remaining
        assert await rig.memberships(A) == ["out"]


async def test_an_ejected_pod_is_neither_in_nor_out(rig):
    async with rig.running():
        rig.planes[0].snapshot.allow_ejections(True, time.monotonic())
        rig.planes[0].snapshot.eject(f"{A}:8080", ConnectResult.REFUSED, time.monotonic())
        await asyncio.sleep(0.1)
        assert (await rig.memberships(A), await rig.memberships(B)) == ([], ["in"])


async def test_during_a_push_only_what_it_changes_is_open(rig):
    async with rig.running():
        rig.nginx.delay = 0.9
        rig.pods("web", [B, C])
        await asyncio.sleep(0.01)
        assert [await rig.memberships(pod) for pod in (A, B, C, D)] == [[], ["in"], [], ["out"]]


async def test_a_backend_that_is_pushed_without_a_break_still_answers(rig):
    async def churn():
        for number in range(10_000):
            rig.pods("web", [B, address(number)])
            await asyncio.sleep(0.01)

    async with rig.running():
        rig.nginx.delay = 0.05
        async with running(churn()):
            answer = await rig.ask()
        assert answer["status"] == 200 and answer["seconds"] < 0.2


@pytest.mark.parametrize("how", ["shadow", "paused", "excluded"])
async def test_where_nginx_is_on_the_controllers_list_the_wait_is_for_that(rig, how):
    settings = {"shadow": {"mode": "shadow"}, "excluded": {"deny_namespaces": {"a"}}}
    if how == "paused":
        pause_file(rig.settings).touch()
    async with rig.running(**settings.get(how, {})):
        rig.pods("web", [endpoint(A, DRAINING), B])
        call = await rig.begin()
        rig.post("web", B)
        assert (await call)["status"] == 200
        posted_at = rig.planes[0].snapshot.backends[WEB].list_posted_at
        assert time.monotonic() - posted_at == pytest.approx(1.2, abs=0.005)


async def test_a_pod_that_the_controller_has_yet_to_post_is_not_out(rig):
    async with rig.running(mode="shadow"):
        rig.pods("web", [A, B, C])
        await asyncio.sleep(0.01)
        call = await rig.begin(caller=C)
        rig.pods("web", [A, B])
        assert (await call)["seconds"] < 4


async def test_a_pause_counts_before_the_pusher_has_heard_of_it(rig):
    async with rig.running():
        rig.pods("web", [B])
        await asyncio.sleep(0.1)
        assert await rig.memberships(A) == ["out"]
        pause_file(rig.settings).touch()
        assert await rig.memberships(A) == []
        await asyncio.sleep(2)
        assert await rig.memberships(A) == ["in"]
        call = await rig.begin()
        pause_file(rig.settings).unlink()
        assert (await call)["status"] == 200


async def test_a_backend_that_hides_its_pods_is_never_a_success(rig):
    rig.post("web", "198.19.0.1")  # its cluster IP, as with service-upstream
    async with rig.running():
        for parameters in ({}, {"backend": WEB, "address": A}, {"backend": WEB, "address": D}):
            answer = await rig.ask(**parameters)
            assert answer["status"] == 504 and "service-upstream" in answer["error"]


@pytest.mark.parametrize("fault", ["nginx", "blind"])
async def test_nothing_succeeds_during_a_fault_and_the_wait_outlasts_it(rig, fault):
    async def refuse(verb):
        raise ApiError("refused")

    async with rig.running():
        rig.pods("web", [endpoint(A, DRAINING), B])
        if fault == "nginx":
            rig.nginx.down = True
        else:
            rig.server.fault = refuse
        await asyncio.sleep(12)
        assert "cannot vouch" in (await rig.ask(timeout=1))["error"]
        call = await rig.begin()
        rig.nginx.down = False
        vars(rig.server).pop("fault", None)
        assert (await call)["status"] == 200


async def test_mode_off_answers_at_once_also_those_who_wait(rig):
    async with rig.running():
        call = await rig.begin()
        rig.configure(mode="off")
        assert ((await call)["status"], call.result()["seconds"]) == (503, pytest.approx(2.3))
    answer = await rig.ask(replicas="all")
    assert (answer["status"], answer["seconds"]) == (503, 0) and "off" in answer["error"]


async def test_a_wait_outlasts_the_engine(rig):
    assert "starting" in (await rig.ask(timeout=1))["error"]
    async with rig.running():
        call = await rig.begin()
    await asyncio.sleep(3)
    rig.pods("web", [B])
    async with rig.running():
        assert call.done() and call.result()["status"] == 200


@pytest.mark.parametrize("named", [{}, {"backend": WEB}])
async def test_a_change_is_examined_once_however_many_wait(rig, examined, monkeypatch, named):
    pods = list(map(address, range(1000)))
    rig.pods("web", pods)
    rig.post("web", *pods)
    rig.pods("other", [C])
    rig.post("other", C)
    async with rig.running():
        calls = [asyncio.create_task(rig.ask(address=pod, **named)) for pod in pods[:256]]
        await asyncio.sleep(10)
        assert examined.count(WEB) == 1
        assert (await rig.ask())["status"] == 429

        examined.clear()
        rig.pods("other", [D])
        await asyncio.sleep(1)
        assert examined == ([] if named else ["a-other-80"])

        read, pack = [], wait_backend.pack
        monkeypatch.setattr(wait_backend, "pack", lambda text: read.append(text) or pack(text))
        rig.pods("web", pods[256:])
        assert {answer["status"] for answer in await asyncio.gather(*calls)} == {200}
        assert len(pods) < len(read) < 3 * len(pods)


async def test_a_caller_that_hangs_up_leaves_nothing_behind(rig, examined):
    async with rig.running():
        (await rig.begin()).cancel()
        await asyncio.sleep(0.1)
        rig.pods("web", [B])
        await asyncio.sleep(1)
        assert examined == [WEB] and not rig.planes[0].subscribers


class Fleet:
    """The other replicas. Each confirms, unless `answers` has an error or a reply for it."""

    def __init__(self, rig, monkeypatch):
        self.asked, self.answers = [], {}
        rig.pods("web", [endpoint(A, UNREADY), B])
        rig.pods("ours", [US, SECOND, THIRD], "ingress", HEALTH)
        monkeypatch.setattr(wait_others, "_get", self._get)

    async def _get(self, replica, parameters):
        assert "replicas" not in parameters
        self.asked.append(str(replica))
        answer = self.answers.get(replica.host, (200, parameters))
        if answer == "silence":
            await asyncio.Future()
        if isinstance(answer, Exception):
            raise answer
        return answer[0], json.dumps(answer[1]).encode()


@pytest.fixture
def fleet(rig, monkeypatch):
    return Fleet(rig, monkeypatch)


def pod_with(uid, at):
    return endpoint(at) | {"targetRef": {"uid": uid}}


async def test_only_the_serving_pods_of_our_own_service_are_asked(rig, fleet):
    rig.pods("ours", [US, SECOND, endpoint(C, UNREADY), "127.0.0.1"], "ingress", HEALTH)
    rig.pods("ours", [endpoint(THIRD, DRAINING)], "ingress", [], part=2)
    rig.pods("broad", [US, D], "ingress")
    rig.pods("neighbour", [D], "ingress", HEALTH)
    rig.pods("same-address", [pod_with("another-uid", US), D], "ingress", HEALTH)
    rig.pods("tenant", [pod_with("our-uid", US), D], "a", HEALTH)
    async with rig.running():
        answer = await rig.ask(replicas="all")
    assert (answer["replicas"], answer["replicas_not_serving"]) == (3, 2)
    assert fleet.asked == [f"{SECOND}:10271", f"{THIRD}:10271"]


async def test_the_controllers_service_will_do_and_a_pod_is_asked_once(rig, fleet):
    rig.pods("ours", [], "ingress", HEALTH)
    async with rig.running():
        answer = await rig.ask(replicas="all")
        assert answer["status"] == 503 and "no Service in our namespace" in answer["error"]
        rig.pods("controller", [pod_with("our-uid", D), pod_with("2", SECOND)], "ingress")
        rig.pods("controller", [pod_with("2", "fd00:18::2")], "ingress", part=2)
        await asyncio.sleep(2)
        assert (await rig.ask(replicas="all"))["replicas"] == 2
    assert fleet.asked == [f"{SECOND}:10271"]


async def test_too_many_replicas_or_an_unknown_address_reach_no_replica(rig, fleet):
    async with rig.running():
        assert (await rig.ask(caller=D, replicas="all"))["status"] == 404
        rig.pods("ours", [US, *map(address, range(256))], "ingress", HEALTH)
        await asyncio.sleep(1)
        assert "more than 256 replicas" in (await rig.ask(replicas="all"))["error"]
    assert not fleet.asked


@pytest.mark.parametrize(
    ("reply", "problem", "seconds"),
    [
        ("silence", "does not answer", 32),
        (ConnectionRefusedError(THIRD), "does not answer", 30),
        ((429, {"error": "busy"}), "too many callers", 30),
        ((503, {"error": f"a-secret-80 {THIRD}"}), "its mode may be off", 0),
        ((200, "ok"), "as a sidecar would", 0),
        ((200, {"address": B, "state": "out"}), "as a sidecar would", 0),
        ((302, {"error": "elsewhere"}), "status 302", 0),
    ],
)
async def test_a_replica_that_does_not_confirm_is_named(rig, fleet, reply, problem, seconds):
    fleet.answers[THIRD] = reply
    async with rig.running():
        told, local = [await rig.ask(replicas="all", is_local=each) for each in (False, True)]
    assert (told["status"], told["seconds"]) == (504, pytest.approx(seconds))
    assert "out on 2 of 3 replicas: replica 3 " in told["error"] and problem in told["error"]
    assert THIRD not in str(told) and "secret" not in str(told)
    assert [each["at"] for each in local["unconfirmed"]] == [f"{THIRD}:10271"]
    assert fleet.asked.count(f"{SECOND}:10271") == 2


async def test_replicas_that_come_and_go_during_a_wait_are_followed(rig, fleet):
    fleet.answers[THIRD] = ConnectionRefusedError()
    fleet.answers[D] = 200, {"address": A, "state": "out", "remaining_traffic": ["sticky", "x"]}
    async with rig.running():
        call = await rig.begin(replicas="all")
        rig.pods("ours", [US, SECOND, D], "ingress", HEALTH)
        answer = await call
    assert (answer["replicas"], answer["remaining_traffic"]) == (3, ["last-resort", "sticky"])
