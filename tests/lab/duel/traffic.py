"""Sends each request to both pods at the same moment, and notes what each controller has posted."""

import asyncio
import bisect
import itertools
import json
import math
import random
import re
import threading
import time
from collections import defaultdict
from typing import NamedTuple

PAUSE_SECONDS = 0.1
_MOST_SECONDS = 180


class Answer(NamedTuple):
    outcome: str | int  # a pod's address, a status, or 0 if the connection failed
    backend: str = ""  # the one that nginx.conf names for the host


class Pair(NamedTuple):
    began: float
    ended: float
    stock: Answer
    ours: Answer


class Posted(NamedTuple):
    addresses: frozenset = frozenset()
    weight: int | None = None
    canaries: tuple = ()


class Posts:
    """One controller's posts over time, as far as they concern traffic."""

    def __init__(self):
        self.times, self.backends = [-math.inf], [{}]

    def add(self, backends, at):
        def essence(each):
            addresses = frozenset(e["address"] for e in each.get("endpoints", ()))
            weight = each.get("trafficShapingPolicy", {}).get("weight")
            return Posted(addresses, weight, tuple(each.get("alternativeBackends", ())))

        self.backends.append({each["name"]: essence(each) for each in backends})
        self.times.append(at)

    def between(self, start, end):
        """Every post that was the latest at some time in this span."""
        return self.backends[bisect.bisect(self.times, start) - 1 : bisect.bisect(self.times, end)]


async def _get(port, target, headers):
    """A reload closes connections that have not sent a request yet, so it tries twice."""
    for _ in range(2):
        try:
            async with asyncio.timeout(20):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                try:
                    writer.write(f"GET {target} HTTP/1.0\r\n{headers}\r\n".encode())
                    if text := await reader.read():
                        return text.decode()
                finally:
                    writer.close()
        except OSError:
            pass
    return ""


async def _ask(ingress, host, key):
    text = await _get(ingress.port, "/", f"Host: {host}\r\nKey: {key}\r\n")
    headers = dict(re.findall(r"\nX-(\w+): (\S+)", text))
    return Answer(headers.get("Pod") or int(text[9:12] or 0), headers.get("Backend", ""))


class Traffic:
    def __init__(self, stock, ours, hosts):
        self.pairs, self.posts = defaultdict(list), (Posts(), Posts())
        self._sides, self._hosts = (stock, ours), hosts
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
        following = map(self._follow, self._sides, self.posts)
        await asyncio.gather(*following, *map(self._load, self._hosts))

    async def _follow(self, ingress, posts):
        last = ""
        while time.monotonic() < self._deadline:
            text = await _get(ingress.status_port, "/configuration/backends", "")
            body = text.partition("\r\n\r\n")[2]
            if body != last and body.startswith("["):
                posts.add(json.loads(last := body), time.monotonic())
            await asyncio.sleep(PAUSE_SECONDS)

    async def _load(self, host):
        await asyncio.sleep(random.uniform(1, 2) * PAUSE_SECONDS)
        for key in itertools.takewhile(lambda _: time.monotonic() < self._deadline, range(10**6)):
            began = time.monotonic()
            answers = await asyncio.gather(*(_ask(side, host, key) for side in self._sides))
            self.pairs[host].append(Pair(began, time.monotonic(), *answers))
            await asyncio.sleep(began + PAUSE_SECONDS - time.monotonic())
