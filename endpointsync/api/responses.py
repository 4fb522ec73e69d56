"""Helpers that the handlers of the sidecar's HTTP routes share.

A *backend* is one port of one Service, as nginx knows it. A *plane* holds the backends of one nginx
subsystem, http or stream. Its `post_id` is empty until the sidecar has read from nginx which
backends the ingress controller has configured.
"""

import ipaddress
import itertools

import orjson
from aiohttp import web

from endpointsync.api import health, spelling
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar


def as_json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")


def is_local(request: web.Request) -> bool:
    return bool(request.remote) and ipaddress.ip_address(request.remote or "").is_loopback


def plane_of(sidecar: Sidecar, name: str) -> Plane | None:
    return next((plane for plane in sidecar.planes if name in plane.snapshot.backends), None)


async def unknown(sidecar: Sidecar, name: str, request: web.Request) -> web.Response:
    """Returns the error for a backend that was not found.

    It is a 503 until the backends have been read, because the name may be right, and a 404 after
    that. Only a caller on loopback gets similar names, because they reveal other tenants' Services.
    """
    if not sidecar.planes or not all(plane.posts.post_id for plane in sidecar.planes):
        return as_json({"error": f"no backends are known: {health.problem(sidecar)}"}, 503)
    message = f"nginx has no backend {name!r}; names are <namespace>-<service>-<port>"
    if is_local(request):
        names = itertools.chain(*(list(plane.snapshot.backends) for plane in sidecar.planes))
        if nearest := await spelling.nearest(name, names, same_start=3, most=3):
            message += f", such as {', '.join(nearest)}"
    return as_json({"error": message}, 404)
