"""How soon one pod's change lands in a quiet cluster, beside a controller that runs freely.

Stock is measured without the sidecar or its Lua. The floor and endpointsync take short turns, so
that the controller's syncs and drift in the machine's speed fall on both.
"""

import statistics

from benchmarks import proxies
from benchmarks.probe import SLOW_SAMPLES, beside_the_floor, measure
from benchmarks.rig import VERSIONS, Figures, Rig, progress, spread
from tests.lab import REAL_CONTROLLER

# This is longer than the controller's rate limit of one sync in 3.3 s, and than Traefik's throttle,
# so that each change finds them idle.
_SLOW_PAUSE = 3.7
_TURNS, _MOVES, _PAUSE = 40, 25, 0.03
_TRAEFIK_PORT = 8700


def compare(rig: Rig) -> Figures:
    figures, app, few = {}, rig.apps[0], rig.scaled(SLOW_SAMPLES)
    if REAL_CONTROLLER:
        progress("  stock")
        rig.become("stock")
        figures["stock"] = spread(measure(rig, app, few, _SLOW_PAUSE))
    for side in VERSIONS:
        progress(f"  the floor and {side}")
        rig.become(side)
        floors, delays = beside_the_floor(rig, app, rig.scaled(_TURNS), _MOVES, _PAUSE)
        figures.setdefault("floor", spread(floors))
        over_floor = statistics.median(delays) / statistics.median(floors)
        figures[side] = spread(delays) | {"over_floor": round(over_floor, 3)}
    # Traefik has the machine to itself.
    rig.sidecar.stop()
    for side, throttled in (("traefik", True), ("traefik_unthrottled", False)):
        progress(f"  {side}")
        with (
            rig.ingress.process.frozen(),
            proxies.traefik(rig.lab, app.host, _TRAEFIK_PORT, throttled),
        ):
            figures[side] = spread(measure(rig, app, few, _SLOW_PAUSE, port=_TRAEFIK_PORT))
    return figures
