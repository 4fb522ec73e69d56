"""Computes the Prometheus metrics that describe the sidecar's present state, anew at each scrape.

A *plane* is nginx's http or stream subsystem, and a backend is one port of one Service. The ingress
controller *posts* its lists of pods to nginx at the end of each sync. nginx uses the sidecar's
lists instead for as long as the sidecar renews its *lease*. A ready pod is *withheld* until nginx
has loaded a changed *rule*, such as an Ingress, and *ejected* while it accepts no connection.
"""

import collections
import heapq
import math
import time
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from endpointsync.api import health, status
from endpointsync.api.diagnosis import EMPTY
from endpointsync.api.survey import Survey
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar

# The limits on the series of `backends_waiting` and `backend_failing`, for each plane.
_MOST_AWAITED, _MOST_FAILING = 20, 100
# Each metric's help text and labels. A name that ends in _total is a counter that nginx keeps.
_FAMILIES = {
    "info": ("The version and the mode, or paused.", ["version", "mode"]),
    "healthy": ("Whether nothing keeps nginx from following the cluster.", []),
    "setting_problems": ("Settings that are being ignored.", []),
    "watch_age_seconds": ("Time since the view was last proven current.", ["kind"]),
    "backends": ("Backends by whose list they have, and why.", ["plane", "state", "reason"]),
    "backends_waiting": (
        "Backends with withheld pods, for the changes that hold back the most.",
        ["plane", "object"],
    ),
    "backends_differing": ("Backends whose list differs from the controller's.", ["plane"]),
    "controller_behind_seconds": ("The age of the oldest change that is not posted.", ["plane"]),
    "rule_unloaded_seconds": ("The age of each edit that nginx may not have loaded.", ["object"]),
    "backends_failing": ("Backends that are empty, held back, or whose pods all fail.", ["plane"]),
    "backend_failing": ("One for each of those, up to 100.", ["plane", "backend", "cause"]),
    "ejected_seconds": (
        "For each pod that is ejected, or would be in shadow mode, the time since.",
        ["plane", "backend", "peer", "cause", "mode"],
    ),
    "lease_age_seconds": ("Time since the lease was last renewed.", ["plane"]),
    "dict_capacity_bytes": ("The size of our shared dict.", ["plane"]),
    "dict_used_bytes": ("The pages in use in our shared dict.", ["plane"]),
    "lua_errors_total": ("Errors in our Lua module.", ["plane"]),
}


class Gauges(Collector):
    """Turns the sidecar's state into samples for one scrape. `surveys` must have diagnosed all
    backends."""

    def __init__(self, sidecar: Sidecar, surveys: Mapping[Plane, Survey]) -> None:
        self._sidecar = sidecar
        self._surveys = surveys

    def collect(self) -> list[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"endpointsync_{name}", meaning, labels=labels
            )
            for name, (meaning, labels) in _FAMILIES.items()
        }
        for name, labels, value in self._samples():
            if math.isfinite(value):
                families[name].add_metric(labels, value)
        return list(families.values())

    def _samples(self) -> Iterator[tuple[str, list[str], float]]:
        sidecar, now = self._sidecar, time.monotonic()
        yield "info", [status.VERSION, "paused" if sidecar.paused else sidecar.settings.mode], 1
        yield "healthy", [], not health.problem(sidecar)
        yield "setting_problems", [], len(sidecar.setting_problems + sidecar.ignored_variables)
        if sidecar.engine is None:
            return
        for kind, watcher in sidecar.engine.watchers.items():
            yield "watch_age_seconds", [kind.plural], now - watcher.fresh_as_of
        # These series exist only while some edit is newer than nginx's last reload. An edit from
        # before the reload is probably loaded, but in a quiet cluster the evidence for that can
        # take days, and its age would grow all that time.
        unloaded = status.maybe_unloaded(sidecar) if status.unloaded_rule(sidecar) else None
        for each in unloaded["changes"] if unloaded else ():
            yield "rule_unloaded_seconds", [each["object"]], each["age_seconds"]
        for plane, found in self._surveys.items():
            yield from self._failing(plane, found)
            for (state, reason), count in found.states.items():
                yield "backends", [plane.name, state, reason or ""], count
            awaited = collections.Counter(found.waiting_for.values())
            for label, count in awaited.most_common(_MOST_AWAITED):
                yield "backends_waiting", [plane.name, label], count
            yield "backends_differing", [plane.name], len(found.differing)
            if status.is_comparable(sidecar, plane):
                yield (
                    "controller_behind_seconds",
                    [plane.name],
                    status.behind_seconds(sidecar, plane),
                )
            for each in status.ejections(plane):
                labels = [plane.name, each["backends"][0], each["peer"], each["cause"]]
                yield (
                    "ejected_seconds",
                    [*labels, "enforce" if each["in_effect"] else "shadow"],
                    each["age_seconds"],
                )
            yield "lease_age_seconds", [plane.name], now - plane.pusher.lease.renewed_at
            if reply := plane.nginx_state:
                yield "dict_capacity_bytes", [plane.name], reply.dict_bytes
                yield "dict_used_bytes", [plane.name], reply.dict_bytes - reply.dict_free_bytes
                yield "lua_errors_total", [plane.name], reply.errors

    def _failing(self, plane: Plane, found: Survey) -> Iterator[tuple[str, list[str], float]]:
        """Yields the number of failing backends, and a series for each up to the limit. Empty
        backends come last, because a cluster can have many that are empty on purpose."""
        yield "backends_failing", [plane.name], len(found.failing)
        failing = ((cause == EMPTY, name, cause) for name, cause in found.failing.items())
        for _, name, cause in heapq.nsmallest(_MOST_FAILING, failing):
            yield "backend_failing", [plane.name, name, cause], 1
