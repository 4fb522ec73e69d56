"""What a read from the API server says about our watch."""

import pytest

from endpointsync.cluster.freshness import Freshness


@pytest.fixture
def fresh():
    freshness = Freshness(10)
    freshness.listed(0)
    return freshness


def test_an_open_watch_and_its_events_prove_nothing(fresh):
    fresh.delivered(7, 9)
    fresh.caught_up()
    assert fresh.is_fresh(9.9) and not fresh.is_fresh(11)


def test_a_check_counts_once_the_watch_has_reached_it_or_stayed_quiet(fresh):
    fresh.checked(100, 20, 20)
    assert not fresh.is_fresh(20.9)
    fresh.caught_up()
    assert fresh.is_fresh(21)
    fresh.checked(200, 40, 40)
    fresh.delivered(201, 40.1)
    assert fresh.is_fresh(40.1)


def test_a_backlog_is_not_fresh_until_its_end(fresh):
    fresh.checked(100, 20, 20)
    for resource_version in range(1, 100):
        now = 20 + resource_version / 20
        fresh.delivered(resource_version, now)
        if now > 21:
            fresh.caught_up()
        assert not fresh.is_fresh(now)
    fresh.delivered(100, 25)
    assert fresh.is_fresh(25)


def test_an_old_event_after_a_quiet_second_takes_the_check_back(fresh):
    fresh.checked(100, 5, 5)
    fresh.caught_up()
    assert fresh.fresh_as_of == 5
    fresh.delivered(50, 8)
    assert (fresh.is_fresh(8), fresh.fresh_as_of) == (False, 0)


def test_no_check_counts_over_missed_events_or_from_before_a_failure(fresh):
    fresh.checked(100, 1, 1)
    fresh.mark_stale("failed", 1.5)
    fresh.caught_up()
    assert not fresh.is_fresh(2)
    fresh.checked(100, 3, 3)
    fresh.note_missed_events(4)
    fresh.caught_up()
    fresh.listed(3.9)
    assert not fresh.is_fresh(5)
    fresh.listed(4)
    assert fresh.is_fresh(5)


@pytest.mark.parametrize("is_behind", [False, True])
def test_a_check_that_passes_during_a_long_list_counts_at_its_end(fresh, is_behind):
    fresh.note_missed_events(1)
    fresh.checked(100, 28, 28)
    fresh.caught_up()
    if is_behind:
        fresh.delivered(50, 29.5)
    assert not fresh.is_fresh(30)
    fresh.listed(1)
    assert (fresh.is_fresh(30), fresh.fresh_as_of) == ((False, 1) if is_behind else (True, 28))
