"""How soon a change lands, beside the controller: the floor, stock, and stock with endpointsync.

The floor and stock are measured without the sidecar or its Lua. The sides take turns, so that drift
in the machine's speed falls on both.
"""

import collections
from collections.abc import Sequence

from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, background, progress, spread
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import A, App
from tests.lab.process import memory_mib

# Longer than the controller's rate limit of one sync in 3.3 s, so that each change finds it idle.
_STOCK_PAUSE = 3.7


def compare(
    rig: Rig, apps: Sequence[App], count: int, stock: int, pause: float, turns: int = 2
) -> Figures:
    times: dict[str, list[float]] = collections.defaultdict(list)
    for turn in range(turns):
        progress(f"  turn {turn + 1} of {turns}")
        rig.switch(ours=False)
        times["floor"] += measure(rig, apps, count, pause, land=False)
        if REAL_CONTROLLER:
            measure(rig, apps, 1, 0)  # lets it catch up with those
            times["stock"] += measure(rig, apps, stock, _STOCK_PAUSE)
        rig.switch(ours=True)
        pushes = rig.sidecar.metric("pushes_total", result="applied")
        times["endpointsync"] += measure(rig, apps, count, pause)
    pushes = round(rig.sidecar.metric("pushes_total", result="applied") - pushes) / (count + 1)
    return {side: spread(each) for side, each in times.items()} | {
        "pushes_a_move": round(pushes, 1)
    }


def quiet(rig: Rig) -> Figures:
    figures = compare(rig, rig.apps[:1], rig.scaled(300), 3, 0.03)
    return figures | {"sidecar_peak_mib": round(memory_mib(rig.sidecar.process.pid, "VmHWM"), 1)}


def churn(rig: Rig) -> Figures:
    def create_and_delete(number: int) -> None:
        App(rig.lab.cluster, f"passing{number}").create([A], exposed=False)
        if number >= 10:
            App(rig.lab.cluster, f"passing{number - 10}").delete("Service", "EndpointSlice")

    with background(create_and_delete, 0.2):
        return compare(rig, rig.apps[:1], rig.scaled(300), 2, 0.03)


def burst_small(rig: Rig) -> Figures:
    return compare(rig, rig.apps[:50], rig.scaled(25), 2, 0.4, turns=1)


def burst_large(rig: Rig) -> Figures:
    return compare(rig, rig.apps[: rig.scaled(1000)], 4, 1, 1, turns=1)
