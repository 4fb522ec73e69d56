"""Where chance decides, ours may exceed stock only by what two stock pods differ by.

Each play of each scenario gives a count for every pod. The differences between the two stock pods
measure the chance in the sum of those counts.
"""

import collections
import math
import statistics
from typing import NamedTuple

from tests.lab.duel.judge import CONTROL, STOCK, has_failed

MEASURES = FAILED, SLOW, MOVED, PRIVATE = "failed", "slow", "moved", "private"
ALL_PLAYS = "all"
_SLOW_SECONDS = 1
_DEVIATIONS = 3  # some 200 sums are compared in a run


class Sample(NamedTuple):
    seed: int
    play: str
    counts: collections.Counter  # by side and measure
    too_soon: int  # pods that were ready before they worked. Promise 7 allows a request for each.


class Comparison(NamedTuple):
    play: str
    measure: str
    sums: dict  # by side
    allowed: float

    @property
    def losers(self):
        ours = self.sums.keys() - {STOCK, CONTROL}
        return sorted(side for side in ours if self.sums[side] > self.allowed)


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


def events(judge, side, has_sessions):
    for request in filter(judge.is_comparable, judge.requests):
        if has_failed(request.answers[side]):
            yield request, FAILED
        elif not any(map(has_failed, request.answers.values())):  # a failure may well be quick
            yield from [(request, SLOW)] * (request.answers[side].seconds > _SLOW_SECONDS)
    yield from ((r, PRIVATE) for r in judge.requests if judge.is_private(r, side))
    yield from ((request, MOVED) for request in _moves(judge, side) if has_sessions)


def samples(seed, judge, has_sessions):
    """One for each play. The requests of a blind time have the judge's budget instead."""
    truth = judge.truth
    counts = {play: collections.Counter() for _, play in truth.plays}
    for side in judge.requests[0].answers:
        for request, measure in events(judge, side, has_sessions):
            counts[truth.play_at(request.began)][side, measure] += not judge.is_blind(request)
    too_soon = collections.Counter(
        truth.play_at(pod.born_at)
        for pod in truth.pods
        if pod.too_soon and not judge.conditions.blind.touch(pod.born_at, pod.born_at)
    )
    return [Sample(seed, play, each, too_soon[play]) for play, each in counts.items()]


def _compare(play, measure, sides, chosen):
    sums = {side: sum(each.counts[side, measure] for each in chosen) for side in sides}
    differences = (each.counts[STOCK, measure] - each.counts[CONTROL, measure] for each in chosen)
    allowed = statistics.mean((sums[STOCK], sums[CONTROL])) + _DEVIATIONS * math.hypot(*differences)
    trials = sum(each.too_soon for each in chosen) if measure == FAILED else 0
    return Comparison(play, measure, sums, allowed + trials)


def compare(all_samples, sides):
    plays = [*sorted({each.play for each in all_samples}), ALL_PLAYS]
    return [
        _compare(play, measure, sides, [s for s in all_samples if play in (s.play, ALL_PLAYS)])
        for play in plays
        for measure in MEASURES
    ]
