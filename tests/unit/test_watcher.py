"""The whole engine on a fake clock: how often it asks, how long it waits, and when it yields."""

import asyncio
import gc
import itertools
import time

import pytest

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.events import Event
from endpointsync.model.objects import Kind
from endpointsync.runtime import memory
from tests.lab.apps import UNREADY, A, B, C, address, endpoint, slice_body
from tests.unit.clock import running
from tests.unit.rig import WEB, Rig


@pytest.fixture
def rig(monkeypatch, tmp_path):
    return Rig(monkeypatch, tmp_path)


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def is_searched_for_cycles(thing):
    return any(each is thing for each in gc.get_objects())


async def test_the_collector_leaves_the_cache_alone_until_the_engine_has_gone(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        service = rig.engine.cache.service("a/web")
        assert rig.held == A and gc.isenabled() and not is_searched_for_cycles(service)
    with memory.loading():
        assert is_searched_for_cycles(service)


async def test_the_collector_comes_back_if_a_start_never_ends(rig):
    rig.fail(ApiError("HTTP 500", 500), "list")
    async with running(rig.engine.run()):
        await asyncio.sleep(1)
        assert not gc.isenabled()
        await asyncio.sleep(30)
        assert gc.isenabled()


async def test_an_idle_replica_stays_fresh_within_its_budget(rig):
    hours = 2
    async with running(rig.engine.run()):
        for _ in range(hours * 360):
            await asyncio.sleep(10)
            assert not rig.engine.stale and rig.held == A
    watches = sum(verb == "watch" for _, verb, _ in rig.server.requests)
    assert watches * 24 / hours <= 1000 / 2  # each may take two requests, if WebSocket is refused
    assert len(rig.server.requests) / (hours * 60) < 30


@pytest.mark.parametrize("error", [None, ApiError("HTTP 429", 429)], ids=["hangs", "429"])
async def test_an_unexplained_post_wins_after_two_seconds_if_no_read_answers(rig, error):
    async with running(rig.engine.run()):
        await asyncio.sleep(1.5)
        rig.fail(error, "read", "check", "list")
        watches = len(rig.server.times("watch"))
        rig.move(B, deliver=False)
        rig.post(B)
        await asyncio.sleep(1.9)
        assert rig.held == A
        await asyncio.sleep(0.2)
        assert rig.held is None and rig.engine.stale
        assert len(rig.server.times("watch")) > watches
        rig.fail(None)
        await asyncio.sleep(25)
        assert rig.held == B and not rig.engine.stale


async def test_an_entry_outlasts_the_post_that_ends_it_until_workers_have_polled(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(1.5)
        rig.nginx.post([{"name": WEB}])
        while rig.engine.planes[0].snapshot.entry(WEB):
            await asyncio.sleep(0.01)
        await asyncio.sleep(1.1)
        assert rig.held == A
        await asyncio.sleep(0.2)
        assert rig.held is None


async def test_an_unexplained_post_that_a_read_verifies_changes_nothing(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.post(C)
        for _ in range(100):
            await asyncio.sleep(0.1)
            assert rig.held == A and not rig.engine.stale
    assert rig.server.times("read")


async def test_even_a_post_with_an_earlier_list_of_ours_needs_a_read(rig):
    rig.configure(lease_seconds=60)  # so that nothing is read without a cause
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.move(endpoint(A, UNREADY))
        rig.move(C)
        rig.post()
        await asyncio.sleep(3.3)
        assert rig.held == C
        rig.fail(ApiError("down"), "read")
        rig.post()
        await asyncio.sleep(3.3)
        assert rig.held is None


async def test_a_change_that_is_undone_behind_a_mute_watch_is_found_without_a_post(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.move(B)
        rig.move(A, deliver=False)
        await asyncio.sleep(0.1)
        assert rig.held == B
        await asyncio.sleep(rig.settings.lease_seconds)
        assert rig.held == A


async def test_lists_are_held_without_the_api_server_for_max_stale_seconds(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.fail(ApiError("down"), "read", "check", "list", "watch")
        rig.server.cut(ApiError("cut"))
        await asyncio.sleep(55)
        assert rig.held == A
        await asyncio.sleep(6)
        assert rig.held is None
        rig.move(B, deliver=False)
        rig.fail(None)
        await asyncio.sleep(10)
        assert rig.held == B and len(rig.server.times("list")) == 2


@pytest.mark.parametrize(("before", "after"), [(300, 10), (300, 2), (2, 300)])
async def test_a_new_lease_time_makes_nothing_stale(rig, before, after):
    rig.configure(lease_seconds=before)
    async with running(rig.engine.run()):
        await asyncio.sleep(140)
        rig.configure(lease_seconds=after)
        for _ in range(300):
            assert not rig.engine.stale and rig.held == A
            await asyncio.sleep(0.1)
    assert rig.nginx.routes.count("claim") == 1


@pytest.mark.parametrize("retry_after", [0, 20])
async def test_refusals_are_backed_off_from(rig, retry_after):
    async with running(rig.engine.run()):
        await asyncio.sleep(10)
        rig.fail(ApiError("refused", 429, retry_after), "watch", "check")
        rig.server.cut(ApiError("cut"))
        await asyncio.sleep(120)
    for verb in ("watch", "check"):
        assert min(gaps(rig.server.times(verb))[-4:]) >= max(retry_after, 3.75)


async def test_watches_that_end_at_once_prove_nothing_and_slow_down(rig):
    async with running(rig.engine.run()):
        rig.server.lifetime = 0.01
        await asyncio.sleep(30)
        assert rig.engine.watchers[Kind.SLICE].fresh_as_of in rig.server.times("list")
        rig.fail(None, "list")
        await asyncio.sleep(10)
        assert rig.engine.stale and "ended it early" in rig.engine.watchers[Kind.SLICE].error
    assert gaps(rig.server.times("watch"))[-1] >= 3.75


async def test_watches_that_expire_at_once_do_not_cause_a_storm_of_lists(rig):
    async with running(rig.engine.run()):
        rig.fail(ApiError("too old", 410), "watch")
        await asyncio.sleep(60)
    assert 2 < len(rig.server.times("list")) < 25


async def test_a_cluster_that_is_restored_to_an_earlier_state_is_listed_again(rig):
    rig.server.revision = 1000
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.server.revision = 10
        rig.move(B, deliver=False)
        await asyncio.sleep(7)
        assert rig.held == B
        rig.move(C)
        await asyncio.sleep(0.1)
        assert rig.held == C


@pytest.mark.parametrize("has_pending_change", [False, True])
async def test_the_pushed_version_goes_back_with_the_cluster(rig, has_pending_change):
    """A change that is in the table keeps the pushed resource version at its own version, until it
    is dropped."""
    rig.server.revision = 100_000
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        if has_pending_change:
            rig.annotate({"whitelist-source-range": "192.0.2.0/24"})
        await asyncio.sleep(5)
        assert rig.nginx.left.resource_version >= 100_000
        rig.server.revision = 10
        await asyncio.sleep(30)
        for pods in ([A, B], [A], [A, B], [A]):
            rig.post(*pods)
            await asyncio.sleep(5)
        await asyncio.sleep(rig.settings.drain_seconds + 30)
        assert rig.nginx.left.resource_version <= rig.server.revision < 100_000


async def test_a_version_that_is_a_second_old_is_no_restore(rig):
    """As kine gives it for an empty result, behind two API servers."""
    revisions = []

    async def get(*_, **__):
        old = max(revision for at, revision in revisions if at <= time.monotonic() - 1)
        return {"metadata": {"resourceVersion": str(old)}}, 0

    rig.server.get = get
    async with running(rig.engine.run()):
        for number in range(300):
            revisions.append((time.monotonic(), rig.server.revision))
            rig.move(address(number))
            await asyncio.sleep(0.1)
            assert number < 5 or not rig.engine.stale
    assert len(rig.server.times("list")) == 1


async def test_an_api_server_that_answers_late_gets_no_new_lease(rig):
    async def slowly(_):
        await asyncio.sleep(7)

    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.server.fault = slowly
        rig.post(B)
        await asyncio.sleep(2.1)
        rig.post(A)  # so the lists agree, and only the lateness is against us
        await asyncio.sleep(10)
        claims = rig.nginx.routes.count("claim")
        await asyncio.sleep(130)
        assert rig.nginx.routes.count("claim") == claims and rig.held is None
        rig.fail(None)
        await asyncio.sleep(20)
        assert rig.held == A


async def test_the_watch_of_ingresses_is_replaced_after_we_have_been_stale(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.fail(None, "check", "list")
        await asyncio.sleep(20)
        assert len(rig.server.times("watch", Kind.INGRESS)) > 1 and rig.engine.rules.error
        rig.fail(None)
        await asyncio.sleep(60)
        assert len(rig.server.watches) == 3 and not rig.engine.changes.pending


async def test_a_distrusted_watch_passes_no_check_and_its_backlog_is_listed(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.fail(ApiError("HTTP 429", 429), "check", "watch")
        rig.move(B, deliver=False)
        await asyncio.sleep(70)
        rig.fail(ApiError("HTTP 429", 429), "watch")
        await asyncio.sleep(30)
        assert rig.engine.stale and rig.held is None
        rig.fail(None)
        await asyncio.sleep(15)
        assert rig.held == B


async def test_a_straggling_event_does_not_fail_a_check_but_a_lagging_watch_is_replaced(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(1)
        for lag, watches in ((0.5, 1), (2.5, 2)):
            rig.move(B, deliver=False)
            probes = len(rig.server.times("check"))
            event = Event("MODIFIED", rig.server.objects[Kind.SLICE]["web-1"])
            rig.server.revision += 1
            while len(rig.server.times("check")) == probes:
                await asyncio.sleep(0.01)
            probed_at = rig.server.times("check")[-1]
            await asyncio.sleep(lag)
            (watch,) = [each for each in rig.server.watches if each.kind is Kind.SLICE]
            watch.queue.put_nowait(event)
            await asyncio.sleep(1.2)
            assert len(rig.server.times("watch")) == watches
            assert lag > 1 or rig.engine.watchers[Kind.SLICE].fresh_as_of == probed_at


async def churn(server, every, lag=0):
    """Keeps changing a slice that no backend uses, so that no spot check reads it."""
    while True:
        raw = server.write(Kind.SLICE, slice_body("a", "none", "none-1", [], []), deliver=False)
        asyncio.get_running_loop().call_later(lag, server.deliver, Kind.SLICE, raw)
        await asyncio.sleep(every)


async def test_a_watch_that_stays_behind_loses_the_lease(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        async with running(churn(rig.server, every=0.2, lag=20)):
            await asyncio.sleep(30)
            assert rig.held == A
            await asyncio.sleep(rig.settings.max_stale_seconds)
            assert rig.held is None


async def test_the_pauses_between_late_events_do_not_keep_the_lease(rig):
    """With an event every 1.7 s, each new watch is quiet for long enough to pass a check. The next
    event must take that check back, or the lease would never end."""
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        async with running(churn(rig.server, every=1.7, lag=20)):
            await asyncio.sleep(400)
    assert "release" in rig.nginx.routes


async def test_a_watch_that_cannot_be_replaced_passes_checks_with_its_events(rig):
    watcher = rig.engine.watchers[Kind.SLICE]
    async with running(rig.engine.run(), churn(rig.server, every=3)):
        await asyncio.sleep(2)
        rig.fail(ApiError("HTTP 429", 429), "watch")
        watcher.distrust("a read has failed")
        await asyncio.sleep(5)
        for _ in range(100):
            await asyncio.sleep(1)
            assert watcher.is_current


async def test_no_check_passes_without_a_watch(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.fail(None, "watch")
        rig.server.cut(ApiError("cut"))
        await asyncio.sleep(30)
        assert len(rig.server.times("check")) > 3
        assert rig.engine.watchers[Kind.SLICE].fresh_as_of in rig.server.times("list")


async def test_a_replaced_watch_is_fresh_after_its_own_quiet_second(rig):
    async def open_slowly(verb):
        await asyncio.sleep(0.5 if verb == "watch" else 0)

    watcher = rig.engine.watchers[Kind.SLICE]
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.server.fault = open_slowly
        watcher.distrust("a read has failed")
        await asyncio.sleep(1.4)
        assert not watcher.is_current
        await asyncio.sleep(0.3)
        assert watcher.is_current


async def test_a_busy_cluster_gets_no_more_checks_than_two_in_a_lease(rig):
    async with running(rig.engine.run(), churn(rig.server, every=0.05)):
        await asyncio.sleep(30)
    assert min(gaps(rig.server.times("check"))) >= rig.settings.lease_seconds / 2


async def test_websockets_that_are_cut_at_once_give_way_to_plain_watches(rig):
    async with running(rig.engine.run()):
        for _ in range(3):
            await asyncio.sleep(6)
            assert all(each.websocket for each in rig.server.watches)
            rig.server.cut(ApiError("cut"))
        await asyncio.sleep(6)
        assert [each.websocket for each in rig.server.watches] == [False] * 3


async def test_a_lasting_difference_is_not_read_for_ever(rig):
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        rig.move(B)
        await asyncio.sleep(440)
    assert 250 < max(rig.server.times("read")) - min(rig.server.times("read")) < 305


async def test_the_audit_spreads_its_pages(rig):
    for number in range(999):
        rig.server.write(Kind.SLICE, slice_body("a", "none", f"none-{number}", [], []))
    async with running(rig.engine.run()):
        await asyncio.sleep(890)
    audited = rig.server.times("list")[10:]
    assert len(audited) == 10 and min(gaps(audited)) >= 120 / 10 * 0.75
