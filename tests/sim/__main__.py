"""Checks promises 2 to 7 on the requests of seeded simulations. Exits 1 if any is broken."""

import argparse
import collections
import functools
import gc
import logging
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from tests.sim.habits import HABITS
from tests.sim.lua import Lua
from tests.sim.promises import CHECKS
from tests.sim.world import play


def _arguments():
    tables = {"checks": CHECKS, "habits": HABITS}
    epilog = "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name:<16}{text}" for name, text in table.items())])
        for title, table in tables.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m tests.sim",
        description=__doc__,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", type=int, choices=range(1, 1_000_001), default=300, metavar="N")
    add("--seed", type=int, default=0, help="the first")
    add("--steps", action="store_true", help="print those of the first seed alone")
    add("--checks", nargs="+", choices=CHECKS, default=list(CHECKS), metavar="CHECK")
    add("--habits", nargs="*", choices=HABITS, metavar="HABIT", help="in place of drawn ones")
    add("--show", type=int, default=1, metavar="N", help="print the steps of N broken seeds")
    add("--stop", action="store_true", help="at the first broken seed")
    add("--jobs", type=int, metavar="N", help="processes; one for each core by default")
    return parser.parse_args()


@functools.cache
def _lua(folder):
    lua = Lua(Path(tempfile.mkdtemp(dir=folder)))
    gc.freeze()  # or each collection searches all that has been imported
    return lua


def _outcome(folder, options, seed):
    """The causes and last lines by broken check, the steps up to the first, and the checks made."""
    world = play(seed, _lua(folder), options.habits)
    broken = {check: each for check, each in world.broken.items() if check in options.checks}
    steps = world.steps(max(each.steps for each in broken.values())) if broken else []
    failures = {check: (each.cause, steps[each.steps - 1]) for check, each in broken.items()}
    first = min((each.steps for each in broken.values()), default=0)
    return seed, failures, "\n".join(steps[:first]), world.promises.checked


def _report(options, checked, broken, causes):
    print(f"{'check':<14}{'made':>10}{'seeds broken':>14}")
    for check in options.checks:
        because = ", ".join(f"{cause} {n}" for cause, n in causes[check].most_common() if cause)
        print(f"{check:<14}{checked.get(check, ''):>10}{broken[check]:>14}  {because}".rstrip())


def _play_all(folder, options):
    checked, broken = collections.Counter(), collections.Counter()
    causes, played, failed = collections.defaultdict(collections.Counter), 0, 0
    seeds = range(options.seed, options.seed + options.seeds)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        outcomes = pool.imap(functools.partial(_outcome, folder, options), seeds, 5)
        for seed, failures, steps, counts in outcomes:
            played, failed, checked = played + 1, failed + bool(failures), checked + counts
            if failures and failed <= options.show:
                print(f"The steps of seed {seed}:\n{steps}")
            for check, (cause, line) in failures.items():
                broken[check] += 1
                causes[check][cause] += 1
                print(f"SEED {seed} {line.strip()}{cause and f' ({cause})'}", flush=True)
            if failures and options.stop:
                break
    _report(options, checked, broken, causes)
    print(f"{failed} of {played} seeds broke one")
    return bool(failed)


def main():
    options = _arguments()
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of the sidecar's sets
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    logging.disable()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # files there cost least
        if not options.steps:
            return _play_all(folder, options)
        world = play(options.seed, _lua(folder), options.habits)
        print(*world.steps(), sep="\n")
        return any(check in world.broken for check in options.checks)


sys.exit(main())
