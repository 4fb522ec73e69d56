"""An ingress pod that can switch between stock and endpointsync, and the cluster that it serves."""

import collections
import contextlib
import itertools
import json
import math
import multiprocessing
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from tests.lab import REAL_CONTROLLER, ROOT
from tests.lab.apps import App, address
from tests.lab.ingress import Ingress
from tests.lab.load import Load, Sample
from tests.lab.process import until
from tests.lab.scripted import View
from tests.lab.session import Lab
from tests.lab.sidecar import Sidecar

Figures = dict[str, Any]
# The checkouts that are measured, by the name of their side. --beside adds "other".
VERSIONS = {"endpointsync": ROOT}
_BEGAN = time.monotonic()
_BACKGROUND_SECONDS = 3600
_PODS_WHEN_POSTED = 8
_FORGET = """
local dict = ngx.shared.endpointsync_http
for _, key in ipairs(dict and dict:get_keys(0) or {}) do
  if key:find("^backend:") or key == "changes" or key == "rule_digests" then dict:delete(key) end
  if key == "has_changes" then dict:set(key, 0) end
end
"""


def progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


def sides(with_stock: bool = REAL_CONTROLLER) -> list[str]:
    """The stand-in for the controller says nothing about how soon stock has a change."""
    return ["stock", *VERSIONS] if with_stock else [*VERSIONS]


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


def mean_ratio(ratios: Sequence[float]) -> Figures:
    """Returns the geometric mean of these turns, and its standard error."""
    mean = statistics.geometric_mean(ratios)
    error = mean * statistics.stdev(map(math.log, ratios)) / len(ratios) ** 0.5
    return {"turns": len(ratios), "ratio": round(mean, 3), "error": round(error, 3)}


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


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

    def grow(self, count: int, pods: int) -> None:
        """Adds Services until there are so many. Each has an Ingress and so many pods."""
        progress(f"growing from {len(self.apps)} Services to {count}")
        names = [f"app{n}" for n in range(len(self.apps), count)]
        added = [App(self.lab.cluster, name, namespace=self.namespace) for name in names]
        work = [(app, [self.new_address() for _ in range(pods)]) for app in added]
        # Each cluster IP takes the API server longer to allocate than the one before.
        spec = {"clusterIP": "None"} if count > 5000 else None
        self.lab.cluster.each(lambda job: job[0].create(job[1], spec=spec), work, 16)
        self.apps += added

    def grow_and_post(self, count: int) -> bytes:
        """Grows the cluster, sends nginx its backends in the controller's place, and returns that
        request's body (the *post*). The real controller would take too long, because its sync time
        grows with the square of the number of Services."""
        self.forget_last_sidecar()
        self.grow(self.scaled(count), _PODS_WHEN_POSTED)
        view, backends = View(self.lab.cluster), []
        for app in self.apps:
            app.host = app.backend  # the scripted nginx takes a backend's name as a host
            backends.append(view.backend(app.backend, (app.namespace, app.name), app.port, {}))
        post = json.dumps(backends, separators=(",", ":")).encode()
        self.ingress.post(post)
        return post

    def start_controller(self) -> None:
        """Starts the controller with its default flags, and lets it sync freely."""
        self.ingress.flags, self.ingress.free, self.ingress.patience = [], True, 600
        self.sidecar.install()
        self.ingress.sync()

    def renew_workers(self) -> None:
        """Reloads nginx, and waits until the old workers have exited."""
        self.ingress.reload()
        until(lambda: not self.ingress.workers("is shutting down"), 300)

    def forget_last_sidecar(self) -> None:
        """Stops the sidecar, and removes what it has left in nginx and on the volume.

        The next one then starts as in a new pod. Otherwise it would find that Ingresses have
        changed in between, and hold back every new pod until the controller has synced twice.
        """
        self.sidecar.stop()
        shutil.rmtree(self.ingress.mount / "state", ignore_errors=True)
        if (self.ingress.mount / "token").exists():
            self.sidecar.control("release", {})
            self.ingress.lua(_FORGET)

    def become(self, side: str) -> None:
        """Takes "stock", or a key of VERSIONS. Stock has no loader, so it runs none of our Lua."""
        ours = side != "stock"
        self.forget_last_sidecar()
        self.sidecar.env["PYTHONPATH"] = str(VERSIONS.get(side, ROOT))
        if ours:
            self.sidecar.install()
        else:
            (self.ingress.mount / "safe.lua").unlink(missing_ok=True)
        self.renew_workers()
        expected = 401 if ours else 404
        until(lambda: self.sidecar.control("state", Authorization=None).status == expected, 300)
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
def traffic(rig: Rig, hosts: list[str], pause: float) -> Iterator[list[Sample]]:
    """Sends load from a process of its own, from before the block. The list is filled after it."""

    def run(pipe: Connection) -> None:
        with Load(rig.ingress.port, hosts, pause, seconds=900) as load:
            pipe.send("started")
            pipe.poll(900)
        pipe.send(load.samples)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run, args=(theirs,), daemon=True)
    process.start()
    theirs.close()  # so that reading fails, rather than hangs, if that process dies
    ours.recv()
    samples: list[Sample] = []
    try:
        yield samples
    finally:
        ours.send(None)
        samples += ours.recv()
        process.join()


@contextlib.contextmanager
def counting_setbacks(rig: Rig) -> Iterator[Figures]:
    """A hand-back is the end of a lease, or of our hold on one backend."""
    earlier, figures = len(rig.sidecar.logs()), {}
    yield figures
    lines = collections.Counter(each["message"] for each in rig.sidecar.logs()[earlier:])
    figures["workers_replaced"] = lines["the worker before this one has ended"]
    figures["hand_backs"] = lines["the lease has ended"] + lines["left to the controller"]
