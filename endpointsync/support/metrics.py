"""Defines the sidecar's Prometheus counters and histograms. The gauges are in api/gauges.py.

No metric here has a label for a backend, so the number of series does not grow with the cluster. In
the help texts, a *push* is a request that sends pod addresses to nginx, and *stock* is
ingress-nginx without endpointsync. The label `plane` is nginx's subsystem: http or stream.
"""

import contextlib
import time
from datetime import datetime
from typing import Protocol

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"endpointsync_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"endpointsync_{name}", meaning, buckets=_BUCKETS, registry=REGISTRY)


EVENT_TO_ACK = _histogram("event_to_ack_seconds", "From a watch event to nginx's acknowledgement.")
TRIGGER_TO_ACK = _histogram(
    "trigger_to_ack_seconds", "From a slice's last-change-trigger-time to the acknowledgement."
)
CONTROLLER_LAG = _histogram(
    "controller_lag_seconds", "For each change, how long the controller was behind."
)
CHANGES = _counter("changes", "Changes of a backend's list.")
CHANGE_LINES_DROPPED = _counter("change_lines_dropped", "Changes that the log had no room for.")
SENT_TO_REMOVED = _counter(
    "requests_to_removed_pods", "HTTP requests sent to a pod that Kubernetes had removed."
)
FAILED_ON_REMOVED = _counter("failed_on_removed_pods", "Those of them that failed.")
SPARED = _counter(
    "spared_requests", "An estimate of those that stock would have sent to a pod we had taken out."
)
PUSHES = _counter("pushes", "Pushes to nginx.", "plane", "result")
LISTS = _counter("lists", "Finished lists, the first included.", "kind")
API_ERRORS = _counter("api_errors", "Failed listings, watches and reads.", "kind")
BAD_OBJECTS = _counter("bad_objects", "Objects found to be partly or wholly unusable.", "kind")
AUDITS = _counter("audits", "Finished audits.")
AUDIT_DIFFERENCES = _counter("audit_differences", "Differences that a check found.", "source")
EJECTIONS = _counter("ejections", "Pods that were ejected, or would have been.", "cause")
TEST_CONNECTS = _counter("pod_probes", "TCP connects that the sidecar has made to pods.")
RESTARTS = _counter("restarts", "Workers that have ended inside this container.", "cause")
TASK_FAILURES = _counter("task_failures", "Internal errors that restarted a task.")

# A series that first appears with its first event would hide that event from increase().
for _kind in ("services", "endpointslices", "ingresses"):
    for _metric in (LISTS, API_ERRORS, BAD_OBJECTS):
        _metric.labels(_kind)
for _source in ("api", "nginx"):
    AUDIT_DIFFERENCES.labels(_source)
for _cause in ("refused", "silent", "unreachable"):
    EJECTIONS.labels(_cause)
PUSH_RESULTS = {
    (plane, result): PUSHES.labels(plane, result)
    for plane in ("http", "stream")
    for result in ("applied", "heartbeat", "conflict", "error")
}


class _Change(Protocol):
    @property
    def seen_at(self) -> float | None: ...
    @property
    def trigger_time(self) -> str: ...


def observe_change(change: _Change, acknowledged_at: float) -> None:
    """Records how long a change of pods took until nginx acknowledged it.

    One histogram counts from the watch event (`seen_at`, on the monotonic clock). The other counts
    from the EndpointSlice's last-change-trigger-time, which another machine's clock has set.
    """
    if change.seen_at is not None:
        EVENT_TO_ACK.observe(acknowledged_at - change.seen_at)
    if change.trigger_time:
        with contextlib.suppress(ValueError, OverflowError):
            began = datetime.fromisoformat(change.trigger_time).timestamp()
            TRIGGER_TO_ACK.observe(max(0, time.time() - began))
