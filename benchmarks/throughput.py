"""Requests a second with the module, over those without.

Three things vary by more than the module costs. The machine's speed drifts, so two pods saturate
one core at once, and are compared by requests for each CPU second. Two equal pods differ, so they
swap roles halfway. And LuaJIT compiles other code in each worker, by chance, which moves even a
count of instructions by 5%: so a pod has many workers, and each turn has new ones. The controllers
are frozen, or a sync would take a core at random.
"""

import contextlib
import math
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.changes import APPS, create_apps, pods
from benchmarks.rig import VERSIONS, Figures, Rig, background, progress
from tests.lab import ROOT
from tests.lab.ingress import Ingress
from tests.lab.process import cpu_seconds, until
from tests.lab.session import Lab

_WORKERS, _TURNS, _TURN_SECONDS = 6, 16, 2
_CHANGE_SECONDS = 0.01
_HOOKS = "endpointsync/http.lua"
_CATCH_UP = 'package.loaded["cjson.endpointsync.host.posts"].catch_up("shop-web-80")'
# Each step also makes these replacements in that file.
_STEPS: dict[str, dict[str, str]] = {
    "all_hooks": {},
    "no_header_or_log": {
        'guard.run("log", log, ngx.ctx)': "",
        'guard.run("header", answered, ngx.ctx)': "",
    },
    "nor_balance": {'request.run("balance", try)': "false"},
    "nor_rewrite": {'request.run("rewrite", request.begin)': _CATCH_UP},
}
Ratios = dict[str, float]  # of one turn, by state


class Result(NamedTuple):
    per_second: float
    per_cpu_second: float  # of the workers


def _writes(rig: Rig, interval: float) -> contextlib.AbstractContextManager[object]:
    """The Service that takes the load is one of those that change."""
    first = time.monotonic_ns()
    return background(lambda n: rig.apps[(first + n) % APPS].set(pods(first + n)), interval)


@contextlib.contextmanager
def _alone_on_a_core(workers: set[int]) -> Iterator[None]:
    cores = os.sched_getaffinity(0)

    def confine(ours: set[int], others: set[int]) -> None:
        for task in Path("/proc").glob("[0-9]*/task/*"):  # it lists only the lab's
            with contextlib.suppress(ProcessLookupError, PermissionError):  # gone, or its init
                os.sched_setaffinity(int(task.name), ours if int(task.name) in workers else others)

    confine({min(cores)}, cores - {min(cores)} or cores)
    try:
        yield
    finally:
        confine(cores, cores)


def _renew_workers(ingress: Ingress, host: str) -> None:
    """By a reload, as workers of one master tend to compile alike."""
    ingress.reload()
    until(lambda: not ingress.workers("is shutting down"))
    ingress.served(host, 1)


def _load(sides: list[Ingress], host: str, seconds: int) -> list[Result]:
    """Loads all these pods at once."""
    workers = [side.workers() for side in sides]
    before = [sum(map(cpu_seconds, each)) for each in workers]
    command = ["wrk", "-t1", "-c48", f"-d{seconds}", "-H", f"Host: {host}"]
    runs = [
        subprocess.Popen([*command, f"http://127.0.0.1:{side.port}/"], stdout=subprocess.PIPE)
        for side in sides
    ]
    outputs, results = [run.communicate()[0] for run in runs], []
    for output, pids, used in zip(outputs, workers, before, strict=True):
        assert b"Non-2xx" not in output and b"Socket errors" not in output, output
        requests = int(re.findall(rb"(\d+) requests in", output)[0])
        results.append(Result(requests / seconds, requests / (sum(map(cpu_seconds, pids)) - used)))
    return results


def _on_one_core(base: Rig, other: Rig) -> float:
    sides = [base.ingress, other.ingress]
    with _alone_on_a_core(sides[0].workers() | sides[1].workers()):
        theirs, ours = _load(sides, base.apps[0].host, _TURN_SECONDS)
    return ours.per_cpu_second / theirs.per_cpu_second


def _renew(base: Rig, other: Rig) -> None:
    for rig in (base, other):
        _renew_workers(rig.ingress, rig.apps[0].host)
    _on_one_core(base, other)  # warms them up


def _on_the_whole_machine(stock: Rig, ours: Rig) -> float:
    """The sides take turns with all the cores, which the API server and the sidecar share."""
    host = ours.apps[0].host
    with ours.sidecar.process.frozen(), _writes(ours, _CHANGE_SECONDS):
        (theirs,) = _load([stock.ingress], host, 1)
    time.sleep(0.3)  # for the sidecar to catch up
    with _writes(ours, _CHANGE_SECONDS):
        (result,) = _load([ours.ingress], host, 1)
    return result.per_second / theirs.per_second


def _summary(ratios: list[float]) -> Figures:
    """The geometric mean, and its standard error."""
    error = statistics.stdev(map(math.log, ratios)) / len(ratios) ** 0.5
    mean = statistics.geometric_mean(ratios)
    return {"turns": len(ratios), "ratio": round(mean, 3), "error": round(error, 3)}


def _compare(
    lab: Lab, scale: float, prepare: Callable[[Rig, Rig], None], turn: Callable[[Rig, Rig], Ratios]
) -> Figures:
    apps, turns = create_apps(lab), []
    with lab.pod(slot=1) as one, lab.pod(slot=2) as other:
        rigs = [Rig(lab, *pod, scale) for pod in (one, other)]
        for rig in rigs:
            rig.apps, rig.ingress.worker_count = apps, _WORKERS
            rig.sidecar.install()
            rig.ingress.sync()
        for half, (base, other_rig) in enumerate((rigs, reversed(rigs)), 1):
            progress(f"  half {half} of 2")
            prepare(base, other_rig)
            for _ in range(base.scaled(_TURNS)):
                _renew(base, other_rig)
                turns.append(turn(base, other_rig))
    return {state: _summary([each[state] for each in turns]) for state in turns[0]}


def _beside_stock(lab: Lab, scale: float, side: str) -> Figures:
    def prepare(stock: Rig, ours: Rig) -> None:
        stock.become("stock")
        ours.become(side)

    def turn(stock: Rig, ours: Rig) -> Ratios:
        ratios = {"idle": _on_one_core(stock, ours)}
        with _writes(ours, 2 * _CHANGE_SECONDS):  # our workers have half of the core
            ratios["changing"] = _on_one_core(stock, ours)
        return ratios | {"whole_machine": _on_the_whole_machine(stock, ours)}

    return _compare(lab, scale, prepare, turn)


def throughput(lab: Lab, scale: float) -> Figures:
    return _beside_stock(lab, scale, "endpointsync")


def other_throughput(lab: Lab, scale: float) -> Figures:
    if "other" not in VERSIONS:
        return {"skipped": "it needs --beside"}
    return _beside_stock(lab, scale, "other")


def option_cost(lab: Lab, scale: float, **option: str) -> Figures:
    """With an option, over without."""

    def prepare(off: Rig, on: Rig) -> None:
        for rig in (off, on):
            rig.sidecar.set(**option if rig is on else dict.fromkeys(option, ""))
            rig.become("endpointsync")

    return _compare(lab, scale, prepare, lambda off, on: {"idle": _on_one_core(off, on)})


def hooks(lab: Lab, scale: float) -> Figures:
    """What each hook costs: pods with fewer and fewer share one core with stock, and take turns at
    being which."""
    app, sides = lab.app("web", pods(0)), ["stock", *_STEPS]
    ratios: dict[str, list[float]] = {side: [] for side in _STEPS}
    with contextlib.ExitStack() as stack:
        rigs = [Rig(lab, *stack.enter_context(lab.pod(n)), scale) for n in range(len(sides))]
        for rig in rigs:
            rig.ingress.worker_count = _WORKERS
            rig.sidecar.install()
            rig.ingress.sync()
            rig.sidecar.start()
        loader, source = ((ROOT / "lua" / name).read_text() for name in ("safe.lua", _HOOKS))
        for _ in range(rigs[0].scaled(5 * len(sides))):
            rigs, text = [*rigs[1:], rigs[0]], source
            for side, rig in zip(sides, rigs, strict=True):
                for call, replacement in _STEPS.get(side, {}).items():
                    assert call in text
                    text = text.replace(call, replacement)
                (rig.ingress.mount / _HOOKS).write_text(text)
                (rig.ingress.mount / "safe.lua").write_text(loader)
                if side == "stock":
                    (rig.ingress.mount / "safe.lua").unlink()
                _renew_workers(rig.ingress, app.host)
            ingresses = [rig.ingress for rig in rigs]
            with _alone_on_a_core(set().union(*(each.workers() for each in ingresses))):
                _load(ingresses, app.host, _TURN_SECONDS)  # warms them up
                stock, *others = _load(ingresses, app.host, _TURN_SECONDS)
            for side, result in zip(_STEPS, others, strict=True):
                ratios[side].append(result.per_cpu_second / stock.per_cpu_second)
    return {side: _summary(each) for side, each in ratios.items()}
