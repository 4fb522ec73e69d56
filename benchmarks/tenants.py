"""What a heavy tenant costs a bystander, beside a controller that runs freely."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, background, counting_setbacks, progress, sides, spread
from benchmarks.rolling import traffic
from tests.lab import web
from tests.lab.apps import DRAINING, READY, App, address, endpoint

_SLICE = 100  # pods, as Kubernetes fills them by default
_TURNS = 4
_ROLL_SECONDS, _REFUSING_SECONDS = 10, 15
_CALLERS, _CALL_SECONDS = 8, 5  # to reach each worker, and for thousands of tries


def placed_pod(number: int, conditions: dict[str, bool] = READY) -> dict[str, Any]:
    target = {"kind": "Pod", "namespace": "shop", "name": f"pod-{number}", "uid": f"uid-{number}"}
    placed = endpoint(address(30_000 + number % 29_000), conditions)
    return placed | {"nodeName": "node", "targetRef": target}


class _Tenant:
    """Large Services that roll. Each write replaces some pods of one slice."""

    def __init__(self, rig: Rig, name: str, services: int, pods: int, notes: Figures) -> None:
        self.apps = [rig.lab.app(f"{name}{n}", None, notes) for n in range(services)]
        parts = itertools.product(range(rig.scaled(pods // _SLICE)), self.apps)
        self._slices: list[tuple[App, str]] = [(app, f"{app.name}-{n + 1}") for n, app in parts]
        for number in range(len(self._slices)):
            self._write(number, 0)

    def _write(self, number: int, replaced: int) -> None:
        """A slice goes round twice as many addresses as it has pods."""
        turn, place = divmod(number, len(self._slices))
        first = turn * replaced
        ids = [2 * _SLICE * place + (first + n) % (2 * _SLICE) for n in range(_SLICE + replaced)]
        pods = [placed_pod(each, DRAINING if n < replaced else READY) for n, each in enumerate(ids)]
        app, name = self._slices[place]
        app.set(pods, name=name)

    @contextlib.contextmanager
    def rolling(self, per_second: int, replaced: int) -> Iterator[Figures]:
        """The figures are filled when the block ends."""
        began, figures = time.monotonic(), {}
        with background(lambda n: self._write(n, replaced), 1 / per_second) as writes:
            time.sleep(2)
            yield figures
            figures["writes_per_second"] = round(writes() / (time.monotonic() - began), 1)

    def delete(self) -> None:
        for app, name in self._slices:
            app.cluster.delete("EndpointSlice", app.namespace, name)
        for app in self.apps:
            app.delete("Ingress", "Service")


def _turns(rig: Rig) -> Iterator[str]:
    """Each side has several, so that drift in the machine's speed falls on all."""
    for side in sides(with_stock=True) * _TURNS:
        progress(f"  {side}")
        rig.become(side)
        yield side


def heavy_tenant(rig: Rig) -> Figures:
    """A bystander's change, while a Service of 4,000 pods gets 60 writes a second.

    The floor is stock's. That beside a sidecar shows how much of the difference is only its share
    of the machine's CPU.
    """
    tenant, bystander = _Tenant(rig, "heavy", 1, 4000, {}), rig.apps[:1]
    floors, delays, loads = defaultdict(list), defaultdict(list), defaultdict(list)
    rig.ingress.sync()
    for side in _turns(rig):
        with (
            counting_setbacks(rig) as setbacks,
            tenant.rolling(60, 2) as load,
            traffic(rig, [tenant.apps[0].host], 0.01),
        ):
            for _ in range(rig.scaled(5)):
                floors[side] += measure(rig, bystander, 25, 0.05, land=False)
                if side != "stock":
                    delays[side] += measure(rig, bystander, 25, 0.05)
        loads[side].append(load | setbacks)
    tenant.delete()
    return {"floor": spread(floors["stock"]) | {"turns": loads["stock"]}} | {
        side: spread(each) | {"floor_beside": spread(floors[side]), "turns": loads[side]}
        for side, each in delays.items()
    }


def sticky_tenant(rig: Rig) -> Figures:
    """A bystander's requests, while ten sticky Services of 1,000 pods roll under traffic."""
    tenant = _Tenant(rig, "sticky", 10, 1000, {"affinity": "cookie"})
    times, loads = defaultdict(list), defaultdict(list)
    rig.ingress.sync()
    for side in _turns(rig):
        with (
            traffic(rig, [app.host for app in tenant.apps], 0.005) as theirs,
            tenant.rolling(30, 5) as load,
            traffic(rig, [rig.apps[0].host], 0.02) as samples,
        ):
            time.sleep(rig.scaled(_ROLL_SECONDS))
        times[side] += [each.ended - each.began for each in samples]
        failed = sum(isinstance(each.outcome, int) for each in (*samples, *theirs))
        loads[side].append(load | {"failed": failed})
    tenant.delete()
    return {side: spread(each) | {"turns": loads[side]} for side, each in times.items()}


def refusing_grpc(rig: Rig) -> Figures:
    """A bystander's requests, while nginx retries a gRPC pod that refuses, without any limit."""
    pod, figures = address(29_999), {}
    app = rig.lab.app("grpc", [pod], {"backend-protocol": "GRPC"})
    rig.ingress.sync()
    rig.lab.pods.crash(pod)

    def call(_: int) -> None:
        with contextlib.suppress(ConnectionError):
            web.request(rig.ingress.port, "/", headers={"Host": app.host}, seconds=_CALL_SECONDS)

    def call_at_once(_: int) -> None:
        with ThreadPoolExecutor(_CALLERS) as callers:
            list(callers.map(call, range(_CALLERS)))

    for side in sides(with_stock=True):
        progress(f"  {side}")
        rig.become(side)
        with background(call_at_once, 0.2), traffic(rig, [rig.apps[0].host], 0.02) as samples:
            time.sleep(rig.scaled(_REFUSING_SECONDS))
        figures[side] = spread([each.ended - each.began for each in samples])
    rig.lab.pods.reset()
    app.delete()
    return figures
