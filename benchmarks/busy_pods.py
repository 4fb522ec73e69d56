"""Cold, hung and failing pods, behind five ways to balance with the same load.

Each pod has four threads for each side. A request takes 5 ms, or 400 ms while the pod is cold.
"""

import asyncio
import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable

from benchmarks import proxies
from benchmarks.rig import Figures, progress
from tests.lab.apps import address
from tests.lab.process import until
from tests.lab.session import Lab
from tests.lab.web import fetch

_PER_SECOND = 100  # for each side
_COLD_REQUESTS = 40
_SLOW_SECONDS, _PATIENCE_SECONDS = 1, 5
_PODS = [address(number) for number in range(24)]
_HAPROXIES = {
    "leastconn": (8500, "leastconn", ""),
    "slowstart": (8600, "roundrobin", "slowstart 10s"),
}
_WARM_SECONDS = 11  # for HAProxy's ramp, and for stock to have the first pods


class Stage:
    def __init__(self, lab: Lab, stack: contextlib.ExitStack) -> None:
        self.lab, self._unused, self.pods = lab, iter(_PODS), _PODS
        self.apps = [lab.app("web", _PODS), lab.app("ewma", _PODS, {"load-balance": "ewma"})]
        (stock, _), (ours, self.sidecar) = (stack.enter_context(lab.pod(n)) for n in range(2))
        self.sidecar.install()
        for ingress in (stock, ours):
            ingress.flags, ingress.free = [], True
            ingress.sync()
        self.sidecar.start(least_busy_namespaces="*")
        web, ewma = (app.host for app in self.apps)
        self.sides = {"least_busy": (ours.port, web)}
        self.sides |= {"round_robin": (stock.port, web), "ewma": (stock.port, ewma)}
        for side, (port, *settings) in _HAPROXIES.items():
            stack.enter_context(proxies.haproxy(lab, _PODS, port, *settings))
            self.sides[side] = (port, web)

    def new(self, count: int, cold: bool = False) -> list[str]:
        pods = [next(self._unused) for _ in range(count)]
        for pod in pods if cold else ():
            self.lab.pods.chill(pod, _COLD_REQUESTS)
        return pods

    def set(self, pods: list[str]) -> None:
        for app in self.apps:
            app.set(pods)
        for pod in sorted({*pods} ^ {*self.pods}, key=lambda pod: pod not in pods):
            for port, *_ in _HAPROXIES.values():
                proxies.set_haproxy_pod(self.lab, port, pod, pod in pods)
        self.pods = pods


def _cold_rollout(stage: Stage) -> None:
    for _ in range(len(stage.pods)):
        stage.set([*stage.pods[1:], *stage.new(1, cold=True)])
        time.sleep(5)


def _scale_up(stage: Stage) -> None:
    stage.set([*stage.pods, *stage.new(2, cold=True)])


# The pods at the start, the seconds of load, and what happens after the first.
_CASES: dict[str, tuple[int, int, Callable[[Stage], None]]] = {
    "cold_rollout": (4, 30, _cold_rollout),
    "scale_up": (2, 16, _scale_up),
    "hung_pod": (3, 16, lambda stage: stage.lab.pods.hang(stage.pods[0])),
    "failing_pod": (3, 16, lambda stage: stage.lab.pods.fail(stage.pods[0])),
}


async def _is_bad(side: str, port: int, host: str) -> bool:
    began = time.monotonic()
    text = await fetch(port, "/?threads=1", f"Host: {host}\r\nSide: {side}\r\n", _PATIENCE_SECONDS)
    return text[9:12] != "200" or time.monotonic() - began > _SLOW_SECONDS


async def _load(side: str, port: int, host: str, seconds: int) -> int:
    began, requests = time.monotonic(), []
    for number in range(seconds * _PER_SECOND):
        await asyncio.sleep(began + number / _PER_SECOND - time.monotonic())
        requests.append(asyncio.create_task(_is_bad(side, port, host)))
    return sum(await asyncio.gather(*requests))


async def _round(stage: Stage, seconds: int, play: Callable[[Stage], None]) -> Figures:
    loads = {s: asyncio.create_task(_load(s, *to, seconds)) for s, to in stage.sides.items()}
    await asyncio.sleep(1)
    await asyncio.to_thread(play, stage)
    return {"requests": seconds * _PER_SECOND} | {side: await each for side, each in loads.items()}


def _spread(stage: Stage) -> float:
    """How far the furthest of four equal pods is from its share."""
    stage.set(stage.new(4))
    until(lambda: stage.sidecar.holds(stage.apps[0].backend, *stage.pods))
    counts, (port, host) = stage.lab.pods.count(*stage.pods), stage.sides["least_busy"]
    command = ["wrk", "-t1", "-c16", "-d3", "-H", f"Host: {host}", f"http://127.0.0.1:{port}/"]
    subprocess.run(command, check=True, capture_output=True)
    return round(max(abs(each / statistics.mean(counts()) - 1) for each in counts()), 3)


def compare(lab: Lab, _: float) -> Figures:
    """For each case, the requests that were slow or failed."""
    figures: Figures = {}
    with contextlib.ExitStack() as stack:
        stage = Stage(lab, stack)
        for name, (count, seconds, play) in _CASES.items():
            progress(f"  {name}")
            stage.set(stage.new(count))
            time.sleep(_WARM_SECONDS)
            figures[name] = asyncio.run(_round(stage, seconds, play))
            lab.pods.reset()
        return figures | {"spread": _spread(stage)}
