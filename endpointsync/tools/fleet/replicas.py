"""Finds the ingress-nginx controller's pods (the *replicas*) for `endpointsync fleet`.

Pods without a running sidecar are included, so that `fleet` reports them as failures and does not
call a half-finished rollout healthy.
"""

import json
from dataclasses import dataclass
from typing import Any

from endpointsync.cluster.command_line import names_the_program
from endpointsync.commands import CommandError
from endpointsync.tools.fleet.kubectl import Kubectl, complaint

SIDECAR = "endpointsync"  # the container's name
# The timeout for listing the pods. It leaves time for a login, which kubectl may have to do first.
_LIST_SECONDS = 60


@dataclass(frozen=True)
class Replica:
    namespace: str
    name: str
    # The sidecar's image, or "" if the pod has no sidecar.
    image: str
    # Why no command can be run in its sidecar, or "" if one can.
    obstacle: str


def _sidecar(pod: Any) -> Any:
    """Returns the sidecar's container, or None. A native sidecar is among the init containers."""
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    return next((each for each in containers if each["name"] == SIDECAR), None)


def _is_replica(pod: Any) -> bool:
    """Whether a pod has our sidecar, runs the controller's program, or has both the chart's
    component label and its container name.

    No label is enough alone: a Helm alias changes the name label, and other projects use the same
    component label.
    """
    containers = pod["spec"]["containers"]
    if _sidecar(pod) or any(names_the_program(each) for each in containers):
        return True
    component = pod["metadata"].get("labels", {}).get("app.kubernetes.io/component")
    return component == "controller" and any(each["name"] == "controller" for each in containers)


def _obstacle(pod: Any) -> str:
    if not _sidecar(pod):
        return "lacks the sidecar"
    status = pod["status"]
    for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if each["name"] == SIDECAR:
            state = each["state"]
            if "running" in state:
                return ""
            details = state.get("waiting") or state.get("terminated") or {}
            return f"its sidecar is not running: {details.get('reason', 'no reason given')}"
    if status["phase"] != "Running":
        return f"is not running: {status.get('reason') or status['phase']}"
    return ""


def _list_pods(kubectl: Kubectl, namespace: str | None, selector: str | None) -> Any:
    words = ["get", "pods", "-o", "json"]
    if namespace:
        words += ["-n", namespace]
    if selector:
        words += ["-l", selector]
    try:
        done = kubectl.run(words, _LIST_SECONDS)
    except CommandError as error:
        raise CommandError(f"cannot list the pods: {error}") from error
    if done.returncode != 0:
        raise CommandError(f"cannot list the pods: {complaint(done)}")
    try:
        return json.loads(done.stdout)["items"]
    except (ValueError, KeyError, TypeError) as error:
        raise CommandError("cannot list the pods: kubectl printed no list") from error


def find(kubectl: Kubectl, namespace: str | None, selector: str | None) -> list[Replica]:
    """Returns the replicas, sorted by name. Raises CommandError if there is none."""
    found = [
        Replica(
            namespace=pod["metadata"]["namespace"],
            name=pod["metadata"]["name"],
            image=(_sidecar(pod) or {}).get("image", ""),
            obstacle=_obstacle(pod),
        )
        for pod in _list_pods(kubectl, namespace, selector)
        if _is_replica(pod)
    ]
    if not found:
        where = f"namespace {namespace}" if namespace else "the context's namespace"
        labelled = f" with the labels {selector}" if selector else ""
        raise CommandError(
            f"no ingress-nginx controller pod{labelled} is in {where}; name its namespace with -n"
        )
    return sorted(found, key=lambda replica: replica.name)
