"""The sidecar's HTTP server, with a handler for each route.

/livez, /healthz, /metrics and /wait answer anyone who can reach the port. The other routes serve
commands such as `status`. They list pod addresses, so they answer only callers on loopback.

The *engine* is the part of the sidecar that watches and pushes, and it is None while the sidecar is
idle, as in mode off. The *timeline* records past changes and failures. `what` is the operator's
name for some backends: a backend, a host or URL, "namespace/service" or a pod's address.
"""

import asyncio
import ipaddress
import json
from collections.abc import Awaitable, Callable
from datetime import timedelta

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from endpointsync.api import (
    backends,
    cluster_checks,
    health,
    history,
    hosts,
    period,
    report,
    search,
    status,
)
from endpointsync.api.explain import explain
from endpointsync.api.gauges import Gauges
from endpointsync.api.responses import as_json, is_local, unknown
from endpointsync.api.survey import survey
from endpointsync.api.wait.route import WaitRoute
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support import logs, metrics

_OPEN_ROUTES = frozenset({"/livez", "/healthz", "/metrics", "/wait"})
_MOST_EXPLAINED = 20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _period(request: web.Request, usual: timedelta) -> period.Period:
    try:
        return period.parse(request.query.get("since", ""), request.query.get("until", ""), usual)
    except ValueError as error:
        problem = json.dumps({"error": str(error)})
        raise web.HTTPBadRequest(text=problem, content_type="application/json") from error


@web.middleware
async def _keep_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path in _OPEN_ROUTES or is_local(request):
        return await handler(request)
    return as_json({"error": "this route answers only on loopback"}, 403)


class Routes:
    """The HTTP server, with a method for each route."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._waits = WaitRoute(sidecar)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_keep_local, self._catch_up])
        present = self.livez, self.healthz, self.status, self.metrics, self.diff, self.backends
        for route in (*present, self.explain, self.history, self.report):
            app.router.add_get(f"/{route.__name__}", route)
        app.router.add_get("/cluster-checks", self.check_cluster)
        app.router.add_get("/wait", self._waits.handle)
        return app

    async def serve(self) -> None:
        runner = web.AppRunner(
            self.application(), access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        try:
            address = self._sidecar.settings.health_addr
            await web.TCPSite(runner, *address).start()
            # The commands always call on loopback, so the server must listen there too.
            if not (ipaddress.ip_address(address.host).is_loopback or address.host == "0.0.0.0"):
                await web.TCPSite(runner, "127.0.0.1", address.port).start()
            logs.info("serving health", address=str(address))
            await asyncio.Future()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _catch_up(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Has the timeline record its queued changes first, so that the answer includes them. The
        health checks and /wait do not read the timeline, so they are not delayed."""
        if request.path not in ("/livez", "/healthz", "/wait"):
            await self._sidecar.timeline.catch_up()
        return await handler(request)

    async def livez(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def healthz(self, _: web.Request) -> web.Response:
        problem = await health.settled_problem(self._sidecar)
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    async def status(self, _: web.Request) -> web.Response:
        return as_json(await status.status(self._sidecar))

    async def metrics(self, _: web.Request) -> web.Response:
        gauges = Gauges(self._sidecar, await survey(self._sidecar, diagnose_all=True))
        body = generate_latest(metrics.REGISTRY) + generate_latest(gauges)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def diff(self, _: web.Request) -> web.Response:
        return as_json(await status.diff(self._sidecar))

    async def check_cluster(self, _: web.Request) -> web.Response:
        engine = self._sidecar.engine
        needs_secrets = bool(engine and engine.rules.secrets.watcher)
        return as_json(await cluster_checks.examine(self._sidecar.settings, needs_secrets))

    async def explain(self, request: web.Request) -> web.Response:
        what = search.clean(request.query.get("what") or request.query.get("backend", ""))
        found = search.with_relatives(await search.find(self._sidecar, what))
        if not found:
            return await self._unknown(what, request)
        first, *others = (explain(self._sidecar, *each) for each in found[:_MOST_EXPLAINED])
        left_out = [each.name for each in found[_MOST_EXPLAINED:]]
        problem = health.problem(self._sidecar)
        return as_json(first | {"also": others, "left_out": left_out, "problem": problem})

    async def backends(self, request: web.Request) -> web.Response:
        what = search.clean(request.query.get("what", ""))
        try:
            filters = backends.read_filters(request.query)
        except ValueError as error:
            return as_json({"error": str(error)}, 400)
        found = await search.find(self._sidecar, what) if what else None
        has_any = found if what else any(each.snapshot.backends for each in self._sidecar.planes)
        if not has_any and (what or health.problem(self._sidecar)):
            return await self._unknown(what, request)
        return as_json(await backends.table(self._sidecar, found, filters))

    async def history(self, request: web.Request) -> web.Response:
        what = search.clean(request.query.get("what", ""))
        document = await history.history(
            self._sidecar, what, _period(request, timedelta(minutes=15))
        )
        return as_json(document) if document else await self._unknown(what, request)

    async def report(self, request: web.Request) -> web.Response:
        if engine := self._sidecar.engine:
            # nginx's latest counts are fetched first, so that the report reaches up to now.
            await engine.request_counter.exchange()
            await engine.request_counter.read_total()
        await self._sidecar.timeline.catch_up()
        return as_json(report.report(self._sidecar, _period(request, timedelta(hours=1))))

    async def _unknown(self, what: str, request: web.Request) -> web.Response:
        """Returns the error for a `what` that matches nothing, worded for the kind of name that it
        seems to be. A plane (http or stream) has a `post_id` once its backends have been
        read."""
        engine = self._sidecar.engine
        if engine and all(plane.posts.post_id for plane in engine.planes):
            if search.as_address(what):
                return as_json({"error": f"no backend has the address {what}"}, 404)
            if "." in what.partition("/")[0]:  # no namespace has a dot
                why = await hosts.why_unknown(engine, what)
                return as_json({"error": f"cannot find the host {what!r}: {why}"}, 404)
            if "/" in what:
                return as_json({"error": f"nginx has no backend for a Service {what!r}"}, 404)
        return await unknown(self._sidecar, what, request)
