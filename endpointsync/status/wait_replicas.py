"""Which pods are the other replicas. Nothing that a caller sends has any part in that.

They are the pods of our own Service: one in our pod's namespace whose slices have our pod. If some
of those lead to our health port, as the one in manifests/wait does, the others do not count.
"""

import ipaddress
import math
import time
from typing import NamedTuple

from endpointsync.cluster.own_pod import Pod
from endpointsync.compute.objects import UNKNOWN_POD, Endpoint, Kind, Slice, State
from endpointsync.config.local import Address
from endpointsync.runtime.engine import Engine
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.status.wait_backend import pack
from endpointsync.status.wait_query import WaitError

MOST_REPLICAS = 256
_SERVING = (State.READY, State.DRAINING)
_REUSE_SECONDS = 1  # finding a namespace's Services means walking those of the whole cluster


class Replicas(NamedTuple):
    others: list[Address]  # those that Kubernetes sends traffic to, in order
    not_serving: int  # the rest, which are not asked


def _is_us(endpoint: Endpoint, pod: Pod) -> bool:
    if endpoint.pod == UNKNOWN_POD:  # in a hand-written slice
        return endpoint.address in pod.addresses
    return endpoint.pod == hash(pod.uid)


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


class Finder:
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
        services = [engine.store.slices(key) for key in self._services_in(pod.namespace, engine)]
        targets = _targets(services, pod, own.port)
        if not targets:
            missing = "no Service in our namespace has this pod, or that namespace is not watched"
            raise WaitError(503, f"the replicas are not known: {missing}")
        if not all(each.readable for each, _ in targets):
            raise WaitError(503, "the replicas are not known: a slice of theirs cannot be read")

        found = [(e, port) for each, port in targets for e in each.endpoints if not _is_us(e, pod)]
        # A pod with two addresses is asked once, in the family that we listen in.
        found.sort(key=lambda each: (":" in each[0].address) == (":" in own.host))
        pods = {e.pod or pack(e.address): (e, port) for e, port in found}
        others = sorted(
            Address(str(ipaddress.ip_address(pack(endpoint.address))), port)
            for endpoint, port in pods.values()
            if endpoint.state in _SERVING
        )
        if len(others) >= MOST_REPLICAS:
            raise WaitError(503, f"there are more than {MOST_REPLICAS} replicas")
        return Replicas(others, len(pods) - len(others))

    def _services_in(self, namespace: str, engine: Engine) -> list[str]:
        if time.monotonic() > self._listed_at + _REUSE_SECONDS:
            prefix = f"{namespace}/"
            keys = engine.store.objects[Kind.SERVICE]
            self._services = [key for key in keys if key.startswith(prefix)]
            self._listed_at = time.monotonic()
        return self._services
