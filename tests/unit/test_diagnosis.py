"""What the commands and the metrics give as the cause when a backend fails."""

import logging
import time

import pytest

from endpointsync.commands import diff, status
from endpointsync.model.objects import Kind
from endpointsync.nginx.channel import RequestCounts
from tests.lab.apps import A, B, C, ingress_body, slice_body
from tests.unit.console import ALLOW
from tests.unit.rig import WEB
from tests.unit.world import SLICE_PORTS, SPEC


async def hold_back(console):
    await console.after(console.annotate, ALLOW)
    await console.after(console.move, B)


@pytest.mark.parametrize("old_pods", [[A], []], ids=["the old pod is dead", "there was none"])
async def test_a_host_that_is_down_because_we_hold_its_pods_back(console, caplog, old_pods):
    caplog.set_level(logging.INFO, "endpointsync")
    console.post(*old_pods)
    console.server.write(Kind.SLICE, slice_body("a", "web", "web-1", old_pods, SLICE_PORTS))
    async with console.running():
        await hold_back(console)
        for pod in old_pods:
            await console.after(console.fail_requests, 5, pod, seconds=5)
        shown = await console.explain()
        assert "held back from every request until nginx has loaded ingress a/web" in shown
        assert "repair the controller" in shown and "targetPort" not in shown
        assert "RULES_FIRST=false" in shown and "without any allow list" in shown
        assert await console.labels("backend_failing", "cause") == ["withheld"]

        health = f"health             requests fail while ready pods are held back: {WEB}"
        assert health in await console.status() and not status.is_well(await console.get("status"))
        assert (await console.checks())["withheld pods"].result == "failed"
        assert f"  withheld: {B}:1053" in diff._diff_lines(await console.get("diff"))
        note = "waiting-for-rules: new pods are held back until nginx has loaded ingress a/web"
        assert (await console.get("history"))["changes"][-1]["note"] == note
        assert note in [record.fields.get("note") for record in caplog.records]

        await console.after(lambda: console.configure(rules_first=False), seconds=5)
        assert status.is_well(await console.get("status"))
        assert not await console.labels("backend_failing", "cause")


async def test_pods_that_are_held_back_while_the_old_ones_answer_are_no_failure(console):
    async with console.running():
        await hold_back(console)
        assert console.withheld and not await console.labels("backend_failing", "cause")
        assert "health             ok" in await console.status()


async def test_one_host_of_two_is_down_although_the_other_answers(console):
    console.server.write(Kind.INGRESS, ingress_body("a", "open", "other", "web", 53))
    async with console.running():
        await hold_back(console)
        await console.after(console.fail_requests, 5, A)
        answered = RequestCounts(WEB, True, {}, answered_at=time.time())
        await console.after(console.nginx.counts.append, answered, seconds=5)
        assert "held back from some requests" in await console.explain()
        assert await console.labels("backend_failing", "cause") == ["withheld"]


async def test_the_switch_is_not_offered_for_a_change_of_the_service(console):
    async with console.running():
        service = {"metadata": {"namespace": "a", "name": "web"}}
        service["spec"] = SPEC | {"clusterIP": "198.19.0.99"}
        await console.after(console.server.write, Kind.SERVICE, service)
        await console.after(console.move, B)
        await console.after(console.fail_requests, 5, A, seconds=5)
        shown = await console.explain()
        assert "loaded service a/web" in shown and "repair the controller" in shown
        assert "RULES_FIRST" not in shown


async def test_in_shadow_mode_the_cause_is_the_controllers_list(console):
    async with console.running(mode="shadow"):
        await hold_back(console)
        await console.after(console.fail_requests, 5, A)
        shown = await console.explain()
        assert "the controller has yet to catch up" in shown and "would be withheld" in shown
        assert "targetPort" not in shown and "RULES_FIRST" not in shown
        assert await console.labels("backend_failing", "cause") == ["refused"]


async def test_a_backend_without_failed_tries_points_to_nginx(console):
    async with console.running():
        shown = await console.explain()
        assert "no request has failed at a pod in the last 5 min" in shown
        assert "500 for an auth-url" in shown and "503 for a missing auth-secret" in shown
        await console.after(console.fail_requests, 1, A, seconds=5)
        assert "auth-url" not in await console.explain()


async def test_a_backend_that_is_left_to_the_controller_is_failing_while_it_is_empty(console):
    async with console.running(deny_namespaces=frozenset({"a"})):
        assert not await console.labels("backend_failing", "cause")
        assert "failed tries are not counted" in await console.explain()
        await console.after(console.post, seconds=5)
        assert await console.labels("backend_failing", "cause") == ["empty"]
        (row,) = (await console.get("backends", failing="true"))["backends"]
        assert (row["state"], row["failing"]) == ("controller", True)


async def test_a_list_of_generations_that_is_cut_says_so(console):
    async with console.running():
        for pod in [B, C] * 6:
            await console.after(console.move, pod)
        assert "and earlier generations" in await console.explain()
