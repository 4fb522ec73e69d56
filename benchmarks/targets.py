"""The targets, each as a ratio or a count from one run."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.rig import Figures


class Target(NamedTuple):
    measure: str
    value: float
    bound: float
    at_least: bool

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.at_least else self.value <= self.bound

    def __str__(self) -> str:
        wanted = f"{'at least' if self.at_least else 'at most'} {self.bound:g}"
        return (
            f"{self.measure:<62}{self.value:>9.3f}  {wanted:<14}{'met' if self.met else 'MISSED'}"
        )


class _Targets(list[Target]):
    """A path is a scenario and then keys of its figures, with spaces between them."""

    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def get(self, path: str) -> Any:
        value = self._figures
        for key in path.split():
            value = value[key]
        return value

    def add(
        self, measure: str, value: Callable[[], float], bound: float, at_least: bool = False
    ) -> None:
        """Leaves the target out if its scenario has not run."""
        with contextlib.suppress(KeyError):
            self.append(Target(measure, round(value(), 3), bound, at_least))

    def plain(self, measure: str, path: str, bound: float, at_least: bool = False) -> None:
        self.add(measure, lambda: self.get(path), bound, at_least)

    def ratio(self, measure: str, top: str, bottom: str, bound: float) -> None:
        self.add(measure, lambda: self.get(top) / self.get(bottom), bound)

    def over_best(self, measure: str, own: str, others: list[str], bound: float) -> None:
        self.add(measure, lambda: self.get(own) - min(map(self.get, others)), bound)


def _of_traffic(found: _Targets, side: str) -> None:
    def failed_in_deploys() -> int:
        """A deploy with a guarding edit of its own is held back, and fails as in stock."""
        rows = found.get("deploys").items()
        return sum(row[side]["failed"] for name, row in rows if name != "own_guarding_edit")

    found.add("deploys: failed requests", failed_in_deploys, 0)
    found.plain("storm: failed requests", f"storm {side} failed", 0)
    for name, bound in (("quiet", 1.25), ("heavy_tenant", 1.5)):
        found.plain(f"{name}: median delay over the floor", f"{name} {side} over_floor", bound)
    own, stock = f"drain {side} max_ms", "drain stock max_ms"
    found.ratio("drain: a bystander's worst delay over stock's", own, stock, 0.05)
    found.plain("live: p99.9 over stock's", f"live {side} p999_over_stock", 0.1)
    rate = "requests for each CPU second over stock's"
    found.plain(f"live: {rate}", f"live {side} saturated ratio", 1, at_least=True)
    found.plain(f"throughput: {rate}", f"throughput {side} ratio", 0.98, at_least=True)


def _of_sizes(found: _Targets, side: str) -> None:
    for name in ("start_5000", "start_50000"):
        found.plain(f"{name}: over a bare list", f"{name} {side} over_bare_list", 3)
    found.plain("start_5000: the sidecar's peak, MiB", f"start_5000 {side} sidecar_peak_mib", 100)
    path = f"start_50000 {side} backends_not_fitting"
    found.plain("start_50000: backends that do not fit the default dict", path, 0)
    for name, seconds in (("commands_5000", 0.3), ("commands_50000", 1)):
        for measure, key, bound in (
            ("the slowest, s", "seconds", seconds),
            ("the longest delay of a push, ms", "push_delay_ms", 20),
        ):
            path = f"{name} {side} {key}"
            found.add(f"{name}: {measure}", lambda p=path: max(found.get(p).values()), bound)


def _of_dead_pods(found: _Targets) -> None:
    found.plain("dead_pods: failed requests", "dead_pods lost_node ejecting failed", 0)
    found.plain("dead_pods: the longest request, s", "dead_pods lost_node ejecting longest_s", 3)
    for count in ("slow", "failed"):
        own, *others = (
            f"dead_pods lost_node {s} {count}" for s in ("ejecting", "nginx", "haproxy")
        )
        found.over_best(f"dead_pods: {count}, less the best other proxy's", own, others, -1)
    for fault, bound in (("crash", 0.3), ("lost_node", 2)):
        path = f"dead_pods {fault} ejecting"
        found.plain(f"dead_pods: {fault}, seconds until out", f"{path} out_s", bound)
        found.plain(f"dead_pods: {fault}, seconds until back", f"{path} back_s", 2)


def _of_busy_pods(found: _Targets) -> None:
    sides = ("least_busy", "round_robin", "ewma", "leastconn", "slowstart")
    for case in ("cold_rollout", "scale_up", "hung_pod", "failing_pod"):
        own, *others = (f"busy_pods {case} {side}" for side in sides)
        found.ratio(f"busy_pods: {case}, slow or failed over stock's", own, others[0], 0.1)
        found.over_best(f"busy_pods: {case}, those less the best other's", own, others, 0)
    found.plain("busy_pods: an equal pod's distance from its share", "busy_pods spread", 0.1)


def evaluate(figures: Figures, side: str) -> list[Target]:
    """Returns the targets of one checkout, from the scenarios that have measured it."""
    found = _Targets(figures)
    _of_traffic(found, side)
    _of_sizes(found, side)
    if side == "endpointsync":
        _of_dead_pods(found)
        _of_busy_pods(found)
    return list(found)
