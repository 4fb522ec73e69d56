"""A short duel. `python -m tests.lab.duel` plays a long one, and compares each kind of play."""

import pytest

from tests.lab.duel import totals
from tests.lab.duel.arena import OURS, Arena, Seat
from tests.lab.duel.schedule import LATE, Plan
from tests.lab.duel.verdict import Verdict

pytestmark = pytest.mark.timeout(400)


def play_without_loss(lab, first, fault, side):
    """Twelve scenarios. Returns the requests that the judge has held us to."""
    with Arena(lab, {side: Seat(OURS[side])}) as arena:
        (played,) = arena.play([Plan(list(range(first, first + 12)), LATE, fault)])
        print(*arena.sidecars[side].logs(), sep="\n")  # a failure shows whether the lease ended
    assert not played.errors
    verdict = Verdict()
    if losses := verdict.add(played):
        pytest.fail("\n\n".join(losses))
    if fault == "none":
        # The test needs several rounds, so here each scenario counts as one.
        samples = [each._replace(play="any", round=each.seed) for each in verdict.samples]
        compared = totals.compare(samples, verdict.sides)
        (failed,) = [c for c in compared if (c.play, c.measure) == ("any", totals.FAILED)]
        assert failed.sums["stock"] > 0 and not failed.losers, failed
    return [r for judge in verdict.judges for r in judge.requests if judge.is_owed(r, side)]


@pytest.mark.parametrize(
    ("first", "fault", "side"), [(0, "none", "ejecting"), (12, "refused", "least-busy")]
)
def test_no_scenario_is_lost(lab, first, fault, side):
    assert play_without_loss(lab, first, fault, side)


def test_we_serve_what_stock_fails(lab):
    """In three of these scenarios, every pod is replaced while the controllers stand still."""
    owed = play_without_loss(lab, 165, "none", "ours")
    assert any(not request.answers["stock"].pod for request in owed)
