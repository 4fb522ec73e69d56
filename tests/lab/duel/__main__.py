"""Plays seeded scenarios against two stock pods and ours. Exits 1 if ours loses."""

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import lab as lab_package
from tests.lab.duel import record
from tests.lab.duel.arena import OURS, Arena, Seat
from tests.lab.duel.faults import OPERATIONS, SIDECAR_FAULTS
from tests.lab.duel.schedule import CONTROLLERS, HABITS, SLOW, plans
from tests.lab.duel.verdict import Verdict
from tests.lab.session import Lab

_SCENARIOS, _SLOW_SCENARIOS = 512, 208  # these take about equally long
_MOST_SEATS = 8  # the lab has ports for ten pods


def _extra_seat(text):
    name, _, what = text.partition("=")
    if what != "stock" and not Path(what, "endpointsync").is_dir():
        raise argparse.ArgumentTypeError(f"{text} is neither NAME=stock nor NAME=CHECKOUT")
    return name, None if what == "stock" else Seat({}, Path(what).absolute())


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.duel", description=__doc__)
    add = parser.add_argument
    add(
        "--scenarios",
        type=int,
        choices=range(1, 5001),
        metavar="N",
        help=f"by default {_SCENARIOS}, and {_SLOW_SCENARIOS} behind the slow controller",
    )
    add("--seed", type=int, default=0, help="that of the first scenario")
    add("--controller", nargs="+", choices=CONTROLLERS, default=CONTROLLERS, help="by default all")
    add(
        "--fault",
        choices=["none", *SIDECAR_FAULTS, *OPERATIONS],
        help="by default, the seed decides",
    )
    add("--habit", choices=HABITS, help="of the slow controller; likewise")
    add("--ours", nargs="*", choices=OURS, default=list(OURS), help="which pods play")
    add("--eject", choices=("false", "true"), help="short for one of those")
    add("--checkout", type=Path, help="another version to put into those pods")
    add(
        "--also",
        nargs="+",
        type=_extra_seat,
        default=[],
        metavar="NAME=WHAT",
        help="more pods to judge as ours: each has a checkout's directory, or the word stock",
    )
    add("--save", type=Path, metavar="DIR", help="keeps the rounds in this new directory")
    add("--judge", type=Path, metavar="DIR", help="judges saved rounds again, and plays none")
    add("--in-lab", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if SLOW in options.controller and not (lab_package.REAL_CONTROLLER or options.judge):
        parser.error("slow rounds need LAB_CONTROLLER=real; without it, use --controller free late")
    if not 0 < len(_seats(options)) <= _MOST_SEATS:
        parser.error(f"there is room for 1 to {_MOST_SEATS} pods beside the two stock pods")
    if options.judge and not record.saved_in(options.judge):
        parser.error(f"{options.judge} has no saved round")
    if options.save and options.save.exists() and not options.in_lab:
        parser.error(f"{options.save} exists already")
    return options


def _seats(options):
    names = {"false": ["ours"], "true": ["ejecting"]}.get(options.eject, options.ours)
    checkout = options.checkout and options.checkout.absolute()
    return {name: Seat(OURS[name], checkout) for name in names} | dict(options.also)


def _play(options):
    """Runs inside a lab, and saves each round for the process outside."""
    count = options.scenarios or (_SLOW_SCENARIOS if SLOW in options.controller else _SCENARIOS)
    seeds = range(options.seed, options.seed + count)
    with Lab() as lab, Arena(lab, _seats(options)) as arena:
        for round in arena.play(plans(seeds, options.controller, options.fault, options.habit)):
            round.save(options.save)


@contextlib.contextmanager
def _labs(controllers, directory):
    """Slow rounds mostly wait, so they have a lab of their own beside that of the others."""
    quick = [each for each in controllers if each != SLOW]
    command = [lab_package.ROOT / "tests/lab/enter", sys.executable, *sys.orig_argv[1:]]
    labs = [
        subprocess.Popen([*command, "--in-lab", "--save", directory, "--controller", *group])
        for group in (quick, [SLOW] * (SLOW in controllers))
        if group
    ]
    try:
        yield labs
    finally:
        for each in labs:
            each.kill()
            each.wait()


def _judge(directory, labs=()):
    """Judges each round as soon as it has been saved. Returns whether ours has passed."""
    verdict, judged, is_playing = Verdict(), set(), True
    while is_playing:
        statuses = [each.poll() for each in labs]
        is_playing = None in statuses
        for file in sorted({*record.saved_in(directory)} - judged):
            judged.add(file)
            round = record.load(file)
            warning = " (the machine was overloaded)" * round.is_overloaded()
            print(f"{round.plan}{warning}", *verdict.add(round), sep="\n", flush=True)
        time.sleep(is_playing)
    has_passed = bool(judged) and verdict.conclude()
    if any(statuses):
        print("A lab has failed, so this run lacks some of its rounds.")
    return has_passed and not any(statuses)


def main():
    options = _options()
    if options.in_lab:
        return _play(options)
    if options.judge:
        return 0 if _judge(options.judge) else 1
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the labs end too
    print(lab_package.describe(), flush=True)
    with tempfile.TemporaryDirectory(prefix="duel-") as temporary:
        directory = options.save or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        with _labs(options.controller, directory) as labs:
            return 0 if _judge(directory, labs) else 1


sys.exit(main())
