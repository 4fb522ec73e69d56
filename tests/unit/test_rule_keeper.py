"""The whole engine on a fake clock: waits across restarts, and while Ingresses cannot be seen."""

import asyncio
import contextlib
import time

import pytest

from endpointsync.cluster.api import ApiError
from endpointsync.model.objects import Kind
from endpointsync.runtime import rules_file
from tests.lab.apps import A, B, C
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
    return rig.held == pod


async def run_for_a_while(rig, step=lambda: None):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        step()
        await asyncio.sleep(30)
    rig.restart()


async def post_twice(rig):
    for _ in range(2):
        rig.post(A)
        await asyncio.sleep(2.5)


@pytest.mark.parametrize("harmless", [{}, {"proxy-read-timeout": 5}])
async def test_a_restart_under_the_same_rules_starts_no_wait(rig, harmless):
    await run_for_a_while(rig)
    rig.annotate(harmless)
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert await is_early(rig)


@pytest.mark.parametrize("how", ["seen", "changed and back", "unseen", "deleted", "damaged", "off"])
async def test_a_later_start_waits_for_what_the_controller_may_not_have_loaded(rig, how, tmp_path):
    edits = {"seen": [ALLOW], "changed and back": [ALLOW, {}]}.get(how, [])
    if how == "off":
        rules_file.end_first_start(rig.settings)
    else:
        await run_for_a_while(rig, lambda: [rig.annotate(each) for each in edits])
    if how == "unseen":
        rig.annotate(ALLOW)
    elif how == "deleted":
        rig.server.objects[Kind.INGRESS].clear()
    elif how == "damaged":
        (tmp_path / "state/rules").write_text('{}\n["ingress a/web",{"other":1}]\n')
    await run_for_a_while(rig)  # and the wait outlasts a further restart
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert not await is_early(rig)
        await post_twice(rig)
        assert rig.held == (A if how == "deleted" else B)  # those posts still have its route
    if how == "deleted":
        return
    rig.restart()
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert await is_early(rig, C)


async def test_a_second_without_permission_is_a_wait_that_ends_at_once(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(20)
        allow = rig.forbid_ingresses()
        rig.server.cut(0)
        await asyncio.sleep(0.9)
        assert not await is_early(rig)
        allow()
        await asyncio.sleep(3)
        assert rig.held == B and not rig.engine.rules.error


async def test_ingresses_that_stay_forbidden_are_asked_for_rarely(rig):
    rig.forbid_ingresses()
    async with running(rig.engine.run()):
        await asyncio.sleep(4000)
        assert not await is_early(rig) and not rig.engine.stale
        rig.configure(rules_first=False)
        await asyncio.sleep(0.1)
        assert rig.held == B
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
        assert not rig.engine.planes[0].unloaded
        assert not await is_early(rig)  # the controller may yet load what was in between


async def test_lag_counts_from_the_first_edit_that_stands(rig):
    async with running(rig.engine.run()):
        times = []
        for notes in (ALLOW, {}, {"proxy-read-timeout": 5}, ALLOW):
            await asyncio.sleep(10)
            times.append(time.monotonic())
            rig.annotate(notes)
        await asyncio.sleep(1)
        assert rig.engine.planes[0].unloaded.at == pytest.approx(times[2], abs=1)


@pytest.mark.parametrize(("is_replayed", "kept"), [(True, B), (False, "")])
async def test_a_wait_keeps_its_pod_through_an_outage_unless_changes_are_skipped(
    rig, is_replayed, kept
):
    async with running(rig.engine.run()):
        await asyncio.sleep(20)
        assert await is_early(rig)
        rig.annotate(ALLOW)
        rig.fail(ApiError("down"), "probe", "list", "watch")
        rig.server.cut(ApiError("down"))
        await asyncio.sleep(20)
        lists = len(rig.server.times("list"))
        rig.fail(ApiError("down"), "list")
        await asyncio.sleep(10)
        rig.move(C, deliver=is_replayed)
        rig.fail(None)
        await asyncio.sleep(10)
        assert len(rig.server.times("list")) > lists and not rig.engine.stale
        assert rig.held == kept
