"""Sends each request to all pods at the same moment."""

import asyncio
import itertools
import random
import re
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from tests.lab.web import fetch

PAUSE_SECONDS = 0.15
_MOST_SECONDS = 180
_PATIENCE_SECONDS = 4.5  # less than nginx's connect time-out, so a try at a silent pod is a failure
_SESSIONS = 3  # on a sticky host, they send every other request


class Answer(NamedTuple):
    status: int  # 0 if none came
    seconds: float = 0
    pod: tuple | None = None  # the address and port, if it has served the request
    backend: str = ""  # the one that nginx.conf names for the host
    tried: str = ""


class Request(NamedTuple):
    began: float
    ended: float
    session: int | None  # None for a client without a cookie
    answers: dict  # by side


class Traffic:
    def __init__(self, sides, scenarios):
        """`sides` has each pod's nginx by name."""
        self.requests = defaultdict(list)
        self._sides, self._scenarios, self._cookies = sides, scenarios, {}
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        assert self._thread.is_alive(), "the traffic has ended early"
        self._deadline = 0
        self._thread.join()

    async def _run(self):
        await asyncio.gather(*map(self._load, self._scenarios))

    async def _load(self, scenario):
        stage, is_sticky = scenario.stage, "affinity" in scenario.annotations
        await asyncio.sleep(random.uniform(0, PAUSE_SECONDS))
        async with asyncio.TaskGroup() as requests:
            for key in itertools.takewhile(
                lambda _: time.monotonic() < self._deadline, range(10**6)
            ):
                session = key % _SESSIONS if is_sticky and key % 2 else None
                target = stage.targets.pop() if stage.targets else "/"
                requests.create_task(self._ask_all(stage.host, target, key, session))
                await asyncio.sleep(PAUSE_SECONDS)
        self.requests[stage.host].sort(key=lambda request: request.began)

    async def _ask_all(self, host, target, key, session):
        began, sides = time.monotonic(), random.sample(list(self._sides), len(self._sides))
        answers = await asyncio.gather(*(self._ask(s, host, target, key, session) for s in sides))
        by_side = dict(zip(sides, answers, strict=True))
        self.requests[host].append(Request(began, time.monotonic(), session, by_side))

    async def _ask(self, side, host, target, key, session):
        began, client = time.monotonic(), (side, host, session)
        sent = f"Host: {host}\r\nKey: {key}\r\nSide: {side}\r\n{self._cookies.get(client, '')}"
        text = await fetch(self._sides[side].port, target, sent, _PATIENCE_SECONDS)
        if session is not None and (cookies := re.findall(r"\nSet-Cookie: ([^;]+)", text)):
            self._cookies[client] = f"Cookie: {cookies[-1]}\r\n"  # each try may set one
        headers = dict(re.findall(r"\nX-(\w+): (.+)\r", text))
        pod = (headers["Pod"], int(headers["Port"])) if "Pod" in headers else None
        status, seconds = int(text[9:12] or 0), time.monotonic() - began
        return Answer(status, seconds, pod, headers.get("Backend", ""), headers.get("Tried", ""))
