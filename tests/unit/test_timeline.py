"""The account of the controller's lag, and the bounds of what is written down."""

import asyncio
import logging
import random
import tracemalloc

import pytest

from endpointsync.model.steps import BackendSummary, Step
from endpointsync.observe import history_item, journal, lag, log_limit
from endpointsync.observe.ledger import Ledger, Sums
from endpointsync.observe.timeline import History, Timeline
from tests.lab.apps import A, B, C, D, address, endpoint
from tests.unit.clock import running
from tests.unit.world import SPEC, World

NAME = "a-web-53"


class Told(Timeline):
    def __init__(self):
        super().__init__(History.beginning(0))
        self.resume("http", "")
        self.visible = []

    def on_step(self, step):
        self.visible += [step] * step.is_visible
        self.take("http", step, True)

    @property
    def account(self):
        asyncio.run(self.catch_up())
        return self.lag("http")

    @property
    def samples(self):
        asyncio.run(self.catch_up())
        return self.history.enforce.between(-1, 1).lags.total()


def describe(step):
    return history_item.describe(step, is_enforced=True)


def told_world():
    world, told = World(), Told()
    world.service("a/web", SPEC)
    world.pods("a/web", [A])
    world.post(NAME, SPEC, A)
    world.snapshot.end_post()
    world.on_step = told.on_step
    return world, told


def step(service, number, at=0):
    before, after = (BackendSummary(f"{address(n)}:80") for n in (number, number + 1))
    return Step(service.replace("/", "-") + "-80", service, at, before, after, None, None, False)


def test_a_late_post_settles_the_changes_up_to_its_own():
    world, told = told_world()
    for pod in (B, C, D):
        world.pods("a/web", [pod])
    world.post(NAME, SPEC, C)
    assert (told.samples, told.account.unposted) == (2, 1)
    world.post(NAME, SPEC, D)
    assert (told.samples, told.account.behind) == (3, {})


def test_a_change_that_is_undone_needs_no_post():
    world, told = told_world()
    world.pods("a/web", [B])
    world.pods("a/web", [A])
    assert (told.samples, told.account.behind) == (2, {})
    world.post(NAME, SPEC, B)  # it was under way after all
    assert (told.samples, list(told.account.behind)) == (2, [NAME])


def test_a_stuck_controller_loses_no_sample_and_takes_bounded_memory():
    world, told = told_world()
    for number in range(lag.MOST_AWAITED + 50):
        world.pods("a/web", [address(number)])
    assert (told.samples, told.account.unposted) == (50, lag.MOST_AWAITED)


@pytest.mark.parametrize("name", ["two words", "line\nbreak", "x" * 300])
def test_a_pod_name_that_is_none_spoils_no_other_field(name):
    world, told = told_world()
    world.pods("a/web", [endpoint(B) | {"targetRef": {"name": name}}])
    assert history_item.pods(describe(told.visible[0]).came) == [(f"{B}:1053", "-", "-", "ready")]


def test_a_large_change_names_some_pods_and_counts_the_rest():
    world, told = told_world()
    world.pods("a/web", [address(number) for number in range(300)])
    described = describe(told.visible[0])
    assert len(history_item.pods(described.came)) + described.unnamed == described.size == 300


def test_a_busy_service_erases_only_its_own_history(monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 1_000_000)
    tracemalloc.start()
    kept = journal.Journal(0)
    kept.add("a/quiet", describe(step("a/quiet", 0)))
    for number in range(5000):
        kept.add("a/busy", describe(step("a/busy", number, at=number + 1)))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 1_000_000
    times = [(service, each.at) for service, each in kept.since(0)]
    assert times[0] == ("a/quiet", 0) and times[-1] == ("a/busy", 5000)
    assert kept.cuts(0) == {"a/busy": times[1][1] - 1}


def test_very_many_services_push_out_the_oldest_and_the_journal_says_so(monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 200_000)
    kept = journal.Journal(0)
    for number in range(2000):
        kept.add(f"a/s{number}", describe(step(f"a/s{number}", 0, at=number)))
    times = [each.at for _, each in kept.since(0)]
    assert len(times) < 400 and times == list(range(kept.complete_since + 1, 2000))


def test_the_ledger_keeps_exact_sums_for_days_and_recent_seconds_apart():
    ledger, end = Ledger(0), 3 * 86400
    for now in range(0, end, 20):
        ledger.add(f"a/s{now % 1000}", Sums(changes=1), now)
        ledger.add("a/worst", Sums(failed=1, sent=2), now)
        ledger.add_lags("a/worst", [1, 2, 100 if now % 400 == 0 else 3], now)
    whole = ledger.between(0, end)
    assert (whole.total.changes, whole.total.sent) == (end // 20, end // 10)
    assert whole.most_affected(1)["a/worst"].failed == end // 20
    assert [whole.lag(0.5), whole.lag(0.99)] == pytest.approx([2, 100], rel=0.02)
    assert ledger.between(end - 50, end).total.changes == 2
    assert sum(map(len, ledger.tiers)) < 320


async def test_the_log_is_limited_for_each_service_and_counts_what_it_drops(caplog):
    caplog.set_level(logging.INFO, "endpointsync")
    timeline, now = Timeline(History.beginning(0)), asyncio.get_running_loop().time()
    async with running(timeline.run()):
        for number in range(log_limit.MOST_LINES_EACH + 7):
            timeline.take("http", step("a/busy", number, now), True)
        timeline.take("http", step("a/quiet", 0, now), True)
        await asyncio.sleep(log_limit.WINDOW_SECONDS + 1)
    *lines, last = (record.fields for record in caplog.records)
    assert len(lines) == log_limit.MOST_LINES_EACH + 1 and lines[-1]["service"] == "a/quiet"
    assert last == {"count": 7, "most": {"a/busy": 7}}


def test_the_lag_of_many_backends_is_bounded_as_a_whole(monkeypatch):
    monkeypatch.setattr(lag, "MOST_IN_ALL", 100)
    account, samples = lag.Lag(), 0
    for number in range(1000):
        samples += len(account.note(f"b{number % 10}", "a/web", number, True, number))
    assert (samples, account.unposted, account.since("b0")) == (900, 100, 0)


def test_a_controller_that_still_has_a_deleted_service_is_behind():
    world, told = told_world()
    world.service("a/web", None)
    assert list(told.account.behind) == [NAME]
    world.pods("a/web", [endpoint(A, {"ready": False})])
    assert history_item.pods(describe(told.visible[-1]).went)[0].reason == "not ready"
    world.post(NAME, {})
    assert (told.samples, told.account.behind) == (1, {})


def test_a_pod_that_leaves_a_kept_list_for_its_reused_address_says_so():
    world, told = told_world()
    world.service("a/web", None)
    world.pods("a/neighbour", [A])
    assert (
        history_item.pods(describe(told.visible[-1]).went)[0].reason
        == "reused or not ready elsewhere"
    )


def test_a_busy_service_spares_many_quiet_ones(monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 200_000)
    kept = journal.Journal(0)
    for number in range(200):
        kept.add(f"a/s{number}", describe(step(f"a/s{number}", 0)))
    for number in range(2000):
        kept.add("a/busy", describe(step("a/busy", number, at=1)))
    assert sum(service != "a/busy" for service, _ in kept.since(0)) == 200


def test_time_that_nobody_saw_does_not_count_as_empty():
    kept, empty, full = journal.Journal(0), BackendSummary(""), BackendSummary(f"{A}:80")
    for at, before, after in ((1, full, empty), (2, empty, None), (9, None, full)):
        kept.add("a/web", describe(Step(NAME, "a/web", at, before, after, 0, 0, False)))
    assert [each.empty_for for _, each in kept.since(0)] == [None] * 3


def test_a_burst_of_large_changes_is_not_held_unwritten():
    timeline, listed = (
        Timeline(History.beginning(0)),
        " ".join(f"{address(n)}:80" for n in range(5000)),
    )
    for number in range(40):
        before, after = BackendSummary(listed), BackendSummary(f"{listed} {A}:80")
        timeline.take("http", Step(NAME, "a/web", number, before, after, None, None, False), True)
    assert len(list(timeline.history.journal.since(0))) > 20


@pytest.mark.parametrize("seed", range(3))
def test_the_peers_that_moved_are_found_anywhere_in_a_long_list(seed):
    draw = random.Random(seed)
    pool = [f"{'1' * n}.0.0.{m}:{'8' * n}" for n in (1, 2, 3) for m in range(100)]
    for _ in range(300):
        draw.shuffle(pool)
        before, start = pool[:250], draw.choice([0, 1, 100, 248, 249, 250])
        after = before.copy()
        after[start : start + draw.randrange(3)] = pool[250 : 250 + draw.randrange(3)]
        expected = sorted({*after} - {*before}), sorted({*before} - {*after})
        assert history_item.moved(" ".join(before), " ".join(after)) == expected


def test_a_list_that_we_have_skipped_settles_the_changes_from_before_the_last_post():
    account = lag.Lag()
    for number in range(10):
        account.note(NAME, "a/web", number, True, number)
    assert (account.posted(NAME, -1, 4.5), account.posted(NAME, -2, 10)) == ([], [0, 1, 2, 3, 4])
