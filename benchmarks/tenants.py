"""What a heavy tenant costs a bystander, beside a controller that runs freely."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, background, counting_setbacks, progress, spread
from benchmarks.rolling import traffic
from tests.lab import web
from tests.lab.apps import DRAINING, READY, App, address, endpoint

_SLICE = 100  # pods, as Kubernetes fills them by default
_ROLL_SECONDS, _REFUSING_SECONDS = 40, 15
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


def heavy_tenant(rig: Rig) -> Figures:
    """A bystander's change, while a Service of 4,000 pods gets 60 writes a second."""
    tenant, figures = _Tenant(rig, "heavy", 1, 4000, {}), {}
    rig.ingress.sync()
    for side in ("floor", "released", "endpointsync"):
        progress(f"  {side}")
        rig.become("stock" if side == "floor" else side)
        with (
            counting_setbacks(rig) as setbacks,
            tenant.rolling(60, 2) as load,
            traffic(rig, [tenant.apps[0].host], 0.01),
        ):
            count = rig.scaled(500)
            delays = measure(rig, rig.apps[:1], count, 0.05, land=side != "floor")
            if side == "endpointsync":  # what is only our share of the machine's CPU
                figures["floor_beside_us"] = spread(measure(rig, rig.apps[:1], count, 0.05, False))
        figures[side] = spread(delays) | load | setbacks
    tenant.delete()
    return figures


def sticky_tenant(rig: Rig) -> Figures:
    """A bystander's requests, while ten sticky Services of 1,000 pods roll under traffic."""
    tenant, figures = _Tenant(rig, "sticky", 10, 1000, {"affinity": "cookie"}), {}
    rig.ingress.sync()
    for side in ("stock", "released", "endpointsync"):
        progress(f"  {side}")
        rig.become(side)
        with (
            traffic(rig, [app.host for app in tenant.apps], 0.005) as theirs,
            tenant.rolling(30, 5) as load,
            traffic(rig, [rig.apps[0].host], 0.02) as samples,
        ):
            time.sleep(rig.scaled(_ROLL_SECONDS))
        failed = sum(isinstance(each.outcome, int) for each in (*samples, *theirs))
        figures[side] = spread([s.ended - s.began for s in samples]) | load | {"failed": failed}
    tenant.delete()
    return figures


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

    for side in ("stock", "released", "endpointsync"):
        progress(f"  {side}")
        rig.become(side)
        with background(call_at_once, 0.2), traffic(rig, [rig.apps[0].host], 0.02) as samples:
            time.sleep(rig.scaled(_REFUSING_SECONDS))
        figures[side] = spread([each.ended - each.began for each in samples])
    rig.lab.pods.reset()
    app.delete()
    return figures
