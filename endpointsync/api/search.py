"""Finds the nginx backends that an operator means, for `explain`, `backends` and `history`.

The operator's text, `what`, is a backend's name, a host or URL, "namespace/service" or a pod's
address. A backend is one port of one Service, and a *plane* is nginx's http or stream subsystem. A
backend's `controller_backend` has the ingress controller's list of pods, and its `entry` has the
sidecar's. Its `binding` names its Service, once the sidecar has confirmed which one that is.
"""

import ipaddress
import re
from typing import NamedTuple

from endpointsync.api import hosts
from endpointsync.model import peers
from endpointsync.model.backend import Backend
from endpointsync.model.objects import Kind
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import paced


class Found(NamedTuple):
    plane: Plane
    name: str

    @property
    def backend(self) -> Backend:
        return self.plane.snapshot.backends[self.name]


def clean(what: str) -> str:
    """Normalises text that may have been pasted. It drops quotes, a URL's scheme, query and
    fragment, a port and a host's final dot, and returns the rest in lower case."""
    what = re.sub(r"^https?://|[?#].*", "", what.strip().strip("\"'").lower())
    what, _, path = what.partition("/")
    if with_port := re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+):\d+", what):
        what = with_port[1] or with_port[2]
    return as_address(what) or what.removesuffix(".") + f"/{path}" * bool(path)


def as_address(what: str) -> str | None:
    try:
        return str(ipaddress.ip_address(what))
    except ValueError:
        return None


async def _by_address(plane: Plane, address: str) -> list[str]:
    """Returns the backends that have the address in either list, or in an EndpointSlice of their
    Service, where the pod need not be ready. It reads every slice, because `Cache.slices_with`
    leaves some out for a pod that is in many Services."""
    snapshot = plane.snapshot
    services = {
        each.service
        async for each in paced(list(snapshot.cache.objects[Kind.SLICE].values()))
        if each.service
        and any(endpoint.address == address for endpoint in getattr(each, "endpoints", ()))
    }

    def lists(listed: str) -> bool:
        return address in listed and bool(peers.with_addresses(listed, address))

    return [
        backend.controller_backend.name
        async for backend in paced(list(snapshot.backends.values()))
        if backend.service in services
        or lists(backend.controller_backend.peers)
        or lists(backend.entry.peers if backend.entry else "")
    ]


def _by_service(plane: Plane, service: str) -> list[str]:
    """Returns the backends of "namespace/service". A backend without a confirmed Service counts if
    its name fits, so that the operator can learn why the sidecar leaves it to the controller."""
    snapshot, start = plane.snapshot, service.replace("/", "-") + "-"
    unconfirmed = [
        name
        for prefix in (start, f"tcp-{start}", f"udp-{start}")
        for name in snapshot.index.starting_with(prefix)
        if not snapshot.backends[name].binding and re.fullmatch("[^-]+", name[len(prefix) :])
    ]
    return [*snapshot.index.by_service.of(service), *unconfirmed]


async def _in_plane(plane: Plane, what: str) -> list[str]:
    if what in plane.snapshot.backends:
        return [what]
    if as_address(what):
        return await _by_address(plane, what)
    return _by_service(plane, what) if "/" in what else []


async def find(sidecar: Sidecar, what: str) -> list[Found]:
    """Returns the backends that `what` names, with canaries last. Pass `what` through `clean`
    first. It is tried as a host only if it matches nothing else.

    Other tasks run during the search. The backends that it returns exist until the caller's next
    `await`.
    """
    found = [
        Found(plane, name) for plane in sidecar.planes for name in await _in_plane(plane, what)
    ]
    if (engine := sidecar.engine) and not (found or as_address(what)):
        found = [Found(engine.planes[0], name) for name in await hosts.backends(engine, what)]
    present = (
        each
        for each in found
        if each.plane in sidecar.planes and each.name in each.plane.snapshot.backends
    )
    return sorted(
        present, key=lambda each: (bool(each.backend.controller_backend.canary), each.name)
    )


def with_relatives(found: list[Found]) -> list[Found]:
    """Adds each canary's primaries, and each primary's canaries."""
    relatives = [
        Found(plane, relative)
        for plane, name in found
        for relative in (
            *plane.snapshot.primaries(name),
            *plane.snapshot.backends[name].controller_backend.canaries,
        )
        if relative in plane.snapshot.backends
    ]
    return list(dict.fromkeys(found + relatives))
