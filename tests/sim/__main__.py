"""Checks promises 2 to 7 after each step of seeded simulations. Exits 1 if any is broken."""

import argparse
import collections
import logging
import multiprocessing
import os
import sys

from tests.sim.world import play

_MOST_SHOWN = 3


def _outcome(seed):
    world, error = play(seed)
    return seed, error and "\n".join(world.steps), world.promises.checked


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--seeds", type=int, choices=range(1, 1_000_001), default=300, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--steps", action="store_true", help="print those of the first seed alone")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of the sidecar's sets
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    logging.disable()
    if options.steps:
        world, error = play(options.seed)
        print(*world.steps, sep="\n")
        return bool(error)
    checked, failed = collections.Counter(), []
    with multiprocessing.get_context("fork").Pool() as pool:
        seeds = range(options.seed, options.seed + options.seeds)
        for seed, steps, counts in pool.imap(_outcome, seeds, 20):
            checked += counts
            if steps:
                failed.append(seed)
                shown = steps if len(failed) <= _MOST_SHOWN else steps.rpartition("\n")[2]
                print(f"SEED {seed}\n{shown}", flush=True)
    print("Checks of each promise:", dict(sorted(checked.items())))
    print(f"{len(failed)} of {options.seeds} seeds broke one")
    return bool(failed)


sys.exit(main())
