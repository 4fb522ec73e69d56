"""The health endpoint. Routes that can show pod addresses answer only callers on loopback."""

import asyncio
import ipaddress
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from endpointsync.runtime.sidecar import Sidecar
from endpointsync.status import cluster_checks, health, report
from endpointsync.status.answers import as_json, is_local, plane_of, unknown
from endpointsync.status.explain import explain
from endpointsync.status.gauges import Gauges
from endpointsync.status.wait import Waits
from endpointsync.support import logs, metrics

_OPEN_ROUTES = frozenset({"/livez", "/healthz", "/metrics", "/wait"})

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@web.middleware
async def _keep_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path in _OPEN_ROUTES or is_local(request):
        return await handler(request)
    return as_json({"error": "this route answers only on loopback"}, 403)


class Routes:
    """The HTTP server, with a method for each route."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._waits = Waits(sidecar)
        metrics.REGISTRY.register(Gauges(sidecar))

    async def serve(self) -> None:
        app = web.Application(middlewares=[_keep_local])
        for route in (self.livez, self.healthz, self.status, self.metrics, self.diff):
            app.router.add_get(f"/{route.__name__}", route)
        app.router.add_get("/cluster-checks", self.check_cluster)
        app.add_routes([web.get("/explain", self.explain), web.get("/wait", self._waits.handle)])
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
        return as_json(report.status(self._sidecar))

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(metrics.REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def diff(self, _: web.Request) -> web.Response:
        return as_json(report.diff(self._sidecar))

    async def check_cluster(self, _: web.Request) -> web.Response:
        return as_json(await cluster_checks.examine(self._sidecar.settings))

    async def explain(self, request: web.Request) -> web.Response:
        name = request.query.get("backend", "")
        if plane := plane_of(self._sidecar, name):
            return as_json(explain(plane, name))
        return unknown(self._sidecar, name, request)
