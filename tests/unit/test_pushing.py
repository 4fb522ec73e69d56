"""The lease, the outbox and the pusher that drives them."""

import asyncio
import math
import time

import pytest

from endpointsync.api.wait import membership
from endpointsync.model.reasons import Reason
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.lease import Lease, Phase
from endpointsync.nginx.outbox import UNSURE, Outbox
from endpointsync.nginx.push import LeaseGoal
from tests.lab.apps import DRAINING, A, B, C, address, endpoint
from tests.unit.clock import running
from tests.unit.fakes import Nginx
from tests.unit.world import SPEC, World, plane_for

NAME = "a-dns-53"
STICKY = {"sessionAffinityConfig": {"name": "cookie"}}


def nginx_with_a_post():
    nginx = Nginx()
    endpoints = [{"address": A, "port": "1053"}]
    nginx.post([{"name": NAME, "service": {"spec": SPEC}, "endpoints": endpoints}])
    return nginx


def world_with(pods, plane=None, **controller_backend):
    world = World(snapshot=plane and plane.snapshot)
    world.service("a/dns", SPEC)
    world.pods("a/dns", pods)
    world.post(NAME, SPEC, **controller_backend)
    return world


def holding_lease():
    lease = Lease("us")
    lease.observe("us", 10, 0)
    lease.renewed(0)
    lease.compared()
    return lease


def test_a_lease_is_in_effect_only_from_the_comparison_to_its_end():
    lease = Lease("us")
    lease.observe("us", 10, 0)
    lease.compared()  # out of turn
    assert lease.phase is Phase.CLAIMED
    lease.renewed(0)
    assert not lease.in_effect(1)
    lease.compared()
    assert lease.in_effect(9.9) and not lease.in_effect(10)
    lease.require_resync()
    assert lease.ours and not lease.in_effect(1)


def test_only_a_first_claim_takes_a_live_lease_over():
    new, fenced = Lease("us"), holding_lease()
    for lease in (new, fenced):
        lease.observe("them", 10, 1)
        assert lease.taken_by_other and not lease.ours
    assert new.may_claim and not fenced.may_claim
    fenced.observe("them", 0, 11)
    assert fenced.may_claim and not fenced.taken_by_other


@pytest.mark.parametrize(
    ("size", "controller_backend", "due"),
    [
        (100, STICKY, math.inf),
        (1000, {}, 0.05),
        (1000, STICKY, 0.15),
        (1000, {"upstreamHashByConfig": {"upstream-hash-by": "$host"}}, 0.15),
    ],
)
def test_pushes_are_spaced_by_what_a_rebuild_costs(size, controller_backend, due):
    world = world_with(map(address, range(size)), **controller_backend)
    outbox = Outbox(world.snapshot, list)
    outbox.accept(outbox.take(0), [], 0)
    world.pods("a/dns", map(address, range(1, size + 1)))
    assert outbox.next_due() == pytest.approx(due)
    assert bool(outbox.take(0).entries) == (due == math.inf)
    assert outbox.take(0.16).entries


def test_changes_that_pile_up_leave_together_in_bounded_pieces():
    world = World()
    for number in range(300):
        spec = SPEC | {"clusterIP": address(number)}
        world.service(f"a/s{number}", spec)
        world.post(f"a-s{number}-53", spec)
    outbox, sizes = Outbox(world.snapshot, list), []
    while (batch := outbox.take(0)).entries:
        sizes.append(len(outbox.accept(batch, [], 0)))
    assert sizes == [250, 50]


def test_a_new_lease_first_pushes_the_backends_on_which_the_controller_is_behind():
    world = World()
    for number in range(3):
        spec = SPEC | {"clusterIP": address(number)}
        world.service(f"a/s{number}", spec)
        world.post(f"a-s{number}-53", spec)
    world.pods("a/s1", [B])
    outbox = Outbox(world.snapshot, list)
    outbox.discard_unpushed(0)
    outbox.start_from({})
    assert list(outbox.take(0).entries) == ["a-s1-53", "a-s0-53", "a-s2-53"]


def test_a_change_during_a_push_goes_in_the_next():
    world = world_with([A])
    outbox = Outbox(world.snapshot, list)
    batch = outbox.take(0)
    world.pods("a/dns", [B])
    outbox.accept(batch, [], 0)
    assert outbox.acknowledged[NAME].peers == f"{A}:1053"
    assert outbox.take(0).entries[NAME].peers == f"{B}:1053"


def test_a_push_without_a_reply_is_repeated_even_if_the_list_has_changed_back():
    world = world_with([A])
    outbox = Outbox(world.snapshot, list)
    outbox.accept(outbox.take(0), [], 0)
    world.pods("a/dns", [B])
    outbox.take(0)
    world.pods("a/dns", [A])
    assert outbox.acknowledged[NAME] is UNSURE
    assert outbox.take(0).entries[NAME].peers == f"{A}:1053"


async def test_without_a_lease_the_delays_of_removed_backends_do_not_pile_up():
    nginx = nginx_with_a_post()
    plane = plane_for(nginx, lambda: LeaseGoal.RELEASE)
    world_with([A], plane)
    async with running(plane.pusher.run()):
        for number in range(200):
            plane.pusher.outbox.delay(f"review-{number}", time.monotonic() + 1)
            await asyncio.sleep(1)
    assert len(plane.pusher.outbox._not_before) < 10


def test_an_entry_without_room_is_tried_again_after_five_seconds():
    outbox = Outbox(world_with([A]).snapshot, list)
    assert outbox.accept(outbox.take(0), [NAME], 0) == []
    outbox.refuse(NAME, Reason.NO_ROOM, 0)
    assert not outbox.take(4.9).entries
    outbox.accept(outbox.take(5), [], 5)
    assert NAME in outbox.acknowledged and not outbox.refused


@pytest.mark.parametrize(
    ("goal", "requests"), [(LeaseGoal.CLAIM, ["push"]), (LeaseGoal.RELEASE, [])]
)
async def test_a_change_wakes_only_a_pusher_with_a_lease(goal, requests):
    nginx = nginx_with_a_post()
    plane = plane_for(nginx, lambda: goal)
    world = world_with([A], plane)
    async with running(plane.pusher.run(), plane.follow_posts()):
        await asyncio.sleep(5.5)
        nginx.routes.clear()
        world.pods("a/dns", [C])
        await asyncio.sleep(0.01)
    assert nginx.routes == requests


async def test_a_lease_whose_entries_cannot_be_read_ends_and_is_claimed_anew():
    nginx = nginx_with_a_post()
    nginx.unreadable = True
    plane = plane_for(nginx, lambda: LeaseGoal.CLAIM)
    world_with([A], plane)
    async with running(plane.pusher.run(), plane.follow_posts()):
        await asyncio.sleep(9)
        assert (nginx.routes.count("claim"), nginx.routes.count("push")) == (1, 1)
        await asyncio.sleep(3)
        assert nginx.routes.count("claim") == 2 and not plane.holding
        nginx.unreadable = False
        await asyncio.sleep(1)
        assert plane.holding


@pytest.mark.parametrize(("count", "longest"), [(4, 0.2), (60, 2)])
def test_large_backends_share_one_budget(count, longest):
    world = World()
    for number in range(count):
        spec = SPEC | {"clusterIP": address(number)}
        world.service(f"a/s{number}", spec)
        world.pods(f"a/s{number}", map(address, range(1000)))
        world.post(f"a-s{number}-53", spec)
    outbox = Outbox(world.snapshot, list)
    while (batch := outbox.take(0)).entries:
        outbox.accept(batch, [], 0)
    world.pods(f"a/s{count - 1}", map(address, range(1, 1001)))
    assert outbox.next_due() == pytest.approx(longest)
    outbox.accept(outbox.take(3), [], 3)
    world.pods(f"a/s{count - 1}", map(address, range(1000)))
    assert outbox.next_due() == pytest.approx(3.05)  # the others have gone quiet


@pytest.mark.parametrize(("goal", "lasts"), [(LeaseGoal.RENEW, True), (LeaseGoal.RELEASE, False)])
async def test_a_start_extends_the_lease_that_it_will_inherit(goal, lasts):
    nginx = nginx_with_a_post()
    await nginx.call("claim", {"writer": "the last", "lease_ms": 10_000, "confirmed_post": 2})
    plane = plane_for(nginx, lambda: goal)
    world_with([A], plane)
    async with running(plane.pusher.run()):
        await asyncio.sleep(25)
    assert bool(plane.nginx_state.lease_ms) == lasts
    assert nginx.writer == "the last"


async def test_an_edit_pushes_one_line_but_the_whole_table_after_a_lost_reply():
    nginx = nginx_with_a_post()
    plane, sent, push = plane_for(nginx, lambda: LeaseGoal.CLAIM), [], nginx.push
    world = world_with([A], plane)

    async def lose_the_second_reply(message, on_closed):
        reply = await push(message, on_closed)
        if fields := message.keys() & {"changes", "added_changes"}:
            sent.extend(fields)
            if len(sent) == 2:
                raise NginxError("unreachable", "no answer in time")
        return reply

    async with running(plane.pusher.run(), plane.follow_posts()):
        await asyncio.sleep(2)
        nginx.push = lose_the_second_reply
        for _ in range(3):
            world.edit(NAME)
            plane.pusher.push_rule_changes()
            await asyncio.sleep(1)
    assert sent == ["added_changes", "added_changes", "changes", "added_changes"]
    assert nginx.left.changes == world.snapshot.changes.text


async def test_a_pod_counts_as_in_use_until_nginx_has_the_entry_without_it():
    nginx = nginx_with_a_post()
    plane = plane_for(nginx, lambda: LeaseGoal.CLAIM)
    world = world_with([A], plane)
    async with running(plane.pusher.run(), plane.follow_posts()):
        await asyncio.sleep(2)
        world.edit(NAME)
        world.pods("a/dns", [endpoint(A, DRAINING), B])
        await asyncio.sleep(1)
        assert plane.in_use(NAME) == [f"{A}:1053"]
        world.pods("a/dns", [B])
        world.pods("b/other", [A])
        assert plane.in_use(NAME) == [f"{A}:1053"]
        found = await membership.examine(plane, NAME, {membership.pack(A)})
        assert found.uses[membership.pack(A)].membership is membership.Membership.STILL_IN_USE
        await asyncio.sleep(1)
        assert plane.in_use(NAME) == []
