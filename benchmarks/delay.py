"""How soon a change lands, beside the controller: the floor, stock, and stock with endpointsync.

Stock is measured without the sidecar or its Lua. The floor and endpointsync take short turns, so
that the controller's syncs and drift in the machine's speed fall on both.
"""

from collections.abc import Sequence

from benchmarks.probe import beside_the_floor, measure
from benchmarks.rig import Figures, Rig, background, progress, spread
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import A, App

# Longer than the controller's rate limit of one sync in 3.3 s, so that each change finds it idle.
_STOCK_PAUSE = 3.7


def compare(
    rig: Rig, apps: Sequence[App], turns: int, count: int, pause: float, stock: int
) -> Figures:
    figures = {}
    if REAL_CONTROLLER:
        progress("  stock")
        rig.switch(ours=False)
        measure(rig, apps[:1], 1, 0)  # lets it catch up with the last scenario
        figures["stock"] = spread(measure(rig, apps, stock, _STOCK_PAUSE))
    progress("  the floor and endpointsync")
    rig.switch(ours=True)
    floors, delays = beside_the_floor(rig, apps, rig.scaled(turns), count, pause)
    return figures | {"floor": spread(floors), "endpointsync": spread(delays)}


def quiet(rig: Rig) -> Figures:
    figures = compare(rig, rig.apps[:1], turns=40, count=25, pause=0.03, stock=5)
    return figures | {"sidecar_peak_mib": round(rig.sidecar.peak_mib(), 1)}


def churn(rig: Rig) -> Figures:
    def create_and_delete(number: int) -> None:
        App(rig.lab.cluster, f"passing{number}").create([A], exposed=False)
        if number >= 10:
            App(rig.lab.cluster, f"passing{number - 10}").delete("Service", "EndpointSlice")

    with background(create_and_delete, 0.2):
        return compare(rig, rig.apps[:1], turns=40, count=25, pause=0.03, stock=3)


def burst_small(rig: Rig) -> Figures:
    return compare(rig, rig.apps[:50], turns=15, count=2, pause=0.4, stock=3)


def burst_large(rig: Rig) -> Figures:
    return compare(rig, rig.apps[: rig.scaled(1000)], turns=5, count=1, pause=1, stock=2)
