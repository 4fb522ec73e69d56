"""Opens one Kubernetes watch on a TCP connection of its own, and reads its events.

A watch runs over WebSocket if it can, because pings then show a dead network path within seconds,
and without another API request. Where a proxy refuses WebSocket, a *plain* watch (a streaming HTTP
GET) does the same job, and TCP keep-alive finds a dead path.
"""

import asyncio
import contextlib
import math
import random
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from aiohttp import WSCloseCode, WSMsgType

from endpointsync.cluster import events
from endpointsync.cluster.api import (
    Api,
    ApiError,
    Scope,
    accept_header,
    collection,
    new_session,
    refusal,
    retry_after,
)
from endpointsync.cluster.events import MAX_EVENT_BYTES, BrokenStream, Event, EventReader
from endpointsync.support import logs
from endpointsync.support.timing import Backoff, give_way

# Watches are long, because each new one queues in API Priority and Fairness and is written to the
# audit log. An established watch does neither.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 900, 1800
# In a backlog, events are applied for this long. Then other tasks get a turn, so that the changes
# so far go to nginx together.
_SLICE_SECONDS = 0.01
_OPENING_SECONDS = 10
# We give a watch up if the server has not ended it this long after its `timeoutSeconds`.
_OVERTIME_SECONDS = 10
# These statuses come from the API server, not from a proxy, so a plain watch would get them too.
_SERVERS_OWN_REFUSALS = (401, 429)
# With these, the server says that the resourceVersion is unreadable, too old, or in the future.
VERSION_REFUSED = (400, 410, 422, 504)
_PLAIN_SECONDS = 600  # How long plain watches are used before WebSocket is tried again.
# If 3 WebSockets in a row each break within 10 s, a proxy is taken to be cutting them.
_BRIEF_SECONDS, _BRIEF_WEBSOCKETS = 10, 3
_LASTING_SECONDS = 5  # A watch that ends sooner than this counts as a failure.
_CALM_SECONDS = 30  # Replacements back off. After this long without one, the back-off starts over.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 3, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 3}


class NoWebSocket(ApiError):
    """A watch over WebSocket has failed in a way in which a plain watch may not."""


def _kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in _KEEP_ALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


class Connection:
    """One watch request. The caller opens it, reads its events, and closes it. Every failure is
    raised as an ApiError."""

    def __init__(self, api: Api, scope: Scope, websocket: bool) -> None:
        self._api = api
        self.action = f"watch {scope.kind.plural}"
        self._path = collection(scope.kind, scope.namespace)
        self._selectors = scope.selectors
        self.websocket = websocket
        self._seconds = random.randint(_SHORTEST_SECONDS, _LONGEST_SECONDS)
        self._resources = contextlib.AsyncExitStack()
        self._source: aiohttp.ClientWebSocketResponse | aiohttp.ClientResponse | None = None

    async def open(self, resource_version: str) -> None:
        query = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(self._seconds),
        }
        server, options = await self._api.addressing()
        options["headers"] |= accept_header(self._path, query)
        session = new_session(aiohttp.TCPConnector(socket_factory=_kept_alive))
        await self._resources.enter_async_context(session)
        try:
            with self._api.failures(self.action):
                async with asyncio.timeout(_OPENING_SECONDS):
                    start = self._upgrade if self.websocket else self._get
                    await start(session, server, {"params": query, **options})
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._resources.aclose()

    async def read(self, apply: Callable[[Event], None], ping_seconds: Callable[[], float]) -> None:
        """Calls `apply` with each event, and returns when the server ends the watch.

        A WebSocket that is silent for `ping_seconds()` is pinged, and fails if it stays silent for
        as long again.
        """
        try:
            await self._read(apply, ping_seconds)
        # An event is lost. Status 410 (Gone) makes the caller list again, as it does when its
        # resourceVersion has expired.
        except BrokenStream as error:
            raise ApiError(f"cannot {self.action}: {error}", 410) from error

    async def _read(
        self, apply: Callable[[Event], None], ping_seconds: Callable[[], float]
    ) -> None:
        assert self._source is not None
        with self._api.failures(self.action):
            async with asyncio.timeout(self._seconds + _OVERTIME_SECONDS):
                if isinstance(self._source, aiohttp.ClientResponse):
                    found = self._lines(self._source)
                else:
                    found = self._messages(self._source, ping_seconds)
                # The time spent on events since other tasks last had a turn. While data is waiting,
                # a read returns at once and gives them none.
                busy = 0.0
                async for event in found:
                    began = time.monotonic()
                    apply(event)
                    busy += time.monotonic() - began
                    if busy > _SLICE_SECONDS:
                        busy = 0
                        await give_way()

    async def _upgrade(
        self, session: aiohttp.ClientSession, server: str, options: dict[str, Any]
    ) -> None:
        connecting = session.ws_connect(
            server + self._path,
            origin=server,  # The API server refuses a WebSocket without an Origin header.
            autoping=False,
            max_msg_size=MAX_EVENT_BYTES,
            timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
            **options,
        )
        try:
            self._source = await self._resources.enter_async_context(connecting)
        except aiohttp.WSServerHandshakeError as error:
            failure = ApiError if error.status in _SERVERS_OWN_REFUSALS else NoWebSocket
            message = f"cannot {self.action}: HTTP {error.status}"
            raise failure(message, error.status, retry_after(error.headers or {})) from error
        except aiohttp.ClientConnectorError:
            raise  # The connect itself has failed, so WebSocket is not the cause.
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            raise NoWebSocket(f"cannot {self.action}: the upgrade was cut off") from error

    async def _get(
        self, session: aiohttp.ClientSession, server: str, options: dict[str, Any]
    ) -> None:
        request = session.get(server + self._path, allow_redirects=False, **options)
        self._source = response = await self._resources.enter_async_context(request)
        if response.status != 200:
            raise await refusal(response, self.action)

    async def _lines(self, response: aiohttp.ClientResponse) -> AsyncIterator[Event]:
        reader = EventReader()
        async for chunk in response.content.iter_any():
            for event in reader.feed(chunk):
                yield event
        if reader.mid_event:
            raise ApiError(f"cannot {self.action}: the stream was cut inside an event")

    async def _messages(
        self, source: aiohttp.ClientWebSocketResponse, ping_seconds: Callable[[], float]
    ) -> AsyncIterator[Event]:
        while True:
            try:
                message = await source.receive(ping_seconds())
            except TimeoutError:
                await source.ping()
                message = await source.receive(ping_seconds())
            if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                yield events.decode(message.data)
            elif message.type is WSMsgType.PING:
                await source.pong(message.data)
            elif message.type is WSMsgType.CLOSE:
                return
            elif getattr(message.data, "code", None) == WSCloseCode.MESSAGE_TOO_BIG:
                # A plain watch can tell which object that is about, and skip it.
                raise NoWebSocket(f"cannot {self.action}: an event is over the limit")
            elif message.type is not WSMsgType.PONG:
                raise ApiError(f"cannot {self.action}: the connection was cut")


class Connector:
    """Opens the watches of one kind of object, and remembers how the earlier ones went. From that
    it chooses between WebSocket and a plain watch, and says how soon the next watch may open."""

    def __init__(self, api: Api, scope: Scope) -> None:
        # The earliest time for the next watch that replaces one which is still open.
        self.next_replacement_at = -math.inf
        self._api = api
        self._scope = scope
        self._plain_until = -math.inf
        self._brief_websockets = 0
        self._retries = Backoff(0.1, 5)
        self._replacements = Backoff(1, 8)

    def retry_delay(self) -> float:
        """Returns how long to wait after a failure. The time grows until a watch has lasted."""
        return self._retries.delay()

    async def open(self, resource_version: str, is_replacement: bool) -> Connection:
        if is_replacement:
            if time.monotonic() > self.next_replacement_at + _CALM_SECONDS:
                self._replacements.reset()
            self.next_replacement_at = time.monotonic() + self._replacements.delay()
        if time.monotonic() < self._plain_until:
            return await self._open(resource_version, websocket=False)
        try:
            return await self._open(resource_version, websocket=True)
        except NoWebSocket as error:
            connection = await self._open(resource_version, websocket=False)
            self._prefer_plain(error)
            return connection

    async def read(
        self,
        connection: Connection,
        apply: Callable[[Event], None],
        ping_seconds: Callable[[], float],
    ) -> ApiError | None:
        """Reads a watch to its end, as `Connection.read` does. Returns why it has failed, or None
        if it has lasted and the server has ended it in the ordinary way."""
        began, failure = time.monotonic(), None
        try:
            await connection.read(apply, ping_seconds)
        except ApiError as error:
            failure = error
        seconds = time.monotonic() - began
        self._review_websocket(connection, failure, seconds)
        if seconds > _LASTING_SECONDS:
            self._retries.reset()
            return failure
        return failure or ApiError(f"cannot {connection.action}: the API server ended it early")

    def _review_websocket(
        self, connection: Connection, failure: ApiError | None, seconds: float
    ) -> None:
        """Falls back to plain watches if WebSocket seems to be why a watch has ended. A proxy may
        accept the upgrade, and then cut the connection or swallow the pings."""
        if not connection.websocket:
            return
        cut_short = failure is not None and not failure.status and seconds < _BRIEF_SECONDS
        self._brief_websockets = self._brief_websockets + 1 if cut_short else 0
        if isinstance(failure, NoWebSocket) or self._brief_websockets >= _BRIEF_WEBSOCKETS:
            self._prefer_plain(failure)

    def _prefer_plain(self, cause: ApiError | None) -> None:
        self._plain_until = time.monotonic() + _PLAIN_SECONDS
        logs.info("watching without WebSocket", kind=self._scope.kind.plural, cause=str(cause))

    async def _open(self, resource_version: str, websocket: bool) -> Connection:
        connection = Connection(self._api, self._scope, websocket)
        await connection.open(resource_version)
        return connection
