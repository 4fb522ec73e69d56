"""A short duel. `python -m tests.lab.duel` plays a long one."""

import collections

import pytest

from tests.lab.duel.arena import Arena
from tests.lab.duel.judge import account


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("first", "fault", "eject"), [(0, None, True), (12, "refused", False)])
def test_no_scenario_is_lost_to_stock(lab, first, fault, eject):
    with Arena(lab) as arena:
        results = arena.round(range(first, first + 12), "late", fault, eject)
        assert not arena.ours.complaints()
    if lost := [account(each.stage, verdict) for each, verdict in results if verdict.lost]:
        pytest.fail("\n\n".join(lost))
    tally = sum((verdict.tally for _, verdict in results), collections.Counter())
    assert tally["stock failed"] > 0 and tally["requests"] > 2 * tally["stock failed"]
