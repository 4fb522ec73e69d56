"""A short duel. `python -m tests.lab.duel` plays a long one, and compares each kind of play."""

import pytest

from tests.lab.duel import totals
from tests.lab.duel.arena import Arena

pytestmark = pytest.mark.timeout(400)


def play_without_loss(lab, first, fault, side):
    """Twelve scenarios. Returns the requests that the judge has held us to."""
    with Arena(lab, [side]) as arena:
        results = arena.round(range(first, first + 12), "late", fault)
        assert not arena.errors()
    if losses := [account for each in results for account in each.losses.values()]:
        pytest.fail("\n\n".join(losses))
    if not fault:
        compared = totals.compare([s for each in results for s in each.samples], arena.sides)
        (failed,) = [each for each in compared if each[:2] == (totals.ALL_PLAYS, totals.FAILED)]
        assert failed.sums["stock"] > 0 and not failed.losers, failed
    return [r for each in results for r in each.judge.requests if each.judge.is_owed(r)]


@pytest.mark.parametrize(
    ("first", "fault", "side"), [(0, "", "ejecting"), (12, "refused", "least-busy")]
)
def test_no_scenario_is_lost(lab, first, fault, side):
    assert play_without_loss(lab, first, fault, side)


def test_we_serve_what_stock_fails(lab):
    """In three of these scenarios, every pod is replaced while the controllers stand still."""
    owed = play_without_loss(lab, 165, "", "ours")
    assert any(not request.answers["stock"].pod for request in owed)
