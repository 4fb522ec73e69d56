"""The whole engine on a fake clock: pending changes across restarts, and while rules are unseen."""

import asyncio
import contextlib
import time

import pytest

from endpointsync.cluster.api import ApiError
from endpointsync.model.objects import Kind
from endpointsync.runtime import first_start
from tests.lab.apps import A, B, C, D, ingress_body
from tests.unit.clock import running
from tests.unit.rig import Rig

ALLOW = {"whitelist-source-range": "192.0.2.0/24"}


@pytest.fixture
def rig(monkeypatch, tmp_path):
    rig = Rig(monkeypatch, tmp_path)
    rig.annotate({})
    return rig


async def is_early(rig, pod=B):
    rig.move(pod)
    await asyncio.sleep(0.1)
    return rig.held == pod and not rig.withheld


async def run_for_a_while(rig, step=lambda: None):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        step()
        await asyncio.sleep(30)
    rig.restart()


async def post_twice(rig):
    await asyncio.sleep(9)  # the time that the controller gets to load its ConfigMap
    for pods in ([A, D], [A]):
        rig.post(*pods)
        await asyncio.sleep(2.5)


@pytest.mark.parametrize("harmless", [{}, {"proxy-read-timeout": 5}])
async def test_a_restart_under_the_same_rules_holds_nothing_back(rig, harmless):
    await run_for_a_while(rig)
    rig.annotate(harmless)
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert await is_early(rig)


@pytest.mark.parametrize("how", ["seen", "and back", "unseen", "deleted", "no table", "off"])
async def test_a_later_start_holds_back_what_the_controller_may_not_have_loaded(rig, how):
    edits = {"seen": [ALLOW], "and back": [ALLOW, {}]}.get(how, [])
    if how == "off":
        first_start.end(rig.settings)
    else:
        await run_for_a_while(rig, lambda: [rig.annotate(each) for each in edits])
    if how == "unseen":
        rig.annotate(ALLOW)
    elif how == "deleted":
        rig.server.objects[Kind.INGRESS].clear()
    elif how == "and back":
        rig.nginx.loaded_at = time.monotonic()
    elif how == "no table":
        rig.nginx.left = rig.nginx.left._replace(changes="", rule_digests="")
    await run_for_a_while(rig)  # and the change outlasts a further restart
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert not await is_early(rig)
        await post_twice(rig)
        assert await is_early(rig)
    rig.restart()
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert await is_early(rig, C)


async def test_an_early_pod_from_before_an_edit_stays_in_use_across_a_restart_and_a_pause(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert await is_early(rig)
        rig.annotate(ALLOW)
        await asyncio.sleep(1)
    rig.restart()
    async with running(rig.engine.run()):
        for mode in ("enforce", "shadow", "enforce"):
            rig.configure(mode=mode)
            await asyncio.sleep(3)
        assert await is_early(rig) and not await is_early(rig, C)


async def test_a_second_without_permission_holds_pods_back_only_meanwhile(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(20)
        allow = rig.forbid()
        rig.server.cut(0)
        await asyncio.sleep(0.9)
        assert not await is_early(rig)
        allow()
        await asyncio.sleep(3)
        assert await is_early(rig) and not rig.engine.rules.error


def write_secret(rig, name):
    rig.server.write(Kind.SECRET, {"metadata": {"namespace": "a", "name": name}})


def watches_secrets(rig):
    return any(each.kind is Kind.SECRET for each in rig.server.watches)


async def test_secrets_are_watched_only_while_an_ingress_names_one(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert not rig.server.times("list", Kind.SECRET)
        for notes in ({"auth-secret": "users"}, {}):
            rig.annotate(notes)
            await asyncio.sleep(2)
            assert watches_secrets(rig) == bool(notes)


@pytest.mark.parametrize("is_down", [False, True], ids=["", "while the sidecar is down"])
async def test_a_change_of_a_named_secret_holds_pods_back(rig, is_down):
    rig.annotate({"auth-secret": "users"})
    write_secret(rig, "users")
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        write_secret(rig, "another")
        assert await is_early(rig)
        if not is_down:
            write_secret(rig, "users")
            await asyncio.sleep(1)
    if is_down:
        write_secret(rig, "users")
    rig.restart()
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert not await is_early(rig, C)


@pytest.mark.parametrize(("host", "expected"), [("h", False), ("far.test", True)])
async def test_if_secrets_are_forbidden_only_the_routes_that_name_one_are_slow(rig, host, expected):
    rig.forbid("secrets")
    guarded = ingress_body("a", "guarded", host, "guarded", 53, {"auth-tls-secret": "a/ca"})
    rig.server.write(Kind.INGRESS, guarded)
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        await post_twice(rig)
        assert await is_early(rig) == expected


async def test_ingresses_that_stay_forbidden_are_asked_for_rarely(rig):
    rig.forbid()
    async with running(rig.engine.run()):
        await asyncio.sleep(4000)
        assert not await is_early(rig) and not rig.engine.stale
        rig.configure(rules_first=False)
        assert await is_early(rig)
    asked = [at for at, _, plural in rig.server.requests if plural == "ingresses"]
    assert len(asked) < 40 and asked[-1] - asked[-2] >= 300


async def test_slices_that_come_back_first_bring_no_pod_past_a_rule_that_was_missed(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(20)
        rig.annotate(ALLOW, deliver=False)
        (slices,) = [each for each in rig.server.watches if each.kind is Kind.SLICE]
        slices.queue.put_nowait(ApiError("the API server has gone silent"))
        await asyncio.sleep(0.3)
        assert slices not in rig.server.watches and not await is_early(rig)


@pytest.mark.parametrize(
    "steps",
    [
        "edit undo stop start",
        "edit stop undo start",
        "edit stop start undo",
        "stop edit start undo",
        "stop edit start stop start undo",
        "edit undo stop edit start undo",
    ],
)
async def test_an_edit_that_was_undone_is_no_lag(rig, steps):
    async with contextlib.AsyncExitStack() as stack:
        for step in ["start", *steps.split()]:
            if step == "start":
                await stack.enter_async_context(running(rig.engine.run()))
            elif step == "stop":
                await stack.aclose()
                rig.restart()
            else:
                rig.annotate(ALLOW if step == "edit" else {})
            await asyncio.sleep(10)
        assert not rig.engine.rules.unloaded
        rig.nginx.loaded_at = time.monotonic()  # and this may be what was in between
        await asyncio.sleep(2)
        assert not await is_early(rig)


async def test_lag_counts_from_the_first_edit_that_stands(rig):
    async with running(rig.engine.run()):
        times = []
        for notes in (ALLOW, {}, {"proxy-read-timeout": 5}, ALLOW):
            await asyncio.sleep(10)
            times.append(time.monotonic())
            rig.annotate(notes)
        await asyncio.sleep(1)
        assert rig.engine.rules.unloaded.at == pytest.approx(times[2], abs=1)


@pytest.mark.parametrize("is_replayed", [True, False])
async def test_a_pod_that_comes_in_an_outage_is_newer_than_an_edit_before_it(rig, is_replayed):
    async with running(rig.engine.run()):
        await asyncio.sleep(20)
        assert await is_early(rig)
        rig.annotate(ALLOW)
        rig.fail(ApiError("down"), "check", "list", "watch")
        rig.server.cut(ApiError("down"))
        await asyncio.sleep(20)
        lists = len(rig.server.times("list"))
        rig.fail(ApiError("down"), "list")
        await asyncio.sleep(10)
        rig.move(C, deliver=is_replayed)
        rig.fail(None)
        await asyncio.sleep(10)
        assert len(rig.server.times("list")) > lists and not rig.engine.stale
        assert rig.held == C and rig.withheld
