"""What `report` says that enforcing would prevent. A system test tries that out."""

import asyncio
import time

import pytest

from endpointsync.commands import report
from endpointsync.model.objects import Kind
from endpointsync.nginx.channel import RequestCounts
from endpointsync.observe.forecast import DEPLOY_SECONDS, Deploys
from endpointsync.observe.ledger import Sums
from tests.lab.apps import A, B, C, ingress_body, slice_body
from tests.unit.console import ALLOW
from tests.unit.rig import WEB
from tests.unit.world import SLICE_PORTS


def set_pods(console, *pods):
    console.server.write(Kind.SLICE, slice_body("a", "web", "web-1", pods, SLICE_PORTS))


async def remaining(console):
    shadow = (await console.get("report"))["shadow"]
    return shadow["failed_while_held_back"], shadow["failed_while_empty"]


async def test_the_verdict_says_what_would_be_saved_and_what_not_and_out_of_how_many(console):
    async with console.running(mode="shadow"):
        await console.after(console.move, B)
        await console.after(console.fail_requests, 1353, A)
        await console.after(set_pods, console)
        await console.after(console.fail_requests, 27, A, seconds=DEPLOY_SECONDS)
        await console.after(console.annotate, ALLOW)
        await console.after(console.move, C)
        await console.after(console.fail_requests, 1100, A)
        console.nginx.requests += 90_000
        document = await console.get("report")
    advice, _, rest = document["verdict"].partition(" From 2023-")
    assert advice == "Enforce."
    assert rest.partition(" UTC, ")[2] == (
        "nginx took about 90,000 requests and there were 2 deploys. In shadow mode, 2,480 requests"
        " failed on pods that Kubernetes had removed. Enforcing would have prevented about 1,353 of"
        " them. About 1,127 would remain: 1,100 while new pods would have been held back until"
        " nginx had loaded a change of rules (1 of 2 deploys), and 27 while the Service had no"
        " ready pod."
    )
    shown = "\n".join(report.figure_lines(document))
    assert "2, of which 1 would have been held back (a/web)" in shown


async def test_failures_that_would_all_remain_are_no_reason_to_enforce(console):
    async with console.running(mode="shadow"):
        await console.after(console.annotate, ALLOW)
        await console.after(console.move, B)
        await console.after(console.fail_requests, 50, A)
        assert (await console.get("report"))["verdict"].startswith("Little to gain")


@pytest.mark.parametrize(
    ("host", "path", "notes", "held_back"),
    [
        ("customer", "/", {}, 0),
        ("h", "/.well-known/acme-challenge/x", {}, 0),
        ("h", "/admin", {"server-snippet": "deny all;"}, 9),
    ],
    ids=["a new host", "a longer path", "the whole server"],
)
async def test_a_change_counts_only_for_the_locations_that_it_covers(
    console, host, path, notes, held_back
):
    async with console.running(mode="shadow"):
        new = ingress_body("a", "new", host, "web", 53, notes, path)
        await console.after(console.server.write, Kind.INGRESS, new)
        await console.after(console.move, B)
        await console.after(console.fail_requests, 9, A)
        assert console.withheld and await remaining(console) == (held_back, 0)


async def test_a_failure_counts_as_of_its_own_time_although_we_hear_of_it_later(console):
    async with console.running(mode="shadow"):
        await console.after(set_pods, console)
        console.fail_requests(4, A)
        late, console.nginx.counts = console.nginx.counts, []
        await asyncio.sleep(0.2)
        await console.after(console.move, B, seconds=0.5)
        console.nginx.counts = late
        assert await remaining(console) == (0, 4)

        await console.after(console.annotate, ALLOW)
        await console.after(console.move, C)
        await console.after(console.post, C, seconds=1.5)
        await console.after(console.fail_requests, 3, A)  # A worker had yet to read that post.
        assert await remaining(console) == (3, 4)


async def test_a_503_counts_only_while_we_have_a_pod_and_the_controller_lists_none(console):
    async def refuse(count):
        untried = {"a/web h /": (count, time.time())}
        await console.after(
            console.nginx.counts.append, RequestCounts(WEB, False, {}, untried_at=untried)
        )

    async with console.running(mode="shadow"):
        await refuse(1)  # This is a rate limit's.
        await console.after(set_pods, console)
        await console.after(console.post, seconds=5)
        await refuse(10)
        await console.after(console.move, B)
        await refuse(100)
        await console.after(console.post, B, seconds=5)
        await refuse(1000)
        document = await console.get("report")
    assert document["shadow"]["failed_before_listed"] == 100
    assert document["verdict"].startswith("Enforce.")
    assert "would have served 100 requests that got 503" in document["verdict"]


def test_pods_that_come_close_together_are_one_deploy_and_it_is_held_back_once():
    deploys, total = Deploys(), Sums()
    for now, is_held_back in ((0, False), (50, True), (100, True), (200, False)):
        total.add(deploys.take("a/web", is_held_back, now))
    assert (total.deploys, total.deploys_held_back) == (2, 1)


async def test_each_list_that_is_cut_says_so(console):
    async with console.running(mode="shadow"):
        for number in range(12):
            sums = Sums(changes=1, waits=1, deploys=1, deploys_held_back=1)
            now = asyncio.get_running_loop().time()
            console.sidecar.timeline.history.shadow.add(f"a/s{number:02}", sums, now)
        shown = "\n".join(report.figure_lines(await console.get("report")))
        assert "12, of which 12 would" in shown and "a/s09, and others)" in shown
        assert "and more Services" in shown
