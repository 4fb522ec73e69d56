"""The sidecar's CPU in a busy hour. Its pods take turns, because the machine's speed drifts."""

import contextlib
import statistics
import time
from collections.abc import Iterator

from benchmarks.cost import PODS, post_all, resize
from benchmarks.rig import VERSIONS, Figures, Rig, progress
from benchmarks.tenants import placed_pod
from tests.lab.apps import DRAINING, App, endpoint
from tests.lab.process import until
from tests.lab.session import Lab

_TURNS = 5


@contextlib.contextmanager
def pods_watching(lab: Lab, scale: float, *namespaces: str) -> Iterator[list[Rig]]:
    """One for each of these, which watches only that namespace."""
    with contextlib.ExitStack() as stack:
        rigs = []
        for slot, namespace in enumerate(namespaces):
            rig = Rig(lab, *stack.enter_context(lab.pod(slot, real=False)), scale)
            rig.namespace = lab.cluster.namespace(namespace)
            rig.sidecar.set(watch_namespace=namespace, lease_seconds=300).install()
            rig.ingress.sync()
            rigs.append(rig)
        yield rigs


def _cpu_for_each_event(rig: Rig) -> float:
    app, count, before = rig.apps[0], rig.scaled(100), rig.sidecar.cpu_seconds()
    for _ in range(count):
        app.set([pod := rig.new_address()])
        time.sleep(0.005)
    # A pending change may keep requests from that pod, and a question to the sidecar costs CPU.
    until(lambda: f'"{pod}:8080"' in rig.sidecar.control("entries").text, step=0.05)
    time.sleep(0.2)  # for its history
    return (rig.sidecar.cpu_seconds() - before) / count


def _set_conditions(rig: Rig, conditions: dict[str, bool]) -> None:
    """Of the first pod of each Service but the first."""
    slices = {
        each["metadata"]["name"]: [pod["addresses"][0] for pod in each["endpoints"]]
        for each in rig.lab.cluster.items("EndpointSlice", rig.namespace)
    }

    def write(app: App) -> None:
        first, *others = slices[f"{app.name}-1"]
        app.set([endpoint(first, conditions), *others])

    rig.lab.cluster.each(write, rig.apps[1:], 16)


def event_cost(lab: Lab, scale: float) -> Figures:
    """One event while 3,000 other backends drain, or also wait, over that with none."""
    figures: Figures = {}
    with pods_watching(lab, scale, "calm", "busy") as (calm, busy):
        for rig in (calm, busy):
            resize(rig, 3001)
        for side in VERSIONS:
            progress(f"  {side}")
            figures[side] = {}
            _set_conditions(busy, {"ready": True})
            for rig in (calm, busy):
                rig.become(side)
            _set_conditions(busy, DRAINING)
            for state in ("draining", "waiting"):
                if state == "waiting":
                    guard = {"auth-realm": side}
                    lab.cluster.each(
                        lambda app, guard=guard: app.annotate(guard), busy.apps[1:], 16
                    )
                _cpu_for_each_event(busy)  # lets it catch up
                ratios = [_cpu_for_each_event(busy) / _cpu_for_each_event(calm) for _ in range(9)]
                figures[side][state] = round(statistics.median(ratios), 2)
    return figures


def _pile_up(rig: Rig, turn: int) -> int:
    """A pod of each Service terminates, and then has a successor. Returns the number of changes."""

    def write(job: tuple[int, App], has_successor: bool) -> None:
        number, app = job
        old, *others, new = (number * (PODS + 1) + (turn + n) % (PODS + 1) for n in range(PODS + 1))
        pods = [placed_pod(old, DRAINING), *map(placed_pod, others)]
        app.set([*pods, *[placed_pod(new)] * has_successor])

    for has_successor in (False, True):
        rig.lab.cluster.each(
            lambda job, has=has_successor: write(job, has), enumerate(rig.apps), 16
        )
    return 2 * len(rig.apps)


def cpu_until_idle(rig: Rig) -> float:
    readings = [rig.sidecar.cpu_seconds()]
    while len(readings) < 3 or readings[-1] - readings[-2] > 0.003:
        time.sleep(0.3)
        readings.append(rig.sidecar.cpu_seconds())
    return readings[-1]


def backlog(lab: Lab, scale: float) -> Figures:
    """Changes absorbed for each CPU second. The same ones pile up for each frozen sidecar."""
    rates: dict[str, list[float]] = {side: [] for side in VERSIONS}
    with pods_watching(lab, scale, *["shop"] * len(VERSIONS)) as pods:
        rigs = dict(zip(VERSIONS, pods, strict=True))
        pods[0].grow(pods[0].scaled(500), PODS, exposed=True)
        _pile_up(pods[0], 0)
        for side, rig in rigs.items():
            rig.apps = pods[0].apps
            post_all(rig)
            rig.become(side)
        for turn in range(1, _TURNS + 1):
            freezes = {side: contextlib.ExitStack() for side in VERSIONS}
            for side, rig in rigs.items():
                freezes[side].enter_context(rig.sidecar.process.frozen())
            changes = _pile_up(pods[0], turn)
            for side, rig in list(rigs.items())[:: (-1) ** turn]:
                before = rig.sidecar.cpu_seconds()
                freezes[side].close()
                rates[side].append(changes / (cpu_until_idle(rig) - before))
                assert rig.sidecar.metric("lists_total", kind="endpointslices") == 1
                post_all(rig)
                cpu_until_idle(rig)
    return {
        side: {"per_cpu_second": round(statistics.median(each))} for side, each in rates.items()
    }
