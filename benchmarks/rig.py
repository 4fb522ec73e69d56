"""An ingress pod that can switch between stock and endpointsync, and the cluster that it serves."""

import collections
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tests.lab import ROOT
from tests.lab.apps import App, address
from tests.lab.ingress import Ingress
from tests.lab.process import until
from tests.lab.released import RELEASED_TREE
from tests.lab.session import Lab
from tests.lab.sidecar import Sidecar

Figures = dict[str, Any]
_BEGAN = time.monotonic()
_BACKGROUND_SECONDS = 3600
_FORGET_ENTRIES = """
local dict = ngx.shared.endpointsync_http
for _, key in ipairs(dict:get_keys(0)) do
  if key:find("^backend:") then dict:delete(key) end
end
"""


def progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


def spread(seconds: Sequence[float]) -> Figures:
    ordered = sorted(round(each * 1000, 2) for each in seconds)
    return {
        "count": len(ordered),
        "min_ms": ordered[0],
        "p50_ms": round(statistics.median(ordered), 2),
        "p90_ms": ordered[round(0.9 * (len(ordered) - 1))],
        "p99_ms": ordered[round(0.99 * (len(ordered) - 1))],
        "max_ms": ordered[-1],
    }


class Rig:
    def __init__(self, lab: Lab, ingress: Ingress, sidecar: Sidecar, scale: float) -> None:
        self.lab, self.ingress, self.sidecar, self.scale = lab, ingress, sidecar, scale
        sidecar.patience = 300
        self.apps: list[App] = []
        self.namespace = "shop"  # of the apps
        self._addresses = itertools.count()

    def scaled(self, number: int) -> int:
        return max(2, round(number * self.scale))

    def new_address(self) -> str:
        """One that no pod has had lately. Those from 30,000 on are left to the scenarios."""
        return address(next(self._addresses) % 30_000)

    def grow(self, count: int, pods: int, exposed: bool) -> None:
        progress(f"growing from {len(self.apps)} Services to {count}")
        names = [f"app{n}" for n in range(len(self.apps), count)]
        added = [App(self.lab.cluster, name, namespace=self.namespace) for name in names]
        work = [(app, [self.new_address() for _ in range(pods)]) for app in added]
        # Each cluster IP takes the API server longer to allocate than the one before.
        spec = {"clusterIP": "None"} if count > 5000 else None
        self.lab.cluster.each(
            lambda job: job[0].create(job[1], None, spec, None, exposed), work, 16
        )
        self.apps += added

    def forget_entries(self) -> None:
        """As in a new pod."""
        self.sidecar.control("release", {})
        self.ingress.lua(_FORGET_ENTRIES)

    def become(self, side: str) -> None:
        """One of stock, released and endpointsync."""
        self.switch(side != "stock", RELEASED_TREE if side == "released" else ROOT)

    def switch(self, ours: bool, tree: Path = ROOT) -> None:
        """Stock has no loader, so nginx runs none of our Lua."""
        self.sidecar.stop()
        if self.sidecar.env["PYTHONPATH"] != str(tree):
            self.forget_entries()  # one version need not read another's
            self.sidecar.env["PYTHONPATH"] = str(tree)
        if ours:
            self.sidecar.install()
        else:
            (self.ingress.mount / "safe.lua").unlink(missing_ok=True)
        self.ingress.reload()
        expected = 401 if ours else 404
        until(lambda: self.sidecar.control("state", Authorization=None).status == expected, 300)
        until(lambda: not self.ingress.workers("is shutting down"), 300)
        if ours:
            self.sidecar.start()


@contextlib.contextmanager
def background(step: Callable[[int], object], interval: float) -> Iterator[Callable[[], int]]:
    """Repeats `step` in a process of its own, which keeps it from holding up the measuring one.

    Yields a function that tells how many steps are done.
    """
    context = multiprocessing.get_context("fork")
    stopped, done = context.Event(), context.Value("i", 0)

    def repeat() -> None:
        began = time.monotonic()
        for number in range(int(_BACKGROUND_SECONDS / interval)):
            if stopped.wait(max(0, began + number * interval - time.monotonic())):
                return
            step(number)
            done.value = number + 1

    process = context.Process(target=repeat, daemon=True)
    process.start()
    try:
        yield lambda: int(done.value)
    finally:
        stopped.set()
        process.join()
    assert process.exitcode == 0, "a background job has failed"


@contextlib.contextmanager
def counting_setbacks(rig: Rig) -> Iterator[Figures]:
    """A hand-back is the end of a lease, or of our hold on one backend."""
    earlier, figures = len(rig.sidecar.logs()), {}
    yield figures
    lines = collections.Counter(each["message"] for each in rig.sidecar.logs()[earlier:])
    leases = max(lines["claimed"], lines["the lease has ended"])  # the release logs no end
    figures["workers_replaced"] = lines["the worker before this one has ended"]
    figures["hand_backs"] = leases + lines["left to the controller"]
