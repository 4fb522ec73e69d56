"""What an operator sees of the rig: the routes' answers, the commands' text and the metrics."""

import asyncio
import contextlib
import json
import time
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from endpointsync.api.routes import Routes
from endpointsync.cluster.own_pod import Controller
from endpointsync.commands import doctor, explain, status
from endpointsync.model.rules import ClassFlags
from endpointsync.nginx.channel import RequestCounts
from endpointsync.runtime.engine import Engine
from endpointsync.runtime.sidecar import Sidecar
from tests.unit.clock import running
from tests.unit.rig import WEB, Rig

ALLOW = {"whitelist-source-range": "192.0.2.0/24"}


class Console(Rig):
    def __init__(self, monkeypatch, directory):
        super().__init__(monkeypatch, directory)
        monkeypatch.setattr(time, "time", lambda: 1.7e9 + time.monotonic())

    @contextlib.asynccontextmanager
    async def running(self, **settings):
        self.settings = self.settings.model_copy(update=settings)
        self.sidecar, classes = Sidecar(self.settings), ClassFlags(without_class=True)
        controller = Controller(None, "", "", None, None, "", classes=classes)
        self.engine = Engine(self.server, controller, self.settings, self.sidecar.timeline)
        self.sidecar.engine, self._routes = self.engine, Routes(self.sidecar)
        async with running(self.engine.run()):
            await asyncio.sleep(10)
            yield

    async def after(self, step, *arguments, seconds=2):
        step(*arguments)
        await asyncio.sleep(seconds)

    def reload(self):
        self.nginx.loaded_at = time.monotonic()

    def fail_requests(self, count, pod, location="a/web h /"):
        """As nginx counts requests that a removed pod has refused."""
        last, is_enforced = (count, time.time()), self.settings.mode == "enforce"
        tries = {f"{pod}:1053 refused": last}
        self.nginx.counts.append(
            RequestCounts(WEB, is_enforced, tries, count, count, failed_at={location: last})
        )

    async def get(self, route, **parameters):
        await self.sidecar.timeline.catch_up()
        request = SimpleNamespace(query=parameters, remote="127.0.0.1")
        return json.loads((await getattr(self._routes, route)(request)).body)

    async def status(self):
        return "\n".join(status._status_lines(await self.get("status")))

    async def explain(self):
        return "\n".join(explain.explain_lines(await self.get("explain", what=WEB)))

    async def checks(self):
        return {each.name: each for each in doctor._sidecar(await self.get("status"))}

    async def labels(self, metric, label):
        """That label's value in each of the metric's series."""
        families = text_string_to_metric_families((await self._routes.metrics(None)).body.decode())
        samples = (each for family in families for each in family.samples)
        return [each.labels[label] for each in samples if each.name == f"endpointsync_{metric}"]
