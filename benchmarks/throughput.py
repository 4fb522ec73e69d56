"""Requests a second with the module, over those without.

Three things vary by more than the module costs. The machine's speed drifts, so a stock pod runs
beside ours. Two equal pods differ, so they swap roles halfway. And LuaJIT compiles other code in
each worker, by chance, so each turn has new workers. The controllers are frozen, or a sync would
take a core at random.
"""

import contextlib
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import Figures, Rig, background, progress
from tests.lab import kubelet
from tests.lab.apps import App, address
from tests.lab.ingress import Ingress
from tests.lab.process import cpu_seconds, send, until
from tests.lab.session import Lab

_CHANGE_SECONDS, _CHANGING_APPS, _PODS = 0.01, 100, 8
_TURN_SECONDS = 6  # long enough for a cycle of a worker's garbage collector
Pairs = list[list[float]]  # for each turn, stock's figure and ours


class Result(NamedTuple):
    per_second: float
    per_cpu_second: float  # of the workers


def _change(rig: Rig, number: int) -> tuple[App, list[str]]:
    """The Service that takes the load is one of those that change."""
    pods = [address(40_000 + (number + n) % 9973) for n in range(_PODS)]
    return rig.apps[number % _CHANGING_APPS], pods


def _writes(rig: Rig) -> contextlib.AbstractContextManager[object]:
    first = time.monotonic_ns()

    def write(number: int) -> None:
        app, pods = _change(rig, first + number)
        app.set(pods)

    return background(write, _CHANGE_SECONDS)


def _pushes(rig: Rig, interval: float) -> contextlib.AbstractContextManager[object]:
    """Pushes each change by itself, under the lease of a sidecar that has stopped."""
    first, state = time.monotonic_ns(), rig.sidecar.control("state").json

    def push(number: int) -> None:
        app, pods = _change(rig, first + number)
        entry = {"service": f"shop/{app.name}", "identities": [app.service["spec"]["clusterIP"]]}
        entry |= {"peers": " ".join(f"{pod}:8080" for pod in pods), "draining": ""}
        base = state["generation"] + number
        message = {"instance": state["instance"], "epoch": state["epoch"], "lease_ms": 60_000}
        message |= {"base": base, "generation": base + 1, "entries": {app.backend: entry}}
        assert rig.sidecar.control("push", message).status == 200

    return background(push, interval)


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
    old = ingress.workers()
    for pid in old:
        send(pid, signal.SIGTERM)
    until(lambda: len(new := ingress.workers()) == len(old) and not new & old)
    ingress.served(host, 1)


def _load(sides: list[Ingress], host: str, seconds: int) -> list[Result]:
    """Loads all these pods at once."""
    workers = [side.workers() for side in sides]
    before = [sum(map(cpu_seconds, each)) for each in workers]
    command = ["wrk", "-t1", "-c32", f"-d{seconds}", "-H", f"Host: {host}"]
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


def _whole_machine(rig: Rig, stock: Ingress) -> Pairs:
    """The sides take turns with all the cores, which the API server and the sidecar share."""
    pairs, host = [], rig.apps[0].host
    for _ in range(rig.scaled(6)):
        with rig.sidecar.process.frozen(), _writes(rig):
            (theirs,) = _load([stock], host, 1)
        time.sleep(0.3)  # for the sidecar to catch up
        with _writes(rig):
            (ours,) = _load([rig.ingress], host, 1)
        pairs.append([theirs.per_second, ours.per_second])
    return pairs


def _one_core(rig: Rig, stock: Ingress) -> dict[str, Pairs]:
    """Both sides saturate one core at once, and are compared by requests for each CPU second.

    The lab pushes in the sidecar's place: on two cores, the API server's work for the changes would
    leave the load too little to saturate nginx.
    """
    sides, moving, still = [stock, rig.ingress], rig.apps[0].host, rig.apps[_CHANGING_APPS].host
    idle, changing = [], []
    rig.sidecar.stop()
    for _ in range(rig.scaled(7)):
        for side in sides:
            _renew_workers(side, still)
        with _alone_on_a_core(stock.workers() | rig.ingress.workers()):
            with _pushes(rig, 2 * _CHANGE_SECONDS):  # our workers have half of the core
                _load(sides, moving, _TURN_SECONDS - 2)  # warms them up
                changing.append([r.per_cpu_second for r in _load(sides, moving, _TURN_SECONDS)])
            idle.append([r.per_cpu_second for r in _load(sides, still, _TURN_SECONDS)])
    return {"idle": idle, "changing": changing}


def _summary(first: Pairs, swapped: Pairs) -> Figures:
    ratios = [[ours / stock for stock, ours in pairs] for pairs in (first, swapped)]
    quartiles = statistics.quantiles(map(statistics.geometric_mean, zip(*ratios, strict=True)))
    return {
        "turns": len(first + swapped),
        "stock_requests": round(statistics.median(stock for stock, _ in first + swapped)),
        "ratio": {f"p{25 * n}": round(each, 3) for n, each in enumerate(quartiles, 1)},
    }


def throughput(main: Rig) -> Figures:
    app, pods = _change(main, 0)
    app.set(pods)  # so that stock has as many
    main.ingress.free = False
    main.ingress.sync()
    main.sidecar.stop()
    with main.lab.pod(slot=1) as one, main.lab.pod(slot=2) as other:
        rigs, halves = [Rig(main.lab, *pod, main.scale) for pod in (one, other)], []
        for rig in rigs:
            rig.apps, rig.ingress.patience = main.apps, main.ingress.patience
            rig.sidecar.install()
            rig.ingress.sync()
        for ours, stock in (rigs, reversed(rigs)):
            progress(f"  half {len(halves) + 1} of 2")
            stock.switch(ours=False)
            ours.switch(ours=True)
            whole = {"whole_machine": _whole_machine(ours, stock.ingress)}
            halves.append(whole | _one_core(ours, stock.ingress))
    return {state: _summary(*(half[state] for half in halves)) for state in halves[0]}


def eject_cost(lab: Lab, scale: float) -> Figures:
    """Ejection on over off. Two of our pods saturate one core at once, and swap the setting."""
    app = lab.app("web", list(map(address, range(_PODS))))
    halves: tuple[Pairs, Pairs] = ([], [])
    with lab.pod(slot=1) as one, lab.pod(slot=2) as other:
        sides, live = [one[0], other[0]], [lab.directory(), lab.directory()]
        for (ingress, sidecar), directory in zip((one, other), live, strict=True):
            sidecar.install()
            ingress.sync()
            sidecar.start(config_dir=directory)
        for turn in range(2 * max(2, round(16 * scale))):
            on = turn % 2
            for number, directory in enumerate(live):
                kubelet.project(directory, {"ENDPOINTSYNC_EJECT": str(number == on)})
            with _alone_on_a_core(sides[0].workers() | sides[1].workers()):
                _load(sides, app.host, 2)  # until the workers have noticed, and are warm
                rates = [each.per_cpu_second for each in _load(sides, app.host, 2)]
            halves[on].append([rates[1 - on], rates[on]])
    return _summary(*halves)
