"""Times changes from the start of their write to the first request that reaches the new pod.

A bare watcher sees each event and sends a request at once. When that one request is answered is
the floor; the requests then go on until the new pod answers. Nothing polls before the event, so the
measuring takes no CPU from the API server, and no result can be below its own floor.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
import orjson

from benchmarks.rig import Rig
from tests.lab.apps import App, slice_body
from tests.lab.cluster import path

SLOW_SAMPLES = 7  # of a side that takes seconds
_PATIENCE_SECONDS = 300


class Move(NamedTuple):
    seconds: float  # from the start of the write
    since_event: float  # from when the bare watcher saw the event


class Probe:
    def __init__(self, rig: Rig, session: aiohttp.ClientSession) -> None:
        self.port = rig.ingress.port
        self._rig, self._session = rig, session
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._connections = asyncio.Semaphore(32)

    async def watch(self, ready: asyncio.Event) -> None:
        slices = path("EndpointSlice", self._rig.namespace)
        async with self._session.get(slices, params={"limit": "1"}) as response:
            version = (await response.json())["metadata"]["resourceVersion"]
        query = {"watch": "true", "resourceVersion": version}
        async with self._session.get(slices, params=query, read_bufsize=2**21) as response:
            ready.set()
            async for line in response.content:
                name = orjson.loads(line)["object"]["metadata"]["name"]
                if seen := self._awaited.pop(name, None):
                    seen.set_result(None)
        raise ConnectionError("the bare watch has ended")

    async def request(self, app: App, pod: str) -> bool:
        async with self._connections:
            while True:
                pair = (
                    self._idle.pop(0)
                    if self._idle
                    else await asyncio.open_connection("127.0.0.1", self.port)
                )
                try:
                    pair[1].write(b"HEAD / HTTP/1.1\r\nHost: %b\r\n\r\n" % app.host.encode())
                    head = (await pair[0].readuntil(b"\r\n\r\n")).decode()
                except (OSError, asyncio.IncompleteReadError):
                    pair[1].close()  # a reload closes idle connections
                    continue
                self._idle.append(pair)
                return f"X-Pod: {pod}\r" in head

    async def _write(self, app: App, pod: str) -> None:
        name = f"{app.name}-1"
        body = orjson.dumps(slice_body(app.namespace, app.name, name, [pod], app.slice_ports))
        url = path("EndpointSlice", app.namespace, name)
        async with self._session.put(url, data=body) as response:
            assert response.status == 200, await response.text()
            await response.read()

    async def _follow(
        self, app: App, pod: str, seen: asyncio.Future[None], land: bool
    ) -> tuple[float, float]:
        """Returns when the event came, and when the last request was answered."""
        await seen
        began = time.perf_counter()
        while not await self.request(app, pod) and land:
            # The pause grows with the wait, and adds at most a twentieth to it.
            if (pause := (time.perf_counter() - began) / 20) > 0.001:
                await asyncio.sleep(min(pause, 0.02))
        return began, time.perf_counter()

    async def move(self, app: App, land: bool = True) -> Move:
        """Gives this Service a new pod. It is timed until that pod answers or, without `land`,
        until the floor."""
        pod = self._rig.new_address()
        seen = self._awaited[f"{app.name}-1"] = asyncio.get_running_loop().create_future()
        follower = asyncio.create_task(self._follow(app, pod, seen, land))
        await asyncio.sleep(0)
        began = time.perf_counter()
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await self._write(app, pod)
            seen_at, ended = await follower
        return Move(ended - began, ended - seen_at)

    async def series(self, app: App, count: int, pause: float, land: bool = True) -> list[float]:
        results = []
        for _ in range(count):
            await asyncio.sleep(pause)
            results.append((await self.move(app, land)).seconds)
        return results

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


@contextlib.asynccontextmanager
async def probing(rig: Rig) -> AsyncIterator[Probe]:
    cluster, ready = rig.lab.cluster, asyncio.Event()
    context = ssl.create_default_context(cafile=cluster.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    options: dict[str, Any] = {
        "headers": {"Authorization": f"Bearer {cluster.token}", "Content-Type": "application/json"},
        "connector": aiohttp.TCPConnector(ssl=context, limit=51, keepalive_timeout=600),
        "timeout": aiohttp.ClientTimeout(total=None),
    }
    async with (
        aiohttp.ClientSession(cluster.url, **options) as session,
        asyncio.TaskGroup() as tasks,
    ):
        probe = Probe(rig, session)
        watching = tasks.create_task(probe.watch(ready))
        await ready.wait()
        yield probe
        watching.cancel()
        probe.close()


def measure(
    rig: Rig, app: App, count: int, pause: float, land: bool = True, port: int = 0
) -> list[float]:
    """`count` moves, after one that only opens the connections."""

    async def run() -> list[float]:
        async with probing(rig) as probe:
            probe.port = port or probe.port
            await probe.move(app, land=False)
            return await probe.series(app, count, pause, land)

    return asyncio.run(run())


def beside_the_floor(
    rig: Rig, app: App, turns: int, count: int, pause: float
) -> tuple[list[float], list[float]]:
    """The floors and the delays of `count` moves a turn. The sidecar is frozen for the floor."""

    async def run() -> tuple[list[float], list[float]]:
        floors, delays = [], []
        async with probing(rig) as probe:
            await probe.move(app)
            for _ in range(turns):
                with rig.sidecar.process.frozen():
                    floors += await probe.series(app, count, pause, land=False)
                rig.sidecar.caught_up()
                await probe.move(app)  # it lands after all that has piled up
                delays += await probe.series(app, count, pause)
        return floors, delays

    return asyncio.run(run())
