"""A slow, a stuck and an idle controller in `status` and `doctor`, and the edits that they name."""

import asyncio

from endpointsync.api import pace
from endpointsync.model.objects import Kind
from tests.lab import ROOT
from tests.lab.apps import B, address, ingress_body


def create(console, name, notes=None):
    console.server.write(Kind.INGRESS, ingress_body("a", name, name, "other", 80, notes))


async def verdicts(console):
    found = (await console.get("status"))["planes"]["http"]["controller_pace"]
    return found, (await console.checks())["controller lag"].result


async def test_a_slow_controller_is_a_warning_for_as_long_as_it_posts(console):
    async with console.running():
        await console.after(console.move, address(0), seconds=20)
        assert await verdicts(console) == ("keeping-up", "ok")
        for number in range(5):  # each sync takes 150 s, and posts what it found at its start
            await console.after(console.move, address(number + 1), seconds=150)
            assert await verdicts(console) == ("slow", "warning")
            console.post(address(number))
        assert "slow: behind on 1 of 1 backend, by up to" in await console.status()


async def test_a_controller_that_posts_nothing_is_stuck(console):
    async with console.running():
        await asyncio.sleep(600)  # A quiet time before the change does not count.
        await console.after(console.move, B, seconds=pace.STUCK_SECONDS - 5)
        assert await verdicts(console) == ("slow", "warning")
        await asyncio.sleep(10)
        assert await verdicts(console) == ("stuck", "failed")
        assert "stuck: behind on 1" in await console.status()
        await console.after(console.post, B, seconds=5)
        assert await verdicts(console) == ("keeping-up", "ok")


def test_a_controller_whose_posts_never_bring_a_change_is_stuck_too():
    assert pace.judge(behind=400, since_post=1, unloaded=0) is pace.Pace.STUCK


def test_the_alerts_have_the_same_limits():
    rules = (ROOT / "manifests/monitoring/rules.yaml").read_text()
    for seconds in (pace.SLOW_SECONDS, pace.STUCK_SECONDS, 2 * pace.STUCK_SECONDS):
        assert f"endpointsync_controller_behind_seconds >= {seconds}" in rules


async def test_an_edit_that_changes_nothing_in_nginx_is_no_failure(console):
    async with console.running():
        moved = ingress_body("a", "web", "h", "web", 53)
        moved["spec"]["ingressClassName"] = "nginx"
        await console.after(console.server.write, Kind.INGRESS, moved, seconds=600)
        assert await verdicts(console) == ("idle", "ok")
        assert "idle: agrees with us" in await console.status()
        check = (await console.checks())["controller lag"]
        assert "may not have loaded ingress a/web" in check.detail and not check.fix


async def test_an_edit_from_during_a_slow_sync_stays_a_candidate_after_its_reload(console):
    async with console.running():
        # This edit is harmless to access rules, so no pending change stands for it.
        await console.after(console.annotate, {"proxy-buffer-size": "1g"}, seconds=10)
        await console.after(create, console, "broken", {"server-snippet": "no;"}, seconds=10)
        await console.after(console.reload, seconds=10)
        await console.after(create, console, "innocent", seconds=40)
        suspects = [f"ingress a/{name}" for name in ("web", "broken", "innocent")]
        found = (await console.get("status"))["maybe_unloaded"]
        assert [each["object"] for each in found["changes"]] == suspects
        assert [each["before_reload"] for each in found["changes"]] == [True, True, False]
        assert await console.labels("rule_unloaded_seconds", "object") == suspects
        assert "last reload        50.0 s ago" in await console.status()
        detail = (await console.checks())["controller lag"].detail
        assert detail.endswith(f"50.0 s ago, and may not have loaded {', '.join(suspects)}")

        for number in range(2):  # Two more syncs prove that all of it is loaded.
            await console.after(console.post, address(number), seconds=5)
        assert (await console.get("status"))["maybe_unloaded"] is None


async def test_a_list_of_edits_that_is_cut_says_so(console):
    async with console.running():
        for number in range(23):
            await console.after(create, console, f"app{number}")
        assert "app19: changed 8.0 s ago\n    and 3 more" in await console.status()
        assert (await console.checks())["controller lag"].detail.endswith("a/app4 and 18 more")
