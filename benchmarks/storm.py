"""Deployments roll under load while Ingresses are edited. Old pods really stop answering."""

import itertools
import time

from benchmarks.probe import SLOW_SAMPLES, measure
from benchmarks.rig import Figures, Rig, background, progress, sides, spread, traffic
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import App, address
from tests.lab.load import Sample
from tests.lab.process import until

_STOP_SECONDS = 1.0  # from a pod turning unready to its last answer
_DEPLOYMENTS = 5


def _failures(samples: list[Sample]) -> Figures:
    return {"requests": len(samples), "failed": sum(isinstance(s.outcome, int) for s in samples)}


def _await_pods(rig: Rig, app: App, pods: set[str]) -> None:
    until(lambda: rig.ingress.served(app.host) <= pods, 600, 0.25)


def _deploy(rig: Rig, side: str, first: int) -> list[App]:
    apps = []
    for number in range(_DEPLOYMENTS):
        name = f"{side}{number}"
        apps.append(rig.lab.app(name, None, spec={"selector": {"app": name}}))
        apps[-1].start_pod(address(first + number))
    time.sleep(1)
    rig.ingress.sync()
    for number, app in enumerate(apps):
        _await_pods(rig, app, {address(first + number)})
    return apps


def compare(rig: Rig) -> Figures:
    """Ingress edits keep the controller in nginx -t or a reload, while Deployments roll."""
    rig.lab.cluster.start_slice_controller()
    figures: Figures = {}
    for side, first in zip(sides(), itertools.count(30_000, 2000)):
        progress(f"  {side}")
        apps = _deploy(rig, side, first)
        rig.become(side)  # only now, or the new Ingresses would hold their pods back at first

        def edit(number: int, first: int = first) -> None:
            rig.apps[-1].annotate({"proxy-read-timeout": first + number})
            if not REAL_CONTROLLER:
                rig.ingress.reload()

        def roll(number: int, apps: list[App] = apps, first: int = first) -> None:
            app, old = apps[number % _DEPLOYMENTS], address(first + number)
            app.start_pod(address(first + number + _DEPLOYMENTS))
            app.set_ready(old, False)
            time.sleep(_STOP_SECONDS)
            rig.lab.pods.stop(old)
            app.remove_pod(old)

        hosts, moved = [app.host for app in apps], rig.apps[0]
        with (
            background(edit, 1),
            traffic(rig, hosts, 0.01) as samples,
            background(roll, 1.2) as rolls,
        ):
            time.sleep(rig.scaled(10))
            if side == "stock":
                figures["floor"] = spread(measure(rig, moved, rig.scaled(200), 0.1, land=False))
            count = rig.scaled(SLOW_SAMPLES if side == "stock" else 400)
            delays = spread(measure(rig, moved, count, 0.1))
        figures[side] = delays | _failures(samples) | {"pods_replaced": rolls()}
        for app in apps:
            app.delete("Ingress", "Service")
    rig.lab.cluster.stop_slice_controller()
    rig.lab.pods.reset()
    rig.ingress.sync()
    return figures
