"""The health endpoint. Routes that can show pod addresses answer only callers on loopback."""

import asyncio
import difflib
import ipaddress
import time
from collections.abc import Awaitable, Callable, Iterator

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from endpointsync.compute import peers
from endpointsync.dataplane.plane import Plane
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.status import cluster_checks, health, report
from endpointsync.status.explain import explain
from endpointsync.status.gauges import Gauges
from endpointsync.support import logs, metrics

_OPEN_ROUTES = frozenset({"/livez", "/healthz", "/metrics", "/wait"})
_LONGEST_WAIT, _MOST_WAITERS, _WAIT_STEP = 600, 256, 0.025

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")


def _is_local(request: web.Request) -> bool:
    return bool(request.remote) and ipaddress.ip_address(request.remote or "").is_loopback


def _addresses(listed: list[str]) -> Iterator[str]:
    return (peers.address_of(peer).lower() for peer in listed)


@web.middleware
async def _keep_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path in _OPEN_ROUTES or _is_local(request):
        return await handler(request)
    return _json({"error": "this route answers only on loopback"}, 403)


class Routes:
    """The HTTP server, with a method for each route."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar, self._waiters = sidecar, 0
        metrics.REGISTRY.register(Gauges(sidecar))

    async def serve(self) -> None:
        app = web.Application(middlewares=[_keep_local])
        for route in (self.livez, self.healthz, self.status, self.metrics, self.diff):
            app.router.add_get(f"/{route.__name__}", route)
        app.router.add_get("/cluster-checks", self.check_cluster)
        app.add_routes([web.get("/explain", self.explain), web.get("/wait", self.wait)])
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        try:
            address = self._sidecar.settings.health_addr
            await web.TCPSite(runner, *address).start()
            if not (ipaddress.ip_address(address.host).is_loopback or address.host == "0.0.0.0"):
                await web.TCPSite(runner, "127.0.0.1", address.port).start()
            logs.info("serving health", address=str(address))
            await asyncio.Future()
        finally:
            await runner.cleanup()

    async def livez(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def healthz(self, _: web.Request) -> web.Response:
        problem = await health.settled_problem(self._sidecar)
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    async def status(self, _: web.Request) -> web.Response:
        return _json(report.status(self._sidecar))

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(metrics.REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def diff(self, _: web.Request) -> web.Response:
        return _json(report.diff(self._sidecar))

    async def check_cluster(self, _: web.Request) -> web.Response:
        return _json(await cluster_checks.examine(self._sidecar.settings))

    async def explain(self, request: web.Request) -> web.Response:
        name = request.query.get("backend", "")
        if plane := self._plane_of(name):
            return _json(explain(plane, name))
        return self._unknown(name, request)

    async def wait(self, request: web.Request) -> web.Response:
        query, name = request.query, request.query.get("backend", "")
        try:
            address = str(ipaddress.ip_address(query.get("address", "").strip("[] ")))
            wanted = {"in": True, "out": False}[query.get("state", "").lower()]
            seconds = float(query.get("timeout", "30"))
            if not 0 <= seconds <= _LONGEST_WAIT:
                raise ValueError(seconds)
        except (ValueError, KeyError):
            usage = f"address must be an IP address, state in or out, timeout 0 to {_LONGEST_WAIT}"
            return _json({"error": usage}, 400)
        if self._waiters >= _MOST_WAITERS:
            return _json({"error": f"{_MOST_WAITERS} callers are waiting already"}, 429)
        deadline = time.monotonic() + seconds
        self._waiters += 1
        try:
            while self._has(name, address) is not wanted:
                if time.monotonic() < deadline:
                    await asyncio.sleep(_WAIT_STEP)
                elif self._plane_of(name):
                    still = "not in" if wanted else "not out of"
                    return _json({"error": f"{address} is {still} {name} after {seconds:g} s"}, 504)
                else:
                    return self._unknown(name, request)
        finally:
            self._waiters -= 1
        return _json({"backend": name, "address": address, "state": "in" if wanted else "out"})

    def _planes(self) -> list[Plane]:
        return self._sidecar.engine.planes if self._sidecar.engine else []

    def _plane_of(self, name: str) -> Plane | None:
        return next((plane for plane in self._planes() if name in plane.snapshot.backends), None)

    def _has(self, name: str, address: str) -> bool | None:
        """Whether nginx may pick this address, or None while that is not certain."""
        plane = self._plane_of(name)
        if plane is None or not plane.is_certain(name):
            return None
        if (listed := plane.in_use(name)) is None:
            return None
        if address in _addresses(listed):
            return True
        return None if address in _addresses(plane.ejected_from(name)) else False  # it may be back

    def _unknown(self, name: str, request: web.Request) -> web.Response:
        if not self._planes() or not all(plane.catalog_id for plane in self._planes()):
            return _json({"error": f"no backends are known: {health.problem(self._sidecar)}"}, 503)
        message = f"nginx has no backend {name!r}; names are <namespace>-<service>-<port>"
        if _is_local(request):
            alike = (n for p in self._planes() for n in p.snapshot.backends if n[:3] == name[:3])
            if nearest := difflib.get_close_matches(name, list(alike)[:2000], 3):
                message += f", such as {', '.join(nearest)}"
        return _json({"error": message}, 404)
