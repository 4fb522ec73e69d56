"""Requests for each CPU second of nginx's workers, over stock's, while nothing changes.

Three things vary by more than the module costs. The machine's speed drifts, so all pods saturate
one core at once. Two equal pods differ, so each pod plays each side in turn. And LuaJIT compiles
other code in each worker, by chance, which moves even a count of instructions by 5%: so a pod has
many workers, and each turn has new ones. The controllers are frozen, or a sync would take a core at
random.
"""

import collections
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import wrk
from benchmarks.rig import VERSIONS, Figures, Rig, mean_ratio, progress
from tests.lab.process import cpu_seconds
from tests.lab.session import Lab

_APPS, _PODS, _WORKERS = 100, 8, 6
_TURNS, _WARM_UP_SECONDS, _TURN_SECONDS = 12, 2, 3  # turns of each pod as each side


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


def _turn(rigs: dict[str, Rig], host: str) -> dict[str, float]:
    """Returns each side's requests for each CPU second."""
    # The workers of one master tend to compile alike, so they are renewed by a reload.
    rigs["stock"].lab.cluster.each(Rig.renew_workers, rigs.values())
    workers = {side: rig.ingress.workers() for side, rig in rigs.items()}
    ports = [rig.ingress.port for rig in rigs.values()]
    with _alone_on_a_core(set().union(*workers.values())):
        wrk.saturate(ports, [host], _WARM_UP_SECONDS)
        before = {side: sum(map(cpu_seconds, pids)) for side, pids in workers.items()}
        served = dict(zip(rigs, wrk.saturate(ports, [host], _TURN_SECONDS), strict=True))
        return {s: served[s] / (sum(map(cpu_seconds, workers[s])) - before[s]) for s in rigs}


def compare(lab: Lab, scale: float) -> Figures:
    """The side `least_busy` has that option on, and is compared with endpointsync without it."""
    bases = dict.fromkeys(VERSIONS, "stock") | {"least_busy": "endpointsync"}
    sides, ratios = ["stock", *bases], collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        pods = [Rig(lab, *stack.enter_context(lab.pod(n)), scale) for n in range(len(sides))]
        pods[0].grow(_APPS, _PODS)
        for rig in pods:
            rig.ingress.worker_count = _WORKERS
            rig.sidecar.install()
            rig.ingress.sync()
        for shift in range(len(sides)):
            progress(f"  round {shift + 1} of {len(sides)}")
            rigs = dict(zip(sides, pods[shift:] + pods[:shift], strict=True))
            for side, rig in rigs.items():
                rig.sidecar.set(least_busy_namespaces="*" if side == "least_busy" else "")
                rig.become("endpointsync" if side == "least_busy" else side)
            for _ in range(pods[0].scaled(_TURNS)):
                rates = _turn(rigs, pods[0].apps[0].host)
                for side, base in bases.items():
                    ratios[side].append(rates[side] / rates[base])
    return {side: mean_ratio(each) for side, each in ratios.items()}
