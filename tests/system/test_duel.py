"""A short duel. `python -m tests.lab.duel` plays a long one, and compares each kind of play."""

import pytest

from tests.lab.duel import totals
from tests.lab.duel.arena import Arena


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("first", "fault", "side"), [(0, "", "ejecting"), (12, "refused", "least-busy")]
)
def test_no_scenario_is_lost(lab, first, fault, side):
    with Arena(lab, [side]) as arena:
        results = arena.round(range(first, first + 12), "late", fault)
        assert not arena.errors()
    if losses := [account for each in results for account in each.losses.values()]:
        pytest.fail("\n\n".join(losses))
    assert any(each.judge.is_owed(request) for each in results for request in each.judge.requests)
    if not fault:
        compared = totals.compare([s for each in results for s in each.samples], arena.sides)
        (failed,) = [each for each in compared if each[:2] == (totals.ALL_PLAYS, totals.FAILED)]
        assert failed.sums["stock"] > 0 and not failed.losers, failed
