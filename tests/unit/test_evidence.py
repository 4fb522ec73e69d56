"""What a post says about the controller, and what a read says about our watch."""

import pytest

from endpointsync.cluster.freshness import Freshness
from endpointsync.model.history import History, Verdict

LEVEL, LATE, NEWS = Verdict


def history_of(lists):
    history = History()
    history.posted(lists[0], 0)
    for each in lists:
        history.add(each, 0, 0)
    return history


@pytest.mark.parametrize(
    ("ours", "posts", "verdicts"),
    [
        ("abc", "bc", [LATE, LEVEL]),
        ("abcd", "cb", [LATE, NEWS]),
        ("ab", "ba", [LEVEL, NEWS]),
        ("ab", "x", [NEWS]),
        ("abcbd", "bcb", [LATE, LATE, LATE]),
        ("aba", "b", [NEWS]),
        ("abc", "xb", [NEWS, LATE]),
        ("ab", "a", [None]),
    ],
)
def test_a_post_is_late_only_if_it_is_further_along(ours, posts, verdicts):
    history = history_of(ours)
    assert [history.posted(each, 0) for each in posts] == verdicts


def test_a_controller_that_is_further_behind_than_we_remember_can_still_be_late():
    history = history_of([str(n) for n in range(1100)])
    assert [history.posted(each, 0) for each in ("5", "80", "90")] == [NEWS, LATE, LATE]
    history.posted("1099", 0)
    assert len(history.steps) == 32


def test_the_second_post_without_our_change_is_news_once():
    history = history_of("ab")
    assert [history.post_ended() for _ in range(4)] == [False, True, False, False]


@pytest.fixture
def fresh():
    freshness = Freshness(10)
    freshness.watch_opened(0)
    freshness.listed(0)
    return freshness


def test_an_open_watch_and_its_events_prove_nothing(fresh):
    fresh.delivered(7, 9)
    fresh.settle(11)
    assert fresh.is_fresh(9.9) and not fresh.is_fresh(11)


def test_a_probe_counts_once_the_watch_has_reached_it_or_stayed_quiet(fresh):
    fresh.probed(100, 20, 20)
    fresh.settle(20.9)
    assert not fresh.is_fresh(20.9)
    fresh.settle(21)
    assert fresh.is_fresh(21)
    fresh.probed(200, 40, 40)
    fresh.delivered(201, 40.1)
    assert fresh.is_fresh(40.1)


def test_a_backlog_is_not_fresh_until_its_end(fresh):
    fresh.probed(100, 20, 20)
    for position in range(1, 100):
        now = 20 + position / 20
        fresh.delivered(position, now)
        fresh.settle(now + 0.04)
        assert not fresh.is_fresh(now)
    fresh.delivered(100, 25)
    assert fresh.is_fresh(25)


def test_an_old_event_after_a_quiet_second_takes_the_proof_back(fresh):
    fresh.probed(100, 5, 5)
    fresh.settle(6)
    fresh.delivered(50, 8)
    assert (fresh.is_fresh(8), fresh.proven_at) == (False, 0)


def test_a_probe_counts_neither_without_a_watch_nor_over_a_gap_nor_from_before_a_doubt(fresh):
    fresh.probed(100, 1, 1)
    fresh.distrust("failed", 1.5)
    fresh.settle(2)
    assert not fresh.is_fresh(2)
    fresh.watch_closed()
    fresh.probed(100, 3, 3)
    fresh.settle(4)
    assert not fresh.is_fresh(4)
    fresh.watch_opened(4)
    fresh.found_gap(4)
    fresh.settle(5)
    fresh.listed(3.9)
    assert not fresh.is_fresh(5)
    fresh.listed(4)
    assert fresh.is_fresh(5)
