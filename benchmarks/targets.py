"""The targets, each as a ratio or a count from one run."""

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.rig import Figures

_NOISE = 1.1  # two runs of the same code differ too, so this much over another checkout is allowed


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
            f"{self.measure:<58}{self.value:>9.3f}  {wanted:<14}{'met' if self.met else 'MISSED'}"
        )


def evaluate(figures: Figures) -> list[Target]:
    """Leaves out those whose scenarios have not run."""
    found = []

    def get(path: str) -> float:
        value = figures
        for key in path.split():
            value = value[key]
        return float(value)  # type: ignore[arg-type]

    def add(measure: str, value: Callable[[], float], bound: float, at_least: bool = False) -> None:
        with contextlib.suppress(KeyError):
            found.append(Target(measure, round(value(), 3), bound, at_least))

    def ratio(measure: str, top: str, bottom: str, bound: float, at_least: bool = False) -> None:
        add(measure, lambda: get(top) / get(bottom), bound, at_least)

    def plain(measure: str, path: str, bound: float, at_least: bool = False) -> None:
        add(measure, lambda: get(path), bound, at_least)

    for name in ("quiet", "churn"):
        for rank, bound in (("p50", 1.2), ("p99", 2)):
            ours, floor = f"{name} endpointsync {rank}_ms", f"{name} floor {rank}_ms"
            ratio(f"{name}: {rank} over the floor", ours, floor, bound)
    plain("quiet: sidecar peak memory, MiB", "quiet sidecar_peak_mib", 100)
    for name, bound in (("quiet", 100), ("storm", 1000)):
        stock, ours = f"{name} stock p50_ms", f"{name} endpointsync p50_ms"
        ratio(f"{name}: p50, times faster than stock", stock, ours, bound, True)
    plain("storm: failed requests", "storm endpointsync failed", 0)
    for name in ("burst_50", "burst_1000"):
        ratio(
            f"{name}: last over the floor",
            f"{name} endpointsync p50_ms",
            f"{name} floor p50_ms",
            1.5,
        )
    ratio("streams: fifty_ports over one", "streams fifty_ports p50_ms", "streams one p50_ms", 10)
    ours, stock = (f"drain {side} max_ms" for side in ("endpointsync", "stock"))
    ratio("drain: a bystander's worst delay over stock's", ours, stock, 0.1)
    plain("drain: workers replaced", "drain endpointsync workers_replaced", 0)
    plain("drain: hand-backs", "drain endpointsync hand_backs", 0)
    for state in ("draining", "waiting"):
        plain(f"event_cost: with 3,000 {state}, over none", f"event_cost endpointsync {state}", 1.2)
    add(
        "quiet: p50 over the floor, over the other checkout's",
        lambda: (
            get("quiet endpointsync p50_ms")
            / get("quiet floor p50_ms")
            / (get("quiet other p50_ms") / get("quiet other_floor p50_ms"))
        ),
        _NOISE,
    )
    for measure, path in (
        ("storm: p50", "storm {} p50_ms"),
        ("drain: a bystander's p50", "drain {} p50_ms"),
        ("drain: a bystander's worst delay", "drain {} max_ms"),
        ("cpu_3000: the sidecar's CPU", "cpu_3000 {} sidecar p50_ms"),
    ):
        ours, other = path.format("endpointsync"), path.format("other")
        ratio(f"{measure}, over the other checkout's", ours, other, _NOISE)
    ours, other = (f"backlog {side} per_cpu_second" for side in ("endpointsync", "other"))
    ratio("backlog: CPU per change, over the other checkout's", other, ours, _NOISE)
    for name, row in figures.get("deploys", {}).items():
        if name.startswith("slow_answers"):
            ours, stock = (row[s]["failed"] + row[s]["delayed"] for s in ("endpointsync", "stock"))
            found.append(Target(f"deploys: {name}, failed or delayed", ours, stock, False))
        elif name != "own_guarding_edit":  # that one is held back, and fails as in stock
            plain(f"deploys: {name}, failed", f"deploys {name} endpointsync failed", 0)
    if rows := figures.get("deploys"):  # a starved client spoils the run
        behind = max(row["client_behind_s"] for row in rows.values())
        found.append(Target("deploys: seconds that a client fell behind", behind, 1, False))
    plain("request_cost: the controller's list, µs", "request_cost few level added_us", 0.2)
    for table, case in itertools.product(
        ("few", "full"), ("not_covered", "wildcard", "covered", "on_trial")
    ):
        plain(
            f"request_cost: {case}, {table} table, µs", f"request_cost {table} {case} added_us", 2
        )
    for case, base, bound in (
        ("large_cluster", "one_host", 1.2),
        ("full_table", "large_cluster", 1.2),
        ("hosts_320", "hosts_40", 8),
    ):
        top, bottom = f"edit_cost {case} p50_ms", f"edit_cost {base} p50_ms"
        ratio(f"edit_cost: {case} over {base}", top, bottom, bound)
    plain("starved: failed requests", "starved endpointsync failed", 0)
    plain("starved: seconds behind stock", "starved endpointsync most_seconds_behind_stock", 3)
    for part in ("sidecar", "nginx"):
        large, small = (f"cpu_30000 {size} {part} p50_ms" for size in ("large", "small"))
        ratio(f"CPU per change, 30,000 over 3,000 backends: {part}", large, small, 1.2)
    for state, bound in (("idle", 0.99), ("changing", 0.97)):
        plain(f"throughput over stock: {state}", f"throughput {state} ratio", bound, True)
    add(
        "shared locks that we add to a request",
        lambda: (
            max(get(f"locks {each}") for each in ("endpointsync", "not_covered", "covered"))
            - get("locks stock")
        ),
        0,
    )
    for side in ("traefik", "traefik_unthrottled"):
        theirs, ours = f"quiet {side} p50_ms", "quiet endpointsync p50_ms"
        ratio(f"quiet: p50, times faster than {side}", theirs, ours, 100, True)
    for rank, bound in (("p50", 1.5), ("p99", 3)):
        ours, floor = (f"heavy_tenant {side} {rank}_ms" for side in ("endpointsync", "floor"))
        ratio(f"heavy_tenant: a bystander's {rank} over the floor", ours, floor, bound)
    for measure, path, bound in (
        ("sticky_tenant: a bystander's p90", "sticky_tenant {} p90_ms", 2),
        ("refusing_grpc: a bystander's median", "refusing_grpc {} p50_ms", 2),
        ("stall_30000: a worker's peak memory", "stall_30000 {} worker_peak_mib", 1),
        ("worker_30000: start-up CPU", "worker_30000 {} p50_ms", 1.2),
    ):
        ratio(f"{measure} over stock's", path.format("endpointsync"), path.format("stock"), bound)
    plain("restart_50000: lapses of the lease", "restart_50000 endpointsync lapses", 0)
    plain("throughput with ejection over that without", "eject_cost idle ratio", 0.98, True)
    plain("dead_pods: failed requests", "dead_pods lost_node ejecting failed", 0)
    plain("dead_pods: the longest request, s", "dead_pods lost_node ejecting longest_s", 3)
    for side, measure in itertools.product(("nginx", "haproxy"), ("slow", "failed")):
        ours, theirs = (f"dead_pods lost_node {each} {measure}" for each in ("ejecting", side))
        add(f"dead_pods: {measure}, less those of {side}", lambda: get(ours) - get(theirs), -1)  # noqa: B023
    for case in ("cold_rollout", "scale_up", "hung_pod", "failing_pod"):
        ours, stock = (f"busy_pods {case} {side}" for side in ("least_busy", "round_robin"))
        ratio(f"{case}: slow or failed over stock's", ours, stock, 0.1)
        others = [
            f"busy_pods {case} {s}" for s in ("round_robin", "ewma", "leastconn", "slowstart")
        ]
        add(f"{case}: those less the best other's", lambda: get(ours) - min(map(get, others)), 0)  # noqa: B023
    plain("least busy: an equal pod's distance from its share", "busy_pods spread", 0.1)
    plain("throughput with least busy over that without", "least_busy_cost idle ratio", 0.97, True)
    for fault, bound in (("crash", 0.3), ("lost_node", 2)):
        plain(f"dead_pods: {fault}, seconds until out", f"dead_pods {fault} ejecting out_s", bound)
        plain(f"dead_pods: {fault}, seconds until back", f"dead_pods {fault} ejecting back_s", 2)
    plain("cold_5000: sidecar peak memory, MiB", "cold_5000 sidecar_peak_mib", 100)
    large, small = (f"cold_{size} sidecar_peak_mib" for size in (50000, 5000))
    ratio("cold_50000: memory over cold_5000", large, small, 10)
    for name in ("cold_5000", "cold_50000"):

        def start(name: str = name) -> float:
            own = get(f"{name} to_healthy p50_ms") - get(f"{name} interpreter p50_ms")
            return own / get(f"{name} bare_list p50_ms")

        add(f"{name}: start, less the interpreter's, over a bare list", start, 3)
    plain("idle: percent of a core", "idle percent_of_a_core", 0.5)
    for name in ("stall_3000", "stall_30000"):
        ratio(
            f"{name}: longest request over stock's",
            f"{name} endpointsync max_ms",
            f"{name} stock max_ms",
            0.2,
        )
        ours, stock = (f"{name} {side} arrival mean_ms" for side in ("endpointsync", "stock"))
        ratio(f"{name}: a post's arrival over stock's", ours, stock, 1)
    return found
