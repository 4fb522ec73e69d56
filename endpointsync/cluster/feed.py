"""Keeps one long watch open. It is in one of four states, and each has what belongs to it."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Protocol

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.connection import POSITION_REFUSED, Connection, Connector
from endpointsync.cluster.events import Event
from endpointsync.model.objects import order
from endpointsync.support.timing import Alarm, Backoff

_LASTING_SECONDS = 5  # a watch that ends sooner counts as a failure
_CALM_SECONDS = 30  # without a doubt, after which replacing a watch is no longer put off


@dataclass(frozen=True)
class Lost:
    """There is no position to watch from. A listing's first page gives one."""

    not_before: float


@dataclass(frozen=True)
class Connecting:
    """There is one, but no watch is open."""

    not_before: float


@dataclass(frozen=True)
class Watching:
    reader: asyncio.Task[None]


@dataclass(frozen=True)
class Replacing:
    """The watch is in doubt, and carries on until a new one is open."""

    reader: asyncio.Task[None]
    not_before: float


State = Lost | Connecting | Watching | Replacing


class Consumer(Protocol):
    """Whom a feed works for."""

    @property
    def position(self) -> str: ...
    @property
    def ping_seconds(self) -> float: ...
    def on_event(self, event: Event) -> None: ...
    def on_state(self, state: State) -> None: ...
    def on_failure(self, error: ApiError) -> float:
        """Returns the least time to wait before the next try."""


class Feed:
    def __init__(self, connector: Connector, consumer: Consumer) -> None:
        self.state: State = Lost(-math.inf)
        self._connector = connector
        self._consumer = consumer
        self._moved = Alarm()
        self._reconnect = Backoff(0.1, 5)
        self._replace = Backoff(1, 8)
        self._replace_at = -math.inf  # the earliest time for the next replacement

    def find_position(self) -> None:
        if isinstance(self.state, Lost):
            self._enter(Connecting(self.state.not_before))

    def lose_position(self) -> None:
        if not isinstance(self.state, Lost):
            self._enter(Lost(-math.inf))

    def replace(self) -> None:
        if isinstance(self.state, Watching):
            self._enter(Replacing(self.state.reader, self._replace_at))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                if isinstance(self.state, Lost | Watching):
                    await self._moved.sleep(None)
                elif (wait := self.state.not_before - time.monotonic()) > 0:
                    await self._moved.sleep(wait)
                elif connection := await self._open():
                    self._enter(Watching(tasks.create_task(self._read(connection))))

    def _enter(self, new: State) -> None:
        old, self.state = self.state, new
        reader = old.reader if isinstance(old, Watching | Replacing) else None
        if reader and not isinstance(new, Replacing) and reader is not asyncio.current_task():
            reader.cancel()
        self._moved.set()
        if type(new) is not type(old):
            self._consumer.on_state(new)

    async def _open(self) -> Connection | None:
        if isinstance(self.state, Replacing):
            if time.monotonic() > self._replace_at + _CALM_SECONDS:
                self._replace.reset()
            self._replace_at = time.monotonic() + self._replace.delay()
        position = self._consumer.position
        try:
            connection = await self._connector.open(position)
        except ApiError as error:
            if isinstance(self.state, Replacing) and error.status not in POSITION_REFUSED:
                not_before = max(self._replace_at, time.monotonic() + error.retry_after)
                self._enter(Replacing(self.state.reader, not_before))  # the doubt is known
            else:
                self._failed(error)
            return None
        if isinstance(self.state, Lost) or order(self._consumer.position) < order(position):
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
            self._enter(Connecting(-math.inf))
            if seconds > _LASTING_SECONDS:
                self._reconnect.reset()
            elif failure is None:
                failure = ApiError(f"cannot {connection.action}: the API server ended it early")
            if failure:
                self._failed(failure)
        finally:
            await connection.close()

    def _failed(self, error: ApiError) -> None:
        """No watch is open by now, and the consumer may give the position up."""
        not_before = time.monotonic() + self._consumer.on_failure(error) + self._reconnect.delay()
        self._enter(Lost(not_before) if isinstance(self.state, Lost) else Connecting(not_before))
