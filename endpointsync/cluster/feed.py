"""Keeps one long watch open. Its phase changes only by `_TRANSITIONS`."""

import asyncio
import enum
import math
import time
from typing import Protocol

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.connection import POSITION_REFUSED, Connection, Connector
from endpointsync.cluster.events import Event
from endpointsync.compute.objects import order
from endpointsync.support.timing import Alarm, Backoff

_LASTING_SECONDS = 5  # a watch that ends sooner counts as a failure
_CALM_SECONDS = 30  # without a doubt, after which replacing a watch is no longer put off


class Phase(enum.Enum):
    LOST = "there is no position to watch from; a listing's first page gives one"
    CONNECTING = "there is one, but no watch is open"
    WATCHING = "a watch is open"
    REPLACING = "it is in doubt, and carries on until a new one is open"


class Cause(enum.Enum):
    POSITION_FOUND = enum.auto()
    POSITION_LOST = enum.auto()
    OPENED = enum.auto()
    ENDED = enum.auto()
    DOUBTED = enum.auto()


_TRANSITIONS = {
    (Phase.LOST, Cause.POSITION_FOUND): Phase.CONNECTING,
    (Phase.CONNECTING, Cause.OPENED): Phase.WATCHING,
    (Phase.CONNECTING, Cause.POSITION_LOST): Phase.LOST,
    (Phase.WATCHING, Cause.ENDED): Phase.CONNECTING,
    (Phase.WATCHING, Cause.DOUBTED): Phase.REPLACING,
    (Phase.WATCHING, Cause.POSITION_LOST): Phase.LOST,
    (Phase.REPLACING, Cause.OPENED): Phase.WATCHING,
    (Phase.REPLACING, Cause.ENDED): Phase.CONNECTING,
    (Phase.REPLACING, Cause.POSITION_LOST): Phase.LOST,
}


class Consumer(Protocol):
    """Whom a feed works for."""

    @property
    def position(self) -> str: ...
    @property
    def ping_seconds(self) -> float: ...
    def on_event(self, event: Event) -> None: ...
    def on_phase(self, phase: Phase) -> None: ...
    def on_failure(self, error: ApiError) -> float:
        """Returns the least time to wait before the next try."""


class Feed:
    """Opens a watch whenever the phase wants one, and backs off from failures."""

    def __init__(self, connector: Connector, consumer: Consumer) -> None:
        self.phase = Phase.LOST
        self.reconnect_at = -math.inf
        self._connector = connector
        self._consumer = consumer
        self._moved = Alarm()
        self._reader: asyncio.Task[None] | None = None
        self._reconnect = Backoff(0.1, 5)
        self._replace = Backoff(1, 8)
        self._replace_at = -math.inf

    def move(self, cause: Cause) -> None:
        if (self.phase, cause) not in _TRANSITIONS:
            return
        self.phase = _TRANSITIONS[self.phase, cause]
        if self.phase is Phase.LOST:
            self._stop_reading()
        self._moved.set()
        self._consumer.on_phase(self.phase)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                if (wait := self._until_a_watch_is_due()) is None or wait > 0:
                    await self._moved.sleep(wait)
                elif connection := await self._open():
                    self._stop_reading()
                    self._reader = tasks.create_task(self._read(connection))
                    self.move(Cause.OPENED)

    def _until_a_watch_is_due(self) -> float | None:
        if self.phase is Phase.CONNECTING:
            return self.reconnect_at - time.monotonic()
        if self.phase is Phase.REPLACING:
            return max(self.reconnect_at, self._replace_at) - time.monotonic()
        return None

    async def _open(self) -> Connection | None:
        if self.phase is Phase.REPLACING:
            if time.monotonic() > self._replace_at + _CALM_SECONDS:
                self._replace.reset()
            self._replace_at = time.monotonic() + self._replace.delay()
        position = self._consumer.position
        try:
            connection = await self._connector.open(position)
        except ApiError as error:
            if self.phase is Phase.REPLACING and error.status not in POSITION_REFUSED:
                self.reconnect_at = time.monotonic() + error.retry_after  # the doubt is known
            else:
                self._failed(error)
            return None
        if self.phase is Phase.LOST or order(self._consumer.position) < order(position):
            await connection.close()  # the position was lost meanwhile
            return None
        return connection

    async def _read(self, connection: Connection) -> None:
        began, failure = time.monotonic(), None
        try:
            try:
                await connection.read(self._consumer.on_event, lambda: self._consumer.ping_seconds)
            except ApiError as error:
                failure = error
            seconds = time.monotonic() - began
            self._connector.ended(connection, failure, seconds)
            self._reader = None
            self.move(Cause.ENDED)
            if seconds > _LASTING_SECONDS:
                self._reconnect.reset()
            elif failure is None:
                failure = ApiError(f"cannot {connection.action}: the API server ended it early")
            if failure:
                self._failed(failure)
        finally:
            await connection.close()

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._reader = None

    def _failed(self, error: ApiError) -> None:
        pause = self._consumer.on_failure(error) + self._reconnect.delay()
        self.reconnect_at = time.monotonic() + pause
