"""The clients of `deploys`, and the pods that answer them slowly, in a process of their own."""

import asyncio
import collections
import contextlib
import multiprocessing
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import aiohttp
import aiohttp.web

from benchmarks.rig import Figures

SLOW_PORT = 7070  # of the pods that answer slowly
_PER_SECOND = 8  # requests, for each row and side
_MOST_SECONDS = 300
# Each of four pods then has 10.5 requests under way on average, which is half of its limit.
ANSWER_SECONDS, _MOST_AT_ONCE = (0.5, 10), 21
_LATE_SECONDS, _PATIENCE_SECONDS = 1, 30  # beyond the time that the pod needs


class Client(NamedTuple):
    urls: dict[str, str]  # by side
    host: str
    when_full: str  # "shed" or "queue" for pods that answer slowly, and otherwise empty


@contextlib.asynccontextmanager
async def _slow_pods() -> AsyncIterator[None]:
    """Answers as every pod with a limit on concurrent requests. Each side has its own limit."""
    places = collections.defaultdict(lambda: asyncio.Semaphore(_MOST_AT_ONCE))

    async def answer(request: aiohttp.web.BaseRequest) -> aiohttp.web.Response:
        place = places[request.get_extra_info("sockname"), request.query["side"]]
        if place.locked() and request.query["when_full"] == "shed":
            return aiohttp.web.Response(status=503)
        async with place:
            await asyncio.sleep(float(request.query["seconds"]))
        return aiohttp.web.Response()

    runner = aiohttp.web.ServerRunner(aiohttp.web.Server(answer))
    await runner.setup()
    await aiohttp.web.TCPSite(runner, "0.0.0.0", SLOW_PORT).start()  # of the lab
    try:
        yield
    finally:
        await runner.cleanup()


async def _outcome(session: aiohttp.ClientSession, url: str, host: str, query: Figures) -> str:
    """A reload closes connections that have not sent a request yet, so a client tries twice."""
    due = time.monotonic() + query["seconds"]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(query["seconds"] + _PATIENCE_SECONDS):
            for _ in range(2):
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.get(url, params=query, headers={"Host": host}) as response:
                        if response.status != 200:
                            break
                        return "delayed" if time.monotonic() > due + _LATE_SECONDS else "served"
    return "failed"


async def _send(
    session: aiohttp.ClientSession, client: Client, ends: Callable[[], bool]
) -> Figures:
    """Requests start at a fixed rate, however long the earlier ones take."""
    began, chance, requests = time.monotonic(), random.Random(0), collections.defaultdict(list)
    most_behind = 0.0
    for number in range(_MOST_SECONDS * _PER_SECOND):
        due = began + number / _PER_SECOND
        await asyncio.sleep(due - time.monotonic())
        most_behind = max(most_behind, time.monotonic() - due)
        if ends():
            break
        seconds = chance.uniform(*ANSWER_SECONDS) if client.when_full else 0
        for side, url in client.urls.items():
            query = {"side": side, "seconds": seconds, "when_full": client.when_full}
            requests[side].append(asyncio.create_task(_outcome(session, url, client.host, query)))
    figures: Figures = {"client_behind_s": round(most_behind, 2)}
    for side, tasks in requests.items():
        outcomes = await asyncio.gather(*tasks)
        counts = {each: outcomes.count(each) for each in ("failed", "delayed")}
        figures[side] = {"requests": len(outcomes)} | counts
    return figures


@contextlib.contextmanager
def load(clients: dict[str, Client]) -> Iterator[Figures]:
    """Each client's figures are filled in when the block ends."""

    async def send_all(pipe: Connection) -> None:
        # nginx has a self-signed certificate here.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=False)
        async with _slow_pods(), aiohttp.ClientSession(connector=connector) as session:
            pipe.send("started")
            sending = (_send(session, each, pipe.poll) for each in clients.values())
            pipe.send(dict(zip(clients, await asyncio.gather(*sending), strict=True)))

    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    process = context.Process(target=lambda: asyncio.run(send_all(theirs)), daemon=True)
    process.start()
    theirs.close()  # so that reading fails, rather than hangs, if that process dies
    ours.recv()
    figures: Figures = {}
    try:
        yield figures
    finally:
        ours.send("stop")
        figures |= ours.recv()
        process.join()
