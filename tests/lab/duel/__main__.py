"""Plays seeded scenarios against two stock pods and ours. Exits 1 if ours loses any."""

import argparse
import collections
import itertools
import sys
from pathlib import Path

from tests import lab as lab_package
from tests.lab.duel import totals
from tests.lab.duel.arena import CONTROLLERS, OURS, Arena
from tests.lab.duel.faults import BLINDING, OPERATIONS
from tests.lab.duel.judge import STOCK, account, has_failed
from tests.lab.session import Lab

_SIDE_BY_SIDE = 16  # twice as many can saturate two cores, and then all requests are slow
# One for each round. Their number is odd, so the next pass gives each the other controller.
_FAULTS = (
    *("none", "none", "refused", "pause", "silent", "none", "shadow", "throttled", "deny list"),
    *("silent watches", "none", "slow", "restart", "allow list", "lapse"),
)
_WORST_SHOWN = 5


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.duel", description=__doc__)
    parser.add_argument("--scenarios", type=int, choices=range(1, 5001), default=512, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="that of the first scenario")
    parser.add_argument("--controller", choices=CONTROLLERS, help="by default, the seed decides")
    parser.add_argument("--fault", choices=["none", *BLINDING, *OPERATIONS], help="likewise")
    parser.add_argument(
        "--ours", nargs="+", choices=OURS, default=list(OURS), help="which pods play"
    )
    parser.add_argument("--eject", choices=("false", "true"), help="short for one of those")
    parser.add_argument("--checkout", type=Path, help="another version to put on our side")
    return parser.parse_args()


def _play(arena, options):
    seeds = range(options.seed, options.seed + options.scenarios)
    for number, batch in itertools.groupby(seeds, lambda seed: seed // _SIDE_BY_SIDE):
        controller = options.controller or CONTROLLERS[number % 2]
        fault, chosen = options.fault or _FAULTS[number % len(_FAULTS)], list(batch)
        print(f"seeds {chosen[0]} to {chosen[-1]}: {controller}, {fault}", flush=True)
        for result in arena.round(chosen, controller, fault.replace("none", "")):
            if result.losses:
                print(f"LOST {result.scenario.seed} {result.scenario.annotations}")
                print(next(iter(result.losses.values())), flush=True)
            yield result


def _print_worst(result, side, measure):
    events = totals.events(result.judge, side, has_sessions=True)
    print(result.scenario.annotations)
    print(account(result.scenario.stage.story, side, [e for e in events if e[1] == measure]))


def _print_comparisons(results, sides):
    """Returns whether ours has lost any."""
    samples = [sample for each in results for sample in each.samples]
    comparisons = totals.compare(samples, sides)
    print(f"{'':<34}", *(f"{heading:>10}" for heading in (*sides, "allowed")))
    for each in comparisons:
        if any(each.sums.values()):
            figures = (f"{figure:>10,.0f}" for figure in (*each.sums.values(), each.allowed))
            print(f"{each.play:<26}{each.measure:<8}", *figures, "LOST" * bool(each.losers))
        for side in each.losers:
            excess = collections.Counter()
            for s in (s for s in samples if each.play in (s.play, totals.ALL_PLAYS)):
                excess[s.seed] += s.counts[side, each.measure] - s.counts[STOCK, each.measure]
            print(f"    {side} over stock, by seed:", dict((+excess).most_common(_WORST_SHOWN)))
            worst = max(excess, key=excess.get)
            _print_worst(next(r for r in results if r.scenario.seed == worst), side, each.measure)
    return any(each.losers for each in comparisons)


def main():
    options = _options()
    lab_package.enter()
    ours = {"false": ["ours"], "true": ["ejecting"]}.get(options.eject, options.ours)
    checkout = options.checkout and options.checkout.absolute()
    with Lab() as lab, Arena(lab, ours, checkout) as arena:
        results, errors = list(_play(arena, options)), arena.errors()
    print(f"\n{lab_package.describe()}\n", *errors, sep="\n")
    has_lost = _print_comparisons(results, arena.sides)
    requests = [request for each in results for request in each.judge.requests]
    owed = sum(each.judge.is_owed(request) for each in results for request in each.judge.requests)
    print(f"\nOf {len(requests):,} requests to each pod, we owed an answer to {owed:,}.")
    for side in arena.sides:
        print(f"{side} failed {sum(has_failed(each.answers[side]) for each in requests):,}", end="")
        if side in arena.sidecars:
            lost = sum(side in each.losses for each in results)
            spent = max(0, *(each.judge.blind_seconds(side) for each in results))
            print(f", lost {lost} of {len(results)} scenarios", end="")
            print(f", and spent at most {spent:.1f} s of a budget", end="")
        print()
    return 1 if has_lost or errors or any(each.losses for each in results) else 0


sys.exit(main())
