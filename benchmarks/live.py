"""What requests see, and what they cost, while pods change and the controllers run.

Each side serves the same cluster as a stock ingress pod, at the same moments. A turn has a steady
load, which gives the requests' times, and then a saturating one, which gives their cost.

A side's CPU is that of its whole pod: the controller, nginx's master and workers, and the sidecar.
For HAProxy it includes the watcher that feeds it, and Traefik is one process. The API server, the
application's pods and the clients are not counted.
"""

import collections
import contextlib
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import haproxy_ingress, open_loop, proxies, wrk
from benchmarks.open_loop import Timings
from benchmarks.proxies import Proxy
from benchmarks.rig import (
    VERSIONS,
    Figures,
    Rig,
    background,
    counting_setbacks,
    mean_ratio,
    progress,
)
from tests.lab import REAL_CONTROLLER, web
from tests.lab.apps import App
from tests.lab.process import cpu_seconds, descendants, title, until
from tests.lab.session import Lab

_BACKENDS, _PODS = 3000, 3
_LOADED = 100  # Services that get requests. Their pods fit in nginx's 320 kept-alive connections.
_CHANGES_PER_SECOND, _REQUESTS_PER_SECOND = 5, 300
# Both loads last a multiple of the controller's 3.3 s between syncs.
_WARM_UP_SECONDS, _STEADY_SECONDS, _SATURATED_SECONDS = 2, 20, 10
_TURNS_IN_EACH_ROLE, _TURNS_OF_OTHER_PROXIES = 4, 2
_POD_PORT, _OTHER_PORT = 8080, 8700


class _Cpu(NamedTuple):
    pod: float
    workers: float  # nginx's


def _cpu(proxy: Proxy) -> _Cpu:
    used = {p: cpu_seconds(p) for pid in proxy.pids for p in (pid, *descendants(pid))}
    return _Cpu(sum(used.values()), sum(s for p, s in used.items() if "nginx: worker" in title(p)))


@contextlib.contextmanager
def _counting_cpu(pair: list[Proxy]) -> Iterator[list[_Cpu]]:
    """The list is filled when the block ends."""
    before, used = list(map(_cpu, pair)), []
    yield used
    for then, now in zip(before, map(_cpu, pair), strict=True):
        used.append(_Cpu(now.pod - then.pod, now.workers - then.workers))


def _ranks(seconds: list[float]) -> Figures:
    ordered = sorted(seconds)
    ranks = {"p50_ms": 0.5, "p99_ms": 0.99, "p999_ms": 0.999, "max_ms": 1}
    return {k: round(ordered[round(r * (len(ordered) - 1))] * 1000, 2) for k, r in ranks.items()}


def _tail_ratio(seconds: list[float], stocks: list[float]) -> float:
    return round(_ranks(seconds)["p999_ms"] / _ranks(stocks)["p999_ms"], 3)


class _Comparison:
    """The turns of one side beside stock."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._loaded = rig, rig.apps[: rig.scaled(_LOADED)]
        # The requests that go straight to a pod show how much of the tail is the machine's.
        self._stock, self._own, self._direct = Timings(), Timings(), Timings()
        self._ratios: dict[str, list[float]] = collections.defaultdict(list)

    def turn(self, stock: Proxy, own: Proxy) -> None:
        hosts, pair = [app.host for app in self._loaded], [stock, own]
        ports, earlier = [stock.port, own.port], len(self._own.seconds)
        timings = {stock.port: self._stock, own.port: self._own, _POD_PORT: self._direct}
        wrk.saturate(ports, hosts, _WARM_UP_SECONDS)
        time.sleep(1)
        with _counting_cpu(pair) as steady:
            open_loop.send(timings, hosts, _REQUESTS_PER_SECOND, self._rig.scaled(_STEADY_SECONDS))
        with _counting_cpu(pair) as saturated:
            served = wrk.saturate(ports, hosts, self._rig.scaled(_SATURATED_SECONDS))
        ratios, more = self._ratios, served[1] / served[0]
        ratios["p999"].append(
            _tail_ratio(self._own.seconds[earlier:], self._stock.seconds[earlier:])
        )
        ratios["steady_cpu"].append(steady[1].pod / steady[0].pod)
        ratios["saturated"].append(more * saturated[0].pod / saturated[1].pod)
        if saturated[1].workers:
            ratios["saturated_workers"].append(more * saturated[0].workers / saturated[1].workers)

    def figures(self) -> Figures:
        def of(timings: Timings) -> Figures:
            counts = {"requests": len(timings.seconds), "failed": timings.failed}
            return counts | _ranks(timings.seconds)

        return of(self._own) | {
            "stock": of(self._stock),
            "straight_to_a_pod": of(self._direct),
            "client_late": _ranks(self._own.late),
            "p999_over_stock": _tail_ratio(self._own.seconds, self._stock.seconds),
            "p999_over_stock_by_turn": self._ratios["p999"],
            **{name: mean_ratio(each) for name, each in self._ratios.items() if name != "p999"},
        }


@contextlib.contextmanager
def _changing(rig: Rig) -> Iterator[None]:
    """Each change replaces one pod. Of each five, one is in a Service that gets requests."""
    pods = {
        each["metadata"]["name"]: [pod["addresses"][0] for pod in each["endpoints"]]
        for each in rig.lab.cluster.items("EndpointSlice", rig.namespace)
    }
    loaded, others = rig.apps[: rig.scaled(_LOADED)], rig.apps[rig.scaled(_LOADED) : -1]

    def change(number: int) -> None:
        app = random.choice(others if number % _CHANGES_PER_SECOND else loaded)
        listed = pods[f"{app.name}-1"]
        listed[number % _PODS] = rig.new_address()
        app.set(listed)

    with background(change, 1 / _CHANGES_PER_SECOND) as done:
        yield
    for _ in range(done()):  # the addresses were taken in another process
        rig.new_address()


def _check_that_changes_arrive(rig: Rig, app: App, *sides: Proxy) -> None:
    pods = [rig.new_address() for _ in range(_PODS)]
    app.set(pods)
    for port in (side.port for side in sides):
        until(lambda p=port: web.request(p, "/", None, {"Host": app.host}).outcome in pods, 60, 0.2)


def _proxy(rig: Rig) -> Proxy:
    processes = (rig.ingress.process, rig.sidecar.process)
    return Proxy(rig.ingress.port, [p.pid for p in processes if p and p.poll() is None])


def _of_version(one: Rig, other: Rig, side: str) -> Figures:
    """Two equal pods differ, so they swap roles halfway. LuaJIT compiles other code in each worker,
    by chance, so each turn has new workers."""
    comparison, each = _Comparison(one), one.lab.cluster.each
    setbacks = collections.Counter()
    for stock, own in ((other, one), (one, other)):
        each(lambda job: job[0].become(job[1]), ((stock, "stock"), (own, side)))
        with _changing(one), counting_setbacks(own) as counts:
            for turn in range(max(1, round(_TURNS_IN_EACH_ROLE * one.scale))):
                progress(f"  {side}")
                if turn:
                    each(Rig.renew_workers, (stock, own))
                comparison.turn(_proxy(stock), _proxy(own))
        _check_that_changes_arrive(one, one.apps[-1], _proxy(stock), _proxy(own))
        until(lambda own=own: own.sidecar.health() == "ok")
        setbacks.update(counts)
    return comparison.figures() | dict(setbacks)


def _of_other_proxy(stock: Rig, starting: contextlib.AbstractContextManager[Proxy]) -> Figures:
    comparison = _Comparison(stock)
    with starting as proxy:
        with _changing(stock):
            for _ in range(_TURNS_OF_OTHER_PROXIES):
                comparison.turn(_proxy(stock), proxy)
        _check_that_changes_arrive(stock, stock.apps[-1], _proxy(stock), proxy)
    return comparison.figures()


def compare(lab: Lab, scale: float) -> Figures:
    if not REAL_CONTROLLER:
        progress("skipping live: it needs the real controller")
        return {}
    with lab.pod(0) as first, lab.pod(1) as second:
        one, other = Rig(lab, *first, scale), Rig(lab, *second, scale)
        one.grow(one.scaled(_BACKENDS), _PODS)
        progress("waiting for the controllers' first syncs")
        lab.cluster.each(Rig.start_controller, (one, other))
        figures = {side: _of_version(one, other, side) for side in VERSIONS}
        other.sidecar.stop()
        other.ingress.stop()  # the one that remains has ended as stock
        progress("  haproxy")
        figures["haproxy"] = _of_other_proxy(one, haproxy_ingress.running(one, _OTHER_PORT))
        progress("  traefik")
        traefik = proxies.traefik(lab, one.apps[-1].host, _OTHER_PORT, throttled=True)
        return figures | {"traefik": _of_other_proxy(one, traefik)}
