"""Sends each request to all pods at the same moment."""

import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import random
import re
import socket
import threading
import time
from collections import defaultdict
from typing import NamedTuple

PAUSE_SECONDS = 0.15
LONG_PAUSE_SECONDS = (
    0.3  # behind a slow controller, where a round and all that it shows last longer
)
_MOST_SECONDS = 400
_PATIENCE_SECONDS = 4.5  # less than nginx's connect time-out, so a try at a silent pod is a failure
_SESSIONS = 3  # on a sticky host, they send every other request
_OTHER_REQUESTS = 4  # that a second client sends for each of the first one's
_OTHER_PATIENCE_SECONDS = 0.3


class Answer(NamedTuple):
    status: int  # 0 if none came
    seconds: float = 0  # beyond those that the pod was asked to take
    pod: tuple | None = None  # the address and port, if it has served the request
    backend: str = ""  # the one that nginx.conf names for the host
    tried: str = ""
    canary: str = ""  # the backend, if nginx has routed the request to a canary


class Request(NamedTuple):
    began: float
    ended: float
    session: int | None  # None for a client without a cookie
    answers: dict  # by side


async def _fetch_head(port, request, patience):
    """The response up to the end of its headers, or "" if none came in time.

    A reload closes connections that have not sent a request yet, so it tries twice. It uses bare
    sockets because one process makes every request of the duel, and streams cost much more.
    """
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            for _ in range(2):
                with contextlib.suppress(ConnectionError), socket.socket() as client:
                    client.setblocking(False)
                    client.connect_ex(("127.0.0.1", port))  # the send waits for it, or fails
                    await loop.sock_sendall(client, request)
                    head = b""
                    while chunk := await loop.sock_recv(client, 8192):
                        if b"\r\n\r\n" in (head := head + chunk):
                            return head.decode()
    return ""


class Traffic:
    """The client is a process of its own. As a thread it would wait for the operators' threads
    after each system call, and on a busy machine that takes longer than a request may."""

    def __init__(self, sides, scenarios, pause):
        """`sides` has each pod's nginx by name. Each host gets a request every `pause` seconds."""
        ports = {side: ingress.port for side, ingress in sides.items()}
        is_sticky = {each.stage.host: "affinity" in each.annotations for each in scenarios}
        context = multiprocessing.get_context("spawn")
        self._pipe, self._its_pipe = context.Pipe()
        client = _Client(self._its_pipe, ports, is_sticky, pause)
        self._process = context.Process(target=client.run, daemon=True)
        self._sending = threading.Lock()
        self.requests = None  # by host, once the traffic has ended
        for each in scenarios:
            each.stage.tell_client = functools.partial(self._tell_client, each.stage.host)

    def _tell_client(self, host, **targets):
        with self._sending:
            self._pipe.send((host, targets))

    def __enter__(self):
        self._process.start()
        self._its_pipe.close()
        self._pipe.recv()  # it has begun
        return self

    def __exit__(self, *_):
        with self._pipe:
            self._pipe.send(None)  # which fails if the traffic has ended early
            self.requests = self._pipe.recv()
        self._process.join()


class _Client:
    def __init__(self, pipe, ports, is_sticky, pause):
        self._pipe, self._ports, self._is_sticky, self._pause = pipe, ports, is_sticky, pause
        self._requests, self._targets, self._cookies = defaultdict(list), defaultdict(dict), {}
        self._is_stopped = False

    def run(self):
        asyncio.run(self._load_all())
        for requests in self._requests.values():
            requests.sort(key=lambda request: request.began)
        self._pipe.send(self._requests)

    async def _load_all(self):
        asyncio.get_running_loop().add_reader(self._pipe, self._receive)
        self._pipe.send(None)
        async with asyncio.timeout(_MOST_SECONDS):
            await asyncio.gather(*map(self._load, self._is_sticky))

    def _receive(self):
        if message := self._pipe.recv():
            self._targets[message[0]] |= message[1]
        else:
            self._is_stopped = True

    async def _load(self, host):
        await asyncio.sleep(random.uniform(0, self._pause))
        async with asyncio.TaskGroup() as requests:
            for key in itertools.takewhile(lambda _: not self._is_stopped, itertools.count()):
                session = key % _SESSIONS if self._is_sticky[host] and key % 2 else None
                targets = self._targets[host]
                target = targets.pop("once", None) or targets.get("always") or "/"
                requests.create_task(self._ask_all(host, target, key, session))
                if other := targets.get("other"):
                    requests.create_task(self._disturb(host, other))
                await asyncio.sleep(self._pause)

    async def _disturb(self, host, target):
        """The requests of a second client, which soon gives up. Nobody judges what it gets."""
        request = f"GET {target} HTTP/1.0\r\nHost: {host}\r\n\r\n".encode()
        ports = _OTHER_REQUESTS * list(self._ports.values())
        await asyncio.gather(*(_fetch_head(p, request, _OTHER_PATIENCE_SECONDS) for p in ports))

    async def _ask_all(self, host, target, key, session):
        began, sides = time.monotonic(), random.sample(list(self._ports), len(self._ports))
        answers = await asyncio.gather(*(self._ask(s, host, target, key, session) for s in sides))
        by_side = dict(zip(sides, answers, strict=True))
        self._requests[host].append(Request(began, time.monotonic(), session, by_side))

    async def _ask(self, side, host, target, key, session):
        began, client = time.monotonic(), (side, host, session)
        sent = f"Host: {host}\r\nKey: {key}\r\nSide: {side}\r\n{self._cookies.get(client, '')}"
        request = f"GET {target} HTTP/1.0\r\n{sent}\r\n".encode()
        takes = sum(map(float, re.findall(r"takes=([\d.]+)", target)))
        text = await _fetch_head(self._ports[side], request, _PATIENCE_SECONDS + takes)
        if session is not None and (cookies := re.findall(r"\nSet-Cookie: ([^;]+)", text)):
            self._cookies[client] = f"Cookie: {cookies[-1]}\r\n"  # each try may set one
        headers = dict(re.findall(r"\nX-(\w+): (.+)\r", text))
        pod = (headers["Pod"], int(headers["Port"])) if "Pod" in headers else None
        status, seconds = int(text[9:12] or 0), max(time.monotonic() - began - takes, 0)
        route = (headers.get(name, "") for name in ("Backend", "Tried", "Canary"))
        return Answer(status, seconds, pod, *route)
