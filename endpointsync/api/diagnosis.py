"""Says in one sentence why a backend fails requests: it has no ready pod, its ready pods are held
back, or its pods fail. `explain`, `backends`, `status` and the metrics use the result.

A backend is one port of one Service, and a *peer* is a pod's "address:port". The backend's `entry`
has the sidecar's list of peers, and its `controller_backend` has the ingress controller's. A
backend that is left to the controller (`ControllerOwned`) has no entry. A *plane* is nginx's http
or stream subsystem.

While nginx has yet to load a changed Ingress, ConfigMap or Service, the requests that the change
affects (*covers*) may not use pods that became ready after it. Those pods are *withheld*, or held
back, and a `Withholding` describes them.
"""

import collections
import math
import time
from typing import NamedTuple

from endpointsync.model import peers, resolve
from endpointsync.model.backend import Backend, ControllerOwned
from endpointsync.model.objects import Endpoint, Slice, State
from endpointsync.model.reasons import MEANING, Reason
from endpointsync.model.resolve import Options, Target
from endpointsync.model.snapshot import Snapshot
from endpointsync.model.withheld import Withholding
from endpointsync.nginx.plane import Plane
from endpointsync.observe.failures import Failed, Failures

EMPTY, WITHHELD = "empty", "withheld"
# A larger backend counts as failing once this many of its pods have failed since its last success.
_ENOUGH_PODS = 10
_NO_PORT = "the slice has no usable port for this backend"
_OUTDATED = "Kubernetes has removed what nginx still uses, and the controller has yet to catch up"
# For each kind of failure: the wording for one pod, the wording for several, and the likely cause
# if all pods fail in that way.
_WORDS = {
    "refused": (
        "refuses connections",
        "refuse connections",
        "nothing listens there, so check the Service's targetPort, and look for crashes",
    ),
    "timed-out": (
        "times out",
        "time out",
        "look for a hung or overloaded application, a lost node or a NetworkPolicy",
    ),
    "reset": (
        "ends connections without an answer",
        "end connections without an answer",
        "look for crashes, and check the Ingress's backend-protocol",
    ),
    "5xx": ("answers with 5xx", "answer with 5xx", "look at the application's own log"),
}


class Diagnosis(NamedTuple):
    cause: str  # EMPTY, WITHHELD, or the commonest kind of failure
    # True if the backend has no pod to use, or if all its pods (or _ENOUGH_PODS) have failed since
    # the last request that succeeded. For WITHHELD, this is about the covered requests only.
    is_total: bool
    sentence: str


def why_left_out(
    endpoint: Endpoint, each: Slice, target: Target | Reason | None, options: Options
) -> str:
    """Says why an endpoint of the EndpointSlice `each` is not in the backend's list, or returns ""
    if nothing keeps it out. `target` is the Service's port, or the reason why there is none to
    use."""
    if not resolve.is_used(each, options):
        return "the slice's name does not start with the Service's"
    if endpoint.state is not State.READY:
        return str(endpoint.state.value)
    if not isinstance(target, Target):
        return MEANING[target] if target else "the Service or its port does not exist"
    if not resolve.slice_ports(target, each):
        return _NO_PORT
    zone = resolve.slice_zone(target.service, each, options)
    if zone and zone not in endpoint.zones:
        return f"hinted for {', '.join(endpoint.zones)}, not {zone}"
    return ""


def _why_empty(backend: Backend, snapshot: Snapshot) -> str:
    target, slices = backend.target(snapshot.cache), snapshot.cache.slices(backend.service)
    if not isinstance(target, Target):
        return "the Service, or the port that the Ingress names, does not exist"
    pods = [(endpoint, each) for each in slices for endpoint in each.endpoints]
    ready = [pod for pod in pods if pod[0].state is State.READY]
    if not pods and target.service.has_selector:
        return "no running pod matches the Service's selector"
    if not pods:
        return "the Service has no selector, and no slice lists a pod for it"
    if not ready:
        states = collections.Counter(endpoint.state.value for endpoint, _ in pods)
        return f"no pod is ready ({'; '.join(f'{n} {state}' for state, n in states.items())})"
    reasons = {why_left_out(*pod, target, snapshot.options) for pod in ready}
    if reasons == {_NO_PORT}:
        return f"no slice has the port; check that the pods have one named {target.port.target!r}"
    return f"its ready pods are left out: {min(reasons)}"


def _pods(failing: int, total: int, is_total: bool) -> str:
    if failing == total and (is_total or total == 1):
        return {1: "its only pod", 2: "both pods"}.get(total, f"all {total} pods")
    return f"all {failing} pods that were tried" if is_total else f"{failing} of {total} pods"


def why_failing(
    failed: list[Failed], in_use: set[str], answered_at: float, cause: str = ""
) -> Diagnosis | None:
    """Sums up the recent failures of the peers in `in_use`. Returns None if they have had none.

    `failed` has the newest failure first, and `answered_at` is when a request last succeeded. If
    all pods fail, the sentence ends with `cause`, or else with a guess from the kind of failure.
    """
    last = {each.peer: each for each in reversed(failed) if each.peer in in_use}
    in_a_row = {peer: each for peer, each in last.items() if each.at > answered_at}
    if not last:
        return None
    is_total = len(in_a_row) >= min(len(in_use), _ENOUGH_PODS)
    last = in_a_row if is_total else last
    kind, count = collections.Counter(each.kind for each in last.values()).most_common(1)[0]
    one, several, hint = _WORDS[kind]
    ports = ", ".join(sorted({peer.rpartition(":")[2] for peer in last}))
    does = f"{one if count == 1 else several} on {ports}"
    if count < len(last):
        does = f"fail, and {count} of them {does}"
    who = _pods(len(last), len(in_use), is_total)
    sentence = f"{who} {does}: {cause or hint}" if is_total else f"{who} {does} at times"
    return Diagnosis(kind, is_total, sentence)


def _why_withheld(
    withholding: Withholding, backend: Backend, failures: Failures
) -> Diagnosis | None:
    """Returns a diagnosis if the requests that the change covers have no pod that works, because
    the older pods are all gone or all failing. Otherwise it returns None."""
    name, ready = backend.controller_backend.name, peers.as_set(backend.summary.our_peers or "")
    pods = _pods(len(withholding.withheld), len(ready), is_total=False)
    is_or_are = "is" if len(withholding.withheld) == 1 else "are"
    requests = "every request" if withholding.is_total else "some requests"
    cause = (
        f"{pods} {is_or_are} ready, but held back from {requests}"
        f" until nginx has loaded {withholding.label}"
    )
    # No older pod is left. A canary then passes the requests to its primary, so none of them fails.
    if not withholding.in_use:
        sentence = f"{cause}, and no older pod is left"
        return None if backend.controller_backend.canary else Diagnosis(WITHHELD, True, sentence)
    failed = [
        each for each in failures.recent(name, time.monotonic()) if each.at >= withholding.seen_at
    ]
    # If the covered requests and the others use different pods, a success may have come from one of
    # the new pods. It then does not show that the older pods work, so it is ignored.
    is_apart = not withholding.is_total and ready.isdisjoint(withholding.in_use)
    answered_at = -math.inf if is_apart else failures.answered_at(name)
    found = why_failing(failed, set(withholding.in_use), answered_at)
    if not (found and found.is_total):
        return None
    return Diagnosis(WITHHELD, True, f"{cause}, and the older pods fail: {found.cause}")


def diagnose(plane: Plane, name: str, failures: Failures) -> Diagnosis | None:
    """Says what is wrong with a backend, or returns None if the sidecar knows of nothing."""
    backend = plane.snapshot.backends[name]
    if isinstance(backend.state, ControllerOwned):
        if backend.state.reason is Reason.NO_SERVICE:
            return Diagnosis(EMPTY, True, MEANING[Reason.NO_SERVICE])
        is_empty = not backend.controller_backend.peers
        return Diagnosis(EMPTY, True, "the controller lists no pod for it") if is_empty else None
    entry = backend.state.entry
    if not entry.peers:
        return Diagnosis(EMPTY, True, _why_empty(backend, plane.snapshot))
    if plane.enforces(name):
        withholding = plane.snapshot.withholding_of(name)
        if (
            withholding
            and withholding.withheld
            and (found := _why_withheld(withholding, backend, failures))
        ):
            return found
    elif not backend.controller_backend.peers:
        return Diagnosis(EMPTY, True, "its pods are ready, but the controller has yet to list them")
    # nginx reports failed requests only for HTTP.
    if name not in failures or plane.snapshot.stream:
        return None
    in_use = set(plane.in_use(name) or entry.usable)
    cause = _OUTDATED if in_use.isdisjoint(entry.peers.split()) else ""
    recent = failures.recent(name, time.monotonic())
    return why_failing(recent, in_use, failures.answered_at(name), cause)
