"""Why a backend fails requests, in a sentence: it has no pod, or its pods fail their tries."""

import collections
import time
from typing import NamedTuple

from endpointsync.model import resolve
from endpointsync.model.backend import Backend, Left
from endpointsync.model.objects import Endpoint, Slice, State
from endpointsync.model.reasons import MEANING, Reason
from endpointsync.model.resolve import Options, Target
from endpointsync.model.snapshot import Snapshot
from endpointsync.nginx.plane import Plane
from endpointsync.observe.failures import Failed, Failures

EMPTY = "empty"
_ENOUGH_PODS = 10  # that have failed in a row, for a larger backend to count as failing
_NO_PORT = "the slice has no usable port for this backend"
# By kind: what one pod does, what several do, and what it points to if all do.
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
    cause: str  # EMPTY, or the commonest kind of failure
    is_total: bool  # it is empty, or no request has succeeded since each of its pods failed one
    sentence: str


def why_left_out(
    endpoint: Endpoint, each: Slice, target: Target | Reason | None, options: Options
) -> str:
    if not resolve.counts(each, options):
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


def why_failing(failed: list[Failed], in_use: set[str], answered_at: float) -> Diagnosis | None:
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
    return Diagnosis(
        kind, is_total, f"{who} {does}: {hint}" if is_total else f"{who} {does} at times"
    )


def diagnose(plane: Plane, name: str, failures: Failures) -> Diagnosis | None:
    """None if all is well, as far as we know."""
    backend = plane.snapshot.backends[name]
    if isinstance(backend.state, Left):
        lacks_service = backend.state.reason is Reason.NO_SERVICE
        return Diagnosis(EMPTY, True, MEANING[Reason.NO_SERVICE]) if lacks_service else None
    if not backend.state.entry.peers:
        return Diagnosis(EMPTY, True, _why_empty(backend, plane.snapshot))
    hold = plane.snapshot.hold(name)
    if hold and hold.is_total and not hold.in_use:
        sentence = f"its pods are ready, but held back until nginx has loaded {hold.label}"
        return Diagnosis(EMPTY, True, sentence)
    if name not in failures or plane.snapshot.stream:
        return None
    in_use = set(plane.in_use(name) or backend.state.entry.usable)
    return why_failing(failures.recent(name, time.monotonic()), in_use, failures.answered_at(name))
