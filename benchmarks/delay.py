"""How soon a change lands, beside the controller: the floor, stock, and stock with endpointsync.

Stock is measured without the sidecar or its Lua. The floor and endpointsync take short turns, so
that the controller's syncs and drift in the machine's speed fall on both.
"""

from collections.abc import Sequence

from benchmarks import proxies
from benchmarks.probe import beside_the_floor, measure
from benchmarks.rig import VERSIONS, Figures, Rig, background, progress, spread
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import A, App

# Longer than the controller's rate limit of one sync in 3.3 s, and than Traefik's throttle, so that
# each change finds them idle.
_STOCK_PAUSE = 3.7
_TRAEFIK_PORT = 8700
SLOW_SAMPLES = 10  # of a side that takes seconds


def compare(rig: Rig, apps: Sequence[App], turns: int, count: int, pause: float) -> Figures:
    figures = {}
    if REAL_CONTROLLER:
        progress("  stock")
        rig.switch(ours=False)
        measure(rig, apps[:1], 1, 0)  # lets it catch up with the last scenario
        figures["stock"] = spread(measure(rig, apps, rig.scaled(SLOW_SAMPLES), _STOCK_PAUSE))
    progress("  the floor and endpointsync")
    rig.switch(ours=True)
    floors, delays = beside_the_floor(rig, apps, rig.scaled(turns), count, pause)
    return figures | {"floor": spread(floors), "endpointsync": spread(delays)}


def _other(rig: Rig) -> Figures:
    if "other" not in VERSIONS:
        return {}
    progress("  the floor and the other checkout")
    rig.become("other")
    floors, delays = beside_the_floor(rig, rig.apps[:1], rig.scaled(40), 25, 0.03)
    return {"other_floor": spread(floors), "other": spread(delays)}


def _traefik(rig: Rig, apps: Sequence[App]) -> Figures:
    """It has the machine to itself: the controller is frozen, and the sidecar stopped."""
    figures = {}
    rig.sidecar.stop()
    for side, throttled in (("traefik", True), ("traefik_unthrottled", False)):
        progress(f"  {side}")
        with (
            rig.ingress.process.frozen(),
            proxies.traefik(rig.lab, apps[0].host, _TRAEFIK_PORT, throttled) as port,
        ):
            count = rig.scaled(SLOW_SAMPLES)
            figures[side] = spread(measure(rig, apps, count, _STOCK_PAUSE, port=port))
    return figures


def quiet(rig: Rig) -> Figures:
    figures = compare(rig, rig.apps[:1], turns=40, count=25, pause=0.03)
    figures["sidecar_peak_mib"] = round(rig.sidecar.peak_mib(), 1)
    return figures | _other(rig) | _traefik(rig, rig.apps[:1])


def churn(rig: Rig) -> Figures:
    def create_and_delete(number: int) -> None:
        App(rig.lab.cluster, f"passing{number}").create([A], exposed=False)
        if number >= 10:
            App(rig.lab.cluster, f"passing{number - 10}").delete("Service", "EndpointSlice")

    with background(create_and_delete, 0.2):
        return compare(rig, rig.apps[:1], turns=40, count=25, pause=0.03) | _other(rig)


def burst_small(rig: Rig) -> Figures:
    apps = rig.apps[:50]
    return compare(rig, apps, turns=15, count=2, pause=0.4) | _traefik(rig, apps)


def burst_large(rig: Rig) -> Figures:
    apps = rig.apps[: rig.scaled(1000)]
    return compare(rig, apps, turns=5, count=1, pause=1) | _traefik(rig, apps)
