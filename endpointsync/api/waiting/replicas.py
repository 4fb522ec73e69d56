"""Which pods are the other replicas. Nothing that a caller sends has any part in that.

They are the pods of our own Service: one in our pod's namespace whose slices have our pod. If some
of those lead to our health port, as the one in manifests/wait does, the others do not count.
"""

import ipaddress
import math
import time
from typing import NamedTuple

from endpointsync.api.waiting.backend import pack
from endpointsync.api.waiting.query import WaitError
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
_SERVING = (State.READY, State.DRAINING)
_REUSE_SECONDS = 1  # finding a namespace's Services means walking those of the whole cluster


class Replicas(NamedTuple):
    others: dict[Address, str]  # those that Kubernetes sends traffic to, with their names
    not_serving: int  # the rest, which are not asked


def _is_us(endpoint: Endpoint, pod: Pod) -> bool:
    if endpoint.pod == UNKNOWN_POD:  # in a hand-written slice
        return endpoint.address in pod.addresses
    return endpoint.pod == pod_digest(pod.uid)


def _targets(services: list[list[Slice]], pod: Pod, port: int) -> list[tuple[Slice, int]]:
    """The slices of our own Services, each with the port at which its sidecars listen."""
    to_health_port: list[tuple[Slice, int]] = []
    to_other_ports: list[tuple[Slice, int]] = []
    for slices in services:
        ours = [each for each in slices if any(_is_us(e, pod) for e in each.endpoints)]
        names = {p.name for each in ours for p in each.ports if p.number == port}
        for each in slices if ours else ():
            # A replica without the sidecar lacks the named port, and must still be asked.
            theirs = next((p.number for p in each.ports if p.name in names and p.number), port)
            (to_health_port if names else to_other_ports).append((each, theirs))
    return to_health_port or to_other_ports


def _others(targets: list[tuple[Slice, int]], pod: Pod, own: Address) -> Replicas:
    """A pod with two addresses counts once, with the one in the family that we listen in."""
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


class Finder:
    """Reads the replicas from the slices in the cache."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._services: list[str] = []  # those in our namespace
        self._listed_at = -math.inf

    def find(self) -> Replicas:
        """Raises WaitError if we cannot tell."""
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
