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
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.lab.web import fetch

PAUSE_SECONDS = 0.1
_MOST_SECONDS = 180
_PATIENCE_SECONDS = 4.5  # less than nginx's connect time-out, so a try at a silent pod is a failure


class Answer(NamedTuple):
    outcome: str | int  # a pod's address, a status, or 0 if no answer came
    backend: str = ""  # the one that nginx.conf names for the host
    tried: tuple = ()  # addresses


class Pair(NamedTuple):
    began: float
    ended: float
    stock: Answer
    ours: Answer


@dataclass(frozen=True)
class Posted:
    addresses: frozenset = frozenset()
    weight: int | None = None
    canaries: tuple = ()
    cluster_ip: str | None = field(default=None, compare=False)  # of the Service that came with it
    since: float = field(default=math.inf, compare=False, repr=False)  # when that first came


class Posts:
    """One controller's posts over time, as far as they concern traffic."""

    def __init__(self):
        self.times, self.backends = [-math.inf], [{}]

    def add(self, backends, at):
        def essence(each):
            addresses = frozenset(e["address"] for e in each.get("endpoints", ()))
            weight = each.get("trafficShapingPolicy", {}).get("weight")
            canaries = tuple(each.get("alternativeBackends", ()))
            cluster_ip = each.get("service", {}).get("spec", {}).get("clusterIP")
            last = self.backends[-1].get(each["name"])
            since = last.since if last and last.cluster_ip == cluster_ip else at
            return Posted(addresses, weight, canaries, cluster_ip, since)

        self.backends.append({each["name"]: essence(each) for each in backends})
        self.times.append(at)

    def between(self, start, end):
        """Every post that was the latest at some time in this span."""
        return self.backends[bisect.bisect(self.times, start) - 1 : bisect.bisect(self.times, end)]


async def _ask(ingress, host, key):
    text = await fetch(ingress.port, "/", f"Host: {host}\r\nKey: {key}\r\n", _PATIENCE_SECONDS)
    headers = dict(re.findall(r"\nX-(\w+): (.+)\r", text))
    tried = tuple(re.findall(r"([\d.]+):", headers.get("Tried", "")))
    return Answer(headers.get("Pod") or int(text[9:12] or 0), headers.get("Backend", ""), tried)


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
            text = await fetch(ingress.status_port, "/configuration/backends", "", 20)
            body = text.partition("\r\n\r\n")[2]
            if body != last and body.startswith("["):
                posts.add(json.loads(last := body), time.monotonic())
            await asyncio.sleep(PAUSE_SECONDS)

    async def _load(self, host):
        await asyncio.sleep(random.uniform(1, 2) * PAUSE_SECONDS)
        async with asyncio.TaskGroup() as requests:
            for key in itertools.takewhile(
                lambda _: time.monotonic() < self._deadline, range(10**6)
            ):
                requests.create_task(self._pair(host, key))
                await asyncio.sleep(PAUSE_SECONDS)
        self.pairs[host].sort(key=lambda pair: pair.began)

    async def _pair(self, host, key):
        began = time.monotonic()
        answers = await asyncio.gather(*(_ask(side, host, key) for side in self._sides))
        self.pairs[host].append(Pair(began, time.monotonic(), *answers))
