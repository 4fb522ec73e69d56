"""Handles /wait, which answers once nginx has taken a pod's address out, or put it in.

A preStop hook calls it, so that its pod keeps serving until nginx no longer picks it. The handler
waits on this replica (`ThisReplica`) and then, with `replicas=all`, on the other ingress-nginx
replicas (`OtherReplicas`). Any pod may call, so only a caller on loopback is told which backends
had the address. docs/waiting.md has the parameters and the answers.
"""

import time

from aiohttp import web

from endpointsync.api.responses import as_json, is_local, unknown
from endpointsync.api.wait.other_replicas import OtherReplicas
from endpointsync.api.wait.query import Query, WaitError, parse
from endpointsync.api.wait.this_replica import NoSuchBackend, ThisReplica
from endpointsync.runtime.sidecar import Sidecar

_MOST_WAITERS = 256


class WaitRoute:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._this_replica = ThisReplica(sidecar)
        self._other_replicas = OtherReplicas(sidecar)
        self._waiters = 0

    async def handle(self, request: web.Request) -> web.Response:
        try:
            query = parse(request.query, request.remote or "")
            return as_json(await self.wait(query, is_local(request)))
        except WaitError as error:
            return as_json({"error": str(error), **error.fields}, error.status)
        except NoSuchBackend:
            return await unknown(self._sidecar, request.query["backend"], request)

    async def wait(self, query: Query, is_local: bool) -> dict[str, object]:
        if self._waiters >= _MOST_WAITERS:
            raise WaitError(429, f"{_MOST_WAITERS} callers are waiting already")
        deadline = time.monotonic() + query.seconds
        self._waiters += 1
        try:
            # This replica comes first, so that a call with a wrong address or backend fails here
            # and puts no load on the others.
            here = await self._this_replica.wait(query, is_local)
            others = (
                await self._other_replicas.wait(query, deadline, is_local)
                if query.all_replicas
                else None
            )
        finally:
            self._waiters -= 1
        answer: dict[str, object] = {
            "backend": query.backend,
            "address": query.address,
            "state": query.state,
            "known": bool(here.backends),
            "remaining_traffic": sorted(here.remaining.union(others.remaining if others else ())),
        }
        if others:
            answer["replicas"] = len(others.replicas.others) + 1
            answer["replicas_not_serving"] = others.replicas.not_serving
        if is_local:
            answer["backends"] = here.backends
        return answer
