"""What a heavy tenant costs a bystander, beside a controller that runs freely."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.probe import measure
from benchmarks.rig import (
    Figures,
    Rig,
    background,
    counting_setbacks,
    progress,
    sides,
    spread,
    traffic,
)
from tests.lab.apps import DRAINING, READY, address, endpoint

_SLICE = 100  # pods, as Kubernetes fills them by default
_PODS, _WRITES_PER_SECOND, _REPLACED = 4000, 60, 2
_TURNS = 4


def _pod(number: int, conditions: dict[str, bool]) -> dict[str, Any]:
    target = {"kind": "Pod", "namespace": "shop", "name": f"pod-{number}", "uid": f"uid-{number}"}
    placed = endpoint(address(30_000 + number % 29_000), conditions)
    return placed | {"nodeName": "node", "targetRef": target}


class _Tenant:
    """A large Service that rolls. Each write replaces some pods of one slice."""

    def __init__(self, rig: Rig) -> None:
        self.app = rig.lab.app("heavy", None)
        self._slices = [f"heavy-{n + 1}" for n in range(rig.scaled(_PODS // _SLICE))]
        for number in range(len(self._slices)):
            self._write(number, 0)

    def _write(self, number: int, replaced: int) -> None:
        """A slice goes round twice as many addresses as it has pods."""
        turn, place = divmod(number, len(self._slices))
        first = turn * replaced
        ids = [2 * _SLICE * place + (first + n) % (2 * _SLICE) for n in range(_SLICE + replaced)]
        pods = [_pod(each, DRAINING if n < replaced else READY) for n, each in enumerate(ids)]
        self.app.set(pods, name=self._slices[place])

    @contextlib.contextmanager
    def rolling(self) -> Iterator[Figures]:
        """The figures are filled when the block ends."""
        began, figures = time.monotonic(), {}
        with background(lambda n: self._write(n, _REPLACED), 1 / _WRITES_PER_SECOND) as writes:
            time.sleep(2)
            yield figures
            figures["writes_per_second"] = round(writes() / (time.monotonic() - began), 1)

    def delete(self) -> None:
        for name in self._slices:
            self.app.cluster.delete("EndpointSlice", self.app.namespace, name)
        self.app.delete("Ingress", "Service")


def compare(rig: Rig) -> Figures:
    """Times a bystander's change, while a Service of 4,000 pods gets 60 writes a second.

    The floor is measured on stock. The floor beside a sidecar shows how much of the difference is
    only the sidecar's share of the machine's CPU. Each side has several turns, so that drift in
    the machine's speed falls on all.
    """
    tenant, bystander = _Tenant(rig), rig.apps[0]
    floors, delays, loads = defaultdict(list), defaultdict(list), defaultdict(list)
    rig.ingress.sync()
    for side in sides(with_stock=True) * rig.scaled(_TURNS):
        progress(f"  {side}")
        rig.become(side)
        with (
            counting_setbacks(rig) as setbacks,
            tenant.rolling() as load,
            traffic(rig, [tenant.app.host], 0.01),
        ):
            for _ in range(rig.scaled(5)):
                floors[side] += measure(rig, bystander, 25, 0.05, land=False)
                if side != "stock":
                    delays[side] += measure(rig, bystander, 25, 0.05)
        loads[side].append(load | setbacks)
    tenant.delete()
    figures = {"floor": spread(floors["stock"]) | {"turns": loads["stock"]}}
    for side, each in delays.items():
        figures[side] = spread(each) | {
            "over_floor": round(statistics.median(each) / statistics.median(floors["stock"]), 3),
            "floor_beside": spread(floors[side]),
            "turns": loads[side],
        }
    return figures
