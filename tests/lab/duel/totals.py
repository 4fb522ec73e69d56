"""Where chance decides, a permutation test says whether our pod does worse than the stock pods.

If our pod is no different from the two stock pods, then it is chance which of the three has got
which count. So the test shuffles the three many times, and sees how often chance alone gives a sum
that stands out as far as ours.

The requests of a scenario are not independent. Nor are the scenarios of a round, because a late
sync or a stall of one pod touches them all. So the test shuffles only whole rounds.

A play counts by how much a pod exceeds both others in it. So the requests that we save in one
scenario hide none that we lose in another. The square root of that is summed, which keeps one wild
scenario from drowning the rest. In the sum of all plays, a round counts as one play.

Some 200 sums are compared. Each shuffle therefore counts with the sum that stands out most in it,
which is Westfall and Young's correction ("max T").
"""

import collections
from typing import NamedTuple

import numpy as np
from scipy import stats

from tests.lab.duel.judge import has_failed
from tests.lab.duel.record import CONTROL, STOCK
from tests.lab.duel.schedule import SLOW as SLOW_CONTROLLER

MEASURES = FAILED, SLOW, MOVED, PRIVATE = "failed", "slow", "moved", "private"
ALL_PLAYS = "all"
LEVEL = 0.01  # the chance that a pod which is as good as stock loses any sum of a run
_SLOW_SECONDS = 1
_SHUFFLES = 9999


class Sample(NamedTuple):
    """One play of one scenario."""

    controller: str  # "slow" or "quick". Their counts differ so much that each has its own sums.
    round: int
    seed: int
    play: str
    counts: collections.Counter  # by side and measure
    too_soon: int  # pods that were ready before they worked. Promise 7 allows a request for each.


class Comparison(NamedTuple):
    controller: str
    play: str
    measure: str
    sums: dict  # by side
    p_values: dict  # for each side but the stock pods, corrected for the number of comparisons

    @property
    def losers(self):
        return [side for side, p_value in self.p_values.items() if p_value <= LEVEL]


def _moves(judge, side):
    """The requests at which a session has left a pod that still worked and was the Service's."""
    homes = {}
    for request in judge.requests:
        if request.session is not None and (pod := judge.pod(request, side)):
            home, span = homes.get(request.session, pod), (request.began, request.ended)
            homes[request.session] = pod
            is_fit = home.working.cover(*span) and judge.truth.is_selected(home, *span)
            if home is not pod and is_fit and home.terminating_at > request.ended:
                yield request


def events(judge, side):
    for request in judge.requests:
        answer = request.answers[side]
        if has_failed(answer):
            yield from [(request, FAILED)] * judge.is_comparable(request)
        elif answer.seconds > _SLOW_SECONDS and not any(map(has_failed, request.answers.values())):
            yield from [(request, SLOW)] * judge.is_comparable(request)  # a failure may be quick
    yield from ((r, PRIVATE) for r in judge.requests if judge.is_private(r, side))
    if judge.played.annotations.get("affinity-mode") == "persistent":
        yield from ((request, MOVED) for request in _moves(judge, side))


def speed(round):
    return "slow" if round.plan.controller == SLOW_CONTROLLER else "quick"


def samples(judge):
    """One for each play. While the watches are stale, the judge's budget applies instead."""
    truth = judge.truth
    counts = {play: collections.Counter() for _, play in truth.plays}
    # On an overloaded machine, a slow request tells nothing about the pod that has served it.
    measures = {*MEASURES} - {SLOW} if judge.round.is_overloaded() else MEASURES
    for side in judge.round.posts:
        for request, measure in events(judge, side):
            if measure in measures and not judge.is_stale(request):
                counts[truth.play_at(request.began)][side, measure] += 1
    too_soon = collections.Counter(
        truth.play_at(pod.born_at)
        for pod in truth.pods
        if pod.too_soon and not judge.conditions.stale.touch(pod.born_at, pod.born_at)
    )
    where = speed(judge.round), judge.round.plan.seeds[0]
    return [
        Sample(*where, judge.played.seed, play, each, too_soon[play])
        for play, each in counts.items()
    ]


def _harm(counts):
    """By how much each of three pods exceeds both others. The last index of `counts` is the pod."""
    worse_of_the_others = np.maximum(np.roll(counts, 1, axis=-1), np.roll(counts, 2, axis=-1))
    return np.sqrt(np.maximum(0, counts - worse_of_the_others))


def _p_values(harm):
    """`harm` is indexed by comparison, round and pod. Ours is the first of the three pods."""
    if harm.shape[1] < 2:  # SciPy needs two rounds, and one can show nothing anyway
        return np.ones(len(harm))
    excess = harm - harm.mean(axis=2, keepdims=True)
    spread = np.sqrt((excess**2).mean(axis=2).sum(axis=1))  # of a sum, under all shuffles
    scores = excess / np.where(spread, spread, 1)[:, None, None]

    def highest_score(in_our_seat, *_, axis):
        return sum((in_our_seat == pod) @ scores[:, :, pod].T for pod in range(3)).max(axis=axis)

    by_chance = stats.permutation_test(
        [np.full(harm.shape[1], pod) for pod in range(3)],
        highest_score,
        permutation_type="samples",
        vectorized=True,
        n_resamples=_SHUFFLES,
        alternative="greater",
        rng=0,
    ).null_distribution
    ours = scores[:, :, 0].sum(axis=1)
    return (by_chance >= ours[:, None] - 1e-9).mean(axis=1)


def _with_totals(all_samples):
    """These samples, and for each round one more that has the counts of all its plays."""
    totals = {}
    for each in all_samples:
        nothing = each._replace(play=ALL_PLAYS, counts=collections.Counter(), too_soon=0)
        total = totals.get((each.controller, each.round), nothing)
        total.counts.update(each.counts)
        totals[each.controller, each.round] = total._replace(
            too_soon=total.too_soon + each.too_soon
        )
    return [*all_samples, *totals.values()]


def compare(all_samples, sides):
    """One comparison for each controller, kind of play and measure."""
    cells = [(each, measure) for each in _with_totals(all_samples) for measure in MEASURES]
    keys, rows = _numbered([(each.controller, each.play, measure) for each, measure in cells])
    rounds, columns = _numbered([(each.controller, each.round) for each, _ in cells])
    counts = {side: np.array([each.counts[side, m] for each, m in cells]) for side in sides}
    allowed = np.array([each.too_soon * (measure == FAILED) for each, measure in cells])

    def p_values_of(side):
        three = np.stack([counts[side] - allowed, counts[STOCK], counts[CONTROL]], axis=-1)
        harm = np.zeros((len(keys), len(rounds), 3))
        np.add.at(harm, (rows, columns), _harm(three))
        return _p_values(harm)

    p_values = {side: p_values_of(side) for side in sides if side not in (STOCK, CONTROL)}
    return [
        Comparison(
            *key,
            {side: int(each[rows == row].sum()) for side, each in counts.items()},
            {side: each[row] for side, each in p_values.items()},
        )
        for row, key in enumerate(keys)
    ]


def _numbered(keys):
    """The distinct keys in order, and the position among them of each given one."""
    positions = {key: number for number, key in enumerate(sorted(set(keys)))}
    return list(positions), np.array([positions[key] for key in keys])
