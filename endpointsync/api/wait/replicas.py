"""Finds the other ingress-nginx replicas, whose sidecars /wait?replicas=all must ask.

They come from the cached EndpointSlices alone, so a caller cannot make the sidecar connect to an
address of its choice. They are the pods of the Services in this pod's namespace that include this
pod. If some of those Services lead to the sidecar's health port, as the one in manifests/wait does,
the other Services are ignored.
"""

import ipaddress
import math
import time
from typing import NamedTuple

from endpointsync.api.wait.membership import pack
from endpointsync.api.wait.query import WaitError
from endpointsync.cluster.own_pod import Pod
from endpointsync.config.local import Address
from endpointsync.model.objects import (
    NO_NAME,
    UNKNOWN_POD,
    Endpoint,
    Kind,
    Slice,
    State,
    pod_digest,
)
from endpointsync.runtime.engine import Engine
from endpointsync.runtime.sidecar import Sidecar

_MOST_REPLICAS = 256
# DRAINING is a pod that is terminating but still serves.
_SERVING = (State.READY, State.DRAINING)
# How long the names of the namespace's Services are reused. Finding them means going through the
# Services of the whole cluster.
_REUSE_SECONDS = 1


class Replicas(NamedTuple):
    # The sidecar's address and the pod's name, for each other replica that still serves.
    others: dict[Address, str]
    # The number of replicas that do not serve, and are not asked.
    not_serving: int


def _is_us(endpoint: Endpoint, pod: Pod) -> bool:
    if endpoint.pod == UNKNOWN_POD:  # in a hand-written slice
        return endpoint.address in pod.addresses
    return endpoint.pod == pod_digest(pod.uid)


def _targets(services: list[list[Slice]], pod: Pod, port: int) -> list[tuple[Slice, int]]:
    """Returns the slices of the Services that include this pod, each with the port at which the
    sidecars in it listen. `port` is this sidecar's health port."""
    to_health_port: list[tuple[Slice, int]] = []
    to_other_ports: list[tuple[Slice, int]] = []
    for slices in services:
        ours = [each for each in slices if any(_is_us(e, pod) for e in each.endpoints)]
        names = {p.name for each in ours for p in each.ports if p.number == port}
        for each in slices if ours else ():
            # A replica without the sidecar lacks the named port. It is asked on our own port
            # number, so that it fails the wait and is not silently skipped.
            theirs = next((p.number for p in each.ports if p.name in names and p.number), port)
            (to_health_port if names else to_other_ports).append((each, theirs))
    return to_health_port or to_other_ports


def _others(targets: list[tuple[Slice, int]], pod: Pod, own: Address) -> Replicas:
    """Lists the other pods in the slices. A dual-stack pod counts once, with its address in the IP
    family in which this sidecar listens."""
    pods: dict[int | str, tuple[Endpoint, str, int]] = {}
    for each, port in targets:
        for endpoint, name, _ in each.named():
            key = endpoint.pod or endpoint.address
            in_our_family = (":" in endpoint.address) == (":" in own.host)
            if not _is_us(endpoint, pod) and (key not in pods or in_our_family):
                pods[key] = endpoint, name, port
    serving = [each for each in pods.values() if each[0].state in _SERVING]
    others = {}
    for number, (endpoint, name, port) in enumerate(serving, start=2):  # we are the first
        host = str(ipaddress.ip_address(pack(endpoint.address)))
        others[Address(host, port)] = f"replica {number}" if name == NO_NAME else name
    return Replicas(others, len(pods) - len(serving))


class ReplicaFinder:
    """Reads the replicas from the slices in the cache."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._services: list[str] = []  # those in our namespace
        self._listed_at = -math.inf

    def find(self) -> Replicas:
        """Returns the other replicas. Raises WaitError if the list might be incomplete, because a
        wait could then succeed while a replica still uses the pod."""
        engine = self._sidecar.engine
        if engine is None or engine.stale:
            raise WaitError(503, "the replicas are not known: our view of the cluster may be stale")
        pod = engine.controller.pod
        if pod is None:
            raise WaitError(503, "the replicas are not known: our own pod could not be read")
        own = self._sidecar.settings.health_addr
        services = [engine.cache.slices(key) for key in self._services_in(pod.namespace, engine)]
        targets = _targets(services, pod, own.port)
        if not targets:
            missing = "no Service in our namespace has this pod, or that namespace is not watched"
            raise WaitError(503, f"the replicas are not known: {missing}")
        if not all(each.readable for each, _ in targets):
            raise WaitError(503, "the replicas are not known: a slice of theirs cannot be read")
        replicas = _others(targets, pod, own)
        if len(replicas.others) >= _MOST_REPLICAS:
            raise WaitError(503, f"there are more than {_MOST_REPLICAS} replicas")
        return replicas

    def _services_in(self, namespace: str, engine: Engine) -> list[str]:
        if time.monotonic() > self._listed_at + _REUSE_SECONDS:
            prefix = f"{namespace}/"
            keys = engine.cache.objects[Kind.SERVICE]
            self._services = [key for key in keys if key.startswith(prefix)]
            self._listed_at = time.monotonic()
        return self._services
