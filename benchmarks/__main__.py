"""Measures the floor, stock ingress-nginx and endpointsync side by side, in one run."""

import argparse
import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import (
    busy_pods,
    chart,
    commands,
    dead_pods,
    deploys,
    heavy_tenant,
    live,
    quiet,
    rule_cost,
    start,
    storm,
    targets,
    throughput,
    waiters,
    worst_hour,
)
from benchmarks.rig import VERSIONS, Figures, Rig, progress
from tests import lab as lab_package
from tests.lab import REAL_CONTROLLER, ROOT, UPSTREAM
from tests.lab.session import Lab

# Each scenario's name and figures. The scenarios of one such iterator share a lab.
Results = Iterator[tuple[str, Figures]]
BESIDE_THE_CONTROLLER = {
    "quiet": quiet.compare,
    "storm": storm.compare,
    "heavy_tenant": heavy_tenant.compare,
    "drain": worst_hour.drain,
}
APART = {
    "live": live.compare,
    "deploys": deploys.compare,
    "throughput": throughput.compare,
    "request_cost": rule_cost.of_a_request,
    "edit_cost": rule_cost.of_an_edit,
    "starved": worst_hour.starved,
    "dead_pods": dead_pods.compare,
    "busy_pods": busy_pods.compare,
}
BY_SIZE = {
    "start_5000": (5000, start.compare),
    "commands_5000": (5000, commands.compare),
    "waiters": (5000, waiters.compare),
    "start_50000": (50000, start.compare),
    "commands_50000": (50000, commands.compare),
}
NAMES = [*BESIDE_THE_CONTROLLER, *APART, *BY_SIZE]


def _beside_the_controller(names: list[str], scale: float) -> Results:
    with Lab() as lab, lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.grow(rig.scaled(3000), 1)
        progress("waiting for the controller's first sync")
        rig.start_controller()
        for name in names:
            progress(name)
            yield name, BESIDE_THE_CONTROLLER[name](rig)


def _apart(name: str, scale: float) -> Results:
    progress(name)
    with Lab() as lab:
        yield name, APART[name](lab, scale)


def _by_size(names: list[str], scale: float) -> Results:
    with Lab() as lab, lab.pod(real=False) as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        sidecar.install()
        ingress.sync()
        for name in names:
            progress(name)
            size, measure = BY_SIZE[name]
            # Each gets a new post, because the last scenario may have moved pods.
            yield name, measure(rig, rig.grow_and_post(size))


def _groups(wanted: list[str]) -> Iterator[Callable[[float], Results]]:
    if names := [name for name in BESIDE_THE_CONTROLLER if name in wanted]:
        yield partial(_beside_the_controller, names)
    yield from (partial(_apart, name) for name in APART if name in wanted)
    if names := [name for name in BY_SIZE if name in wanted]:
        yield partial(_by_size, names)


def _machine() -> Figures:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "python": platform.python_version(),
        "real_controller": REAL_CONTROLLER,
        "real_lua": bool(UPSTREAM),
    }


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help=", ".join(NAMES)
    )
    parser.add_argument("--output", type=Path, default=ROOT / ".lab/benchmarks", help="a directory")
    parser.add_argument(
        "--trial", action="store_true", help="a twentieth of each size; proves nothing"
    )
    parser.add_argument(
        "--beside", type=Path, metavar="DIR", help='another checkout, measured as the side "other"'
    )
    options = parser.parse_args()
    if options.beside:
        if not (options.beside / "endpointsync/__main__.py").exists():
            parser.error(f"{options.beside} is not a checkout of endpointsync")
        VERSIONS["other"] = options.beside.resolve()
    return options


def _save(options: argparse.Namespace, figures: Figures, seconds: dict[str, int]) -> None:
    verdicts = {
        side: [each._asdict() | {"met": each.met} for each in targets.evaluate(figures, side)]
        for side in VERSIONS
    }
    report = {"machine": _machine(), "trial": options.trial, "seconds": seconds}
    report |= {"figures": figures, "targets": verdicts}
    (options.output / "results.json").write_text(json.dumps(report, indent=2) + "\n")


def _print_summary(figures: Figures, seconds: dict[str, int]) -> None:
    print("\nMinutes and seconds, with the setting up of each lab")
    for name, each in (seconds | {"all": sum(seconds.values())}).items():
        print(f"{name:<16}{each // 60:3}:{each % 60:02}")
    for side in VERSIONS:
        print(f"\nTargets of {side}", *targets.evaluate(figures, side), sep="\n")


def main() -> None:
    options = _options()
    lab_package.enter()
    progress(lab_package.describe())
    if not REAL_CONTROLLER:
        progress("without the real controller (LAB_CONTROLLER=real), stock's delay is left out")
    options.output.mkdir(parents=True, exist_ok=True)
    figures, seconds, began = {}, {}, time.monotonic()
    for group in _groups(options.only):
        try:
            for name, found in group(0.05 if options.trial else 1):
                figures[name], seconds[name] = found, round(time.monotonic() - began)
                began = time.monotonic()
                progress(f"  {name} took {seconds[name]} s: {json.dumps(found)}")
                _save(options, figures, seconds)
        except Exception:  # the scenarios in other labs can still run
            traceback.print_exc()
            began = time.monotonic()
    chart.draw(figures, options.output / "delay.svg")
    _print_summary(figures, seconds)
    print(f"\nThe figures are in {options.output}")
    if unfinished := [name for name in options.only if name not in figures]:
        sys.exit(f"These scenarios have not finished: {', '.join(unfinished)}")


main()
