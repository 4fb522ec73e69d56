"""The case that started this project: an nginx.conf of about 200 MB that keeps being reloaded."""

import time

from benchmarks.delay import SLOW_SAMPLES
from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, background, progress, spread
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import App, service_backend
from tests.lab.session import Lab

_PATHS = 11  # of each Ingress
_STOCK_SECONDS = 1200  # after which no further sample of stock's is begun
_EDIT_SECONDS = 5


def _add_paths(app: App) -> None:
    route = {"pathType": "Prefix", "backend": service_backend(app.name, app.port)}
    paths = [route | {"path": f"/part{n}" if n else "/"} for n in range(_PATHS)]
    app.patch("Ingress", {"spec": {"rules": [{"host": app.host, "http": {"paths": paths}}]}})


def compare(lab: Lab, scale: float) -> Figures:
    if not REAL_CONTROLLER:
        return {"skipped": "it needs the real controller"}
    with lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.grow(rig.scaled(3000), 1, exposed=True)
        lab.cluster.each(_add_paths, rig.apps, 16)  # a prefix other than / makes two locations
        ingress.flags, ingress.free, ingress.patience = [], True, 1200
        progress("waiting for the controller's first sync")
        ingress.sync()
        size = (ingress.directory / "etc/nginx/nginx.conf").stat().st_size

        def edit(number: int) -> None:
            rig.apps[-1].annotate({"proxy-read-timeout": 100 + number})

        moved, stock = rig.apps[:1], []
        with background(edit, _EDIT_SECONDS):
            time.sleep(_EDIT_SECONDS)
            progress("  stock")
            deadline = time.monotonic() + _STOCK_SECONDS
            while len(stock) < rig.scaled(SLOW_SAMPLES) and time.monotonic() < deadline:
                stock += measure(rig, moved, 1, 0.1)
            floors = measure(rig, moved, rig.scaled(200), 0.1, land=False)
            progress("  endpointsync")
            rig.switch(ours=True)
            delays = measure(rig, moved, rig.scaled(400), 0.2)
    sides = {"floor": spread(floors), "stock": spread(stock), "endpointsync": spread(delays)}
    return {"config_mb": round(size / 1e6)} | sides
