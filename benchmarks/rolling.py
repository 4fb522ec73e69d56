"""Rollouts under load, where old pods really stop answering."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from benchmarks.delay import SLOW_SAMPLES
from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, background, progress, sides, spread
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import App, address
from tests.lab.load import Load, Sample
from tests.lab.process import until

_STOP_SECONDS = 1.0  # from a pod turning unready to its last answer
_DEPLOYMENTS, _SLICE = 5, 100


@contextlib.contextmanager
def traffic(rig: Rig, hosts: list[str], pause: float) -> Iterator[list[Sample]]:
    """Load from a process of its own. The list is filled when the block ends."""

    def run(pipe: Connection) -> None:
        with Load(rig.ingress.port, hosts, pause, seconds=900) as load:
            pipe.poll(900)
        pipe.send(load.samples)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run, args=(theirs,), daemon=True)
    process.start()
    samples: list[Sample] = []
    try:
        yield samples
    finally:
        ours.send(None)
        samples += ours.recv()
        process.join()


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


def storm(rig: Rig) -> Figures:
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

        hosts, moved = [app.host for app in apps], rig.apps[:1]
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


def _roll_large(rig: Rig, app: App, slices: list[list[str]], fresh: Iterator[str]) -> Figures:
    removed: dict[str | int, float] = {}
    with traffic(rig, [app.host], 0.001) as samples:
        for part, start in itertools.product(range(len(slices)), range(0, _SLICE, 25)):
            old = slices[part][start : start + 25]
            slices[part][start : start + 25] = itertools.islice(fresh, 25)
            removed |= dict.fromkeys(old, time.monotonic())
            app.set(slices[part], name=f"{app.name}-{part + 1}")
            time.sleep(0.05)
        _await_pods(rig, app, set(itertools.chain(*slices)))
        time.sleep(rig.scaled(5))
    late = [s.began - removed[s.outcome] for s in samples if s.outcome in removed]
    return _failures(samples) | {
        "last_request_to_a_removed_pod_ms": round(max([0, *late]) * 1000, 1),
        "requests_later_than_1_s": sum(each > _STOP_SECONDS for each in late),
        "request": spread([s.ended - s.began for s in samples]),
    }


def large_service(rig: Rig) -> Figures:
    """One Service of 3,000 pods rolls, 25 pods every 50 ms."""
    figures: Figures = {}
    fresh = map(address, itertools.count(34_000))
    for balancer, notes in (("round_robin", {}), ("sticky", {"affinity": "cookie"})):
        app = rig.lab.app(balancer.replace("_", "-"), None, notes)
        slices = [list(itertools.islice(fresh, _SLICE)) for _ in range(rig.scaled(30))]
        for part, pods in enumerate(slices, 1):
            app.set(pods, name=f"{app.name}-{part}")
        rig.ingress.sync()
        for side in sides():
            progress(f"  {balancer}, {side}")
            rig.become(side)
            _await_pods(rig, app, set(itertools.chain(*slices)))
            figures.setdefault(balancer, {})[side] = _roll_large(rig, app, slices, fresh)
        app.delete("Ingress")
    return figures
