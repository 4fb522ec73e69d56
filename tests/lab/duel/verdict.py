"""Judges the rounds of a run, and prints what was lost and why."""

import collections

from tests.lab.duel import totals
from tests.lab.duel.judge import OVER_BUDGET, WAIT_HURTS, Judge, has_failed
from tests.lab.duel.record import CONTROL, STOCK

_WORST_SHOWN = 5


class Verdict:
    def __init__(self):
        self.judges, self.samples, self.errors = [], [], []
        self.sides = []
        self.losses = collections.defaultdict(list)  # for each side, an account of each

    def add(self, round):
        """Judges the scenarios of one round. Returns the accounts of those that were lost."""
        self.sides, accounts = list(round.posts), []
        self.errors += round.errors
        for played in round.scenarios:
            self.judges.append(judge := Judge(played, round))
            self.samples += totals.samples(judge)
            for side in self.ours:
                if offences := judge.offences(side):
                    heading = f"LOST {played.seed} by {side} {played.annotations}"
                    accounts.append(f"{heading}\n{judge.account(side, offences)}")
                    self.losses[side].append(accounts[-1])
        return accounts

    @property
    def ours(self):
        return [side for side in self.sides if side not in (STOCK, CONTROL)]

    def conclude(self):
        """Prints the sums and each side's result. Returns whether ours has passed."""
        comparisons = totals.compare(self.samples, self.sides)
        print(*self.errors, sep="\n")
        print(f"{'':<40}", *(f"{heading:>10}" for heading in (*self.sides, "least p")))
        for each in filter(lambda each: any(each.sums.values()), comparisons):
            figures = (f"{figure:>10,}" for figure in each.sums.values())
            least = f"{min(each.p_values.values()):>10.4f}"
            lost = f"LOST by {', '.join(each.losers)}" * bool(each.losers)
            print(f"{each.controller:<6}{each.play:<26}{each.measure:<8}", *figures, least, lost)
        for each in comparisons:
            for side in each.losers:
                self._print_worst(each, side)
        print(f"\nEach pod got {sum(len(each.requests) for each in self.judges):,} requests.")
        for side in self.sides:
            print(self._summary(side, sum(side in each.losers for each in comparisons)))
        return not (self.errors or any(self.losses.values()) or any(c.losers for c in comparisons))

    def _print_worst(self, comparison, side):
        controller, play, measure = comparison[:3]
        excess = collections.Counter()
        for each in self.samples:
            if each.controller == controller and play in (each.play, totals.ALL_PLAYS):
                excess[each.seed] += each.counts[side, measure] - each.counts[STOCK, measure]
        worst = dict(excess.most_common(_WORST_SHOWN))
        print(f"\n{controller} {play} {measure}: {side} over stock, by seed: {worst}")
        judge = next(
            each
            for each in self.judges
            if each.played.seed == next(iter(worst)) and totals.speed(each.round) == controller
        )
        print(judge.played.annotations)
        print(judge.account(side, [e for e in totals.events(judge, side) if e[1] == measure]))

    def _summary(self, side, sums_lost):
        requests = [(judge, request) for judge in self.judges for request in judge.requests]
        text = f"{side} failed {sum(has_failed(each.answers[side]) for _, each in requests):,}"
        if side not in self.ours:
            return text
        owed = sum(judge.is_owed(request, side) for judge, request in requests)
        retries = sum(j.is_canary_retry(r, side) and j.is_private(r, side) for j, r in requests)
        stale, waiting = (
            max(0, *(judge.seconds_over_stock(side, offence) for judge in self.judges))
            for offence in (OVER_BUDGET, WAIT_HURTS)
        )
        return (
            f"{text}, and lost {len(self.losses[side])} of {len(self.judges)} scenarios and"
            f" {sums_lost} sums.\n    Answers owed: {owed:,}. Canary retries that reached a private"
            f" pod: {retries}.\n    Most of a budget: {stale:.1f} s while stale, and"
            f" {waiting:.1f} s while rules loaded."
        )
