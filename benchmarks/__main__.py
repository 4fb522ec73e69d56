"""Measures the floor, stock ingress-nginx and endpointsync side by side, in one run."""

import argparse
import json
import os
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import (
    backlog,
    busy_pods,
    chart,
    cost,
    dead_pods,
    delay,
    deploys,
    large_config,
    locks,
    rolling,
    rule_cost,
    stall,
    streams,
    targets,
    tenants,
    throughput,
    waiters,
    worst_hour,
)
from benchmarks.rig import VERSIONS, Figures, Rig, progress
from tests import lab as lab_package
from tests.lab import REAL_CONTROLLER, ROOT, UPSTREAM
from tests.lab.session import Lab

Steps = Iterator[tuple[str, Callable[[], Figures]]]
BESIDE_THE_CONTROLLER = {
    "quiet": delay.quiet,
    "storm": rolling.storm,
    "churn": delay.churn,
    "burst_50": delay.burst_small,
    "burst_1000": delay.burst_large,
    "large_service": rolling.large_service,
    "heavy_tenant": tenants.heavy_tenant,
    "sticky_tenant": tenants.sticky_tenant,
    "refusing_grpc": tenants.refusing_grpc,
    "drain": worst_hour.drain,
}
BY_SIZE = {
    3000: ("cpu_3000", "stall_3000", "idle"),
    5000: ("cold_5000", "waiters", "relist"),
    30000: ("stall_30000", "worker_30000"),
    50000: ("cold_50000", "restart_50000"),
}
APART = {
    "deploys": deploys.compare,
    "request_cost": rule_cost.of_a_request,
    "edit_cost": rule_cost.of_an_edit,
    "starved": worst_hour.starved,
    "event_cost": backlog.event_cost,
    "backlog": backlog.backlog,
    "dead_pods": dead_pods.compare,
    "eject_cost": partial(throughput.option_cost, eject="true"),
    "busy_pods": busy_pods.compare,
    "least_busy_cost": partial(throughput.option_cost, least_busy_namespaces="*"),
    "throughput": throughput.throughput,
    "other_throughput": throughput.other_throughput,
    "hooks": throughput.hooks,
    "locks": locks.compare,
    "cpu_30000": cost.cpu_growth,
    "large_config": large_config.compare,
}
NAMES = [
    *BESIDE_THE_CONTROLLER,
    "streams",
    *APART,
    *(name for each in BY_SIZE.values() for name in each),
]


def _beside_the_controller(wanted: list[str], scale: float) -> Steps:
    with Lab() as lab, lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.grow(rig.scaled(3000), 1, exposed=True)
        ingress.flags, ingress.free, ingress.patience = [], True, 600  # the controller's defaults
        progress("waiting for the controller's first sync")
        sidecar.install()
        ingress.sync()
        for name in wanted:
            yield name, partial(BESIDE_THE_CONTROLLER[name], rig)


def _streams(_: list[str], scale: float) -> Steps:
    if not UPSTREAM:
        progress("skipping streams: Debian's nginx has no stream Lua module; set LAB_UPSTREAM")
        return
    with Lab() as lab, lab.pod() as (ingress, sidecar):
        yield "streams", partial(streams.together, Rig(lab, ingress, sidecar, scale))


def _apart(wanted: list[str], scale: float) -> Steps:
    for name in wanted:
        with Lab() as lab:
            yield name, partial(APART[name], lab, scale)


def _by_size(wanted: list[str], scale: float) -> Steps:
    with Lab() as lab, lab.pod(real=False) as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        sidecar.install()
        ingress.sync()
        for size, names in BY_SIZE.items():
            for name in (name for name in names if name in wanted):
                post = cost.resize(rig, size)  # anew, since the last scenario may have moved pods
                measures = {"cpu": cost.cpu_per_change, "idle": cost.idle}
                measures |= {"relist": cost.relist, "restart": cost.restart}
                measures["worker"] = cost.worker_start
                measures["cold"] = partial(cost.cold_start, post=post)
                measures["stall"] = partial(stall.stall, post=post)
                measures["waiters"] = partial(waiters.compare, post=post)
                yield name, partial(measures[name.partition("_")[0]], rig)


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


def main() -> None:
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
    lab_package.enter()
    progress(lab_package.describe())
    if not REAL_CONTROLLER:
        progress("without the real controller (LAB_CONTROLLER=real), stock's delay is left out")
    options.output.mkdir(parents=True, exist_ok=True)
    figures: Figures = {}
    for group, names in (
        (_beside_the_controller, list(BESIDE_THE_CONTROLLER)),
        (_streams, ["streams"]),
        (_apart, list(APART)),
        (_by_size, [name for each in BY_SIZE.values() for name in each]),
    ):
        wanted = [name for name in names if name in options.only]
        for name, run in group(wanted, 0.05 if options.trial else 1) if wanted else ():
            progress(name)
            figures[name] = run()
            progress(f"  {json.dumps(figures[name])}")
            verdicts = [each._asdict() | {"met": each.met} for each in targets.evaluate(figures)]
            report = {
                "machine": _machine(),
                "trial": options.trial,
                "figures": figures,
                "targets": verdicts,
            }
            (options.output / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    chart.draw(figures, options.output / "delay.svg")
    print("", *targets.evaluate(figures), f"\nThe figures are in {options.output}", sep="\n")


main()
