"""The whole engine between a fake API server and a fake nginx, with one backend."""

import asyncio
import time

from endpointsync.cluster import connection
from endpointsync.cluster.api import ApiError
from endpointsync.cluster.own_pod import Controller
from endpointsync.config.settings import Settings
from endpointsync.model.objects import Kind
from endpointsync.observe.timeline import History, Timeline
from endpointsync.runtime import engine
from tests.lab.apps import A, ingress_body, slice_body
from tests.unit import fakes
from tests.unit.world import SLICE_PORTS, SPEC

WEB = "a-web-53"


class Rig:
    def __init__(self, monkeypatch, directory):
        self.server, self.nginx = fakes.Server(), fakes.Nginx()
        self.settings = Settings(lua_dir=directory)
        monkeypatch.setattr(connection, "Connection", fakes.Connection)
        monkeypatch.setattr(engine, "Channel", lambda *_: self.nginx)
        metadata = {"namespace": "a", "name": "web"}
        self.server.write(Kind.SERVICE, {"metadata": metadata, "spec": SPEC})
        self.annotate({})
        self.move(A)
        self.post(A)
        self.restart()

    def restart(self):
        self.engine = engine.Engine(
            self.server,
            Controller(None, "", "", None, None, ""),
            self.settings,
            Timeline(History.beginning(0)),
        )

    def configure(self, **settings):
        self.settings = self.settings.model_copy(update=settings)
        self.engine.configure(self.settings)

    def move(self, pod, deliver=True):
        self.server.write(Kind.SLICE, slice_body("a", "web", "web-1", [pod], SLICE_PORTS), deliver)

    def annotate(self, notes, deliver=True):
        self.server.write(Kind.INGRESS, ingress_body("a", "web", "h", "web", 53, notes), deliver)

    def forbid(self, forbidden="ingresses"):
        """Returns a function that allows them again."""
        request = self.server.request

        async def forbid(verb, plural):
            await request(verb, plural)
            if plural == forbidden:
                raise ApiError("no permission", 403)

        self.server.request = forbid
        return lambda: setattr(self.server, "request", request)

    def post(self, *pods):
        endpoints = [{"address": pod, "port": "1053"} for pod in pods]
        self.nginx.post([{"name": WEB, "service": {"spec": SPEC}, "endpoints": endpoints}])

    def fail(self, error, *verbs):
        """Without an error, the requests hang."""

        async def fault(verb):
            if verb in verbs:
                await asyncio.sleep(0 if error else 3600)
                raise error

        self.server.fault = fault

    @property
    def withheld(self):
        """Whether a pending change keeps the pod in nginx's entry from some request."""
        withholding = self.engine.planes[0].snapshot.withholding_of(WEB)
        return bool(withholding and withholding.withheld)

    @property
    def held(self):
        """The pod in nginx's entry, or None if nginx uses the controller's list."""
        entry = self.nginx.stored.get(WEB) if time.monotonic() < self.nginx.ends_at else None
        return entry and entry["peers"].partition(":")[0]
