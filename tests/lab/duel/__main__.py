"""Plays seeded scenarios against a stock pod and ours. Exits 1 if ours loses any."""

import argparse
import collections
import itertools
import sys
from pathlib import Path

from tests import lab as lab_package
from tests.lab.duel.arena import CONTROLLERS, FAULTS, Arena
from tests.lab.duel.judge import account
from tests.lab.session import Lab

_SIDE_BY_SIDE = 32
# Half of the rounds of each controller, and of each fault.
_EJECT = ("true", "false", "true", "false", "false", "true", "false", "true")


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.duel", description=__doc__)
    parser.add_argument("--scenarios", type=int, choices=range(1, 5001), default=512, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="that of the first scenario")
    parser.add_argument("--controller", choices=CONTROLLERS, help="by default, each in turn")
    parser.add_argument("--fault", choices=["none", *filter(None, FAULTS)], help="likewise")
    parser.add_argument("--eject", choices=("true", "false"), help="likewise")
    parser.add_argument("--checkout", type=Path, help="another version to put on our side")
    return parser.parse_args()


def main():
    options = _options()
    lab_package.enter()
    faults = [options.fault.replace("none", "")] if options.fault else FAULTS
    conditions = itertools.product(
        faults, [options.controller] if options.controller else CONTROLLERS
    )
    seeds = range(options.seed, options.seed + options.scenarios)
    batches = [seeds[at : at + _SIDE_BY_SIDE] for at in range(0, len(seeds), _SIDE_BY_SIDE)]
    tally, lost, longest = collections.Counter(), 0, 0
    with Lab() as lab, Arena(lab, options.checkout and options.checkout.absolute()) as arena:
        ejecting = itertools.cycle([options.eject] if options.eject else _EJECT)
        rounds = zip(batches, itertools.cycle(conditions), ejecting, strict=False)
        for batch, (fault, controller), eject in rounds:
            print(
                f"seeds {batch[0]} to {batch[-1]}: {controller}, {fault or 'no fault'}, {eject=!s}"
            )
            for scenario, verdict in arena.round(batch, controller, fault, eject == "true"):
                tally += verdict.tally
                longest = max(longest, verdict.longest_blind)
                if verdict.lost:
                    lost += 1
                    print(f"LOST {scenario.seed} {scenario.annotations}")
                    print(account(scenario.stage, verdict), flush=True)
        errors = [line for line in arena.sidecar.logs() if line["level"] == "error"]
        errors += arena.ours.complaints()
    print(f"\n{lab_package.describe()}\n{lost} of {len(seeds)} scenarios lost")
    for what, count in sorted(tally.items()):
        print(f"{count:>9,}  {what}")
    print(
        f"While blind, we were worse than stock for {longest:.1f} s at the most", *errors, sep="\n"
    )
    return 1 if lost or errors else 0


sys.exit(main())
