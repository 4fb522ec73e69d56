"""Keeps one Kubernetes watch open, and opens another whenever it ends or its consumer asks.

The loop passes each event to its consumer, which keeps the resourceVersion from which the next
watch starts. The loop is always in one of four states:

 * Lost, until the consumer starts a list and so has a resourceVersion;
 * Connecting, until a watch is open;
 * Watching, until the watch ends or the consumer suspects it;
 * Replacing, until a new watch is open in place of the suspect one.

A state's `not_before` is the earliest time for the next request, on the monotonic clock.
"""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Protocol

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.connection import VERSION_REFUSED, Connection, Connector
from endpointsync.cluster.events import Event
from endpointsync.model.objects import version_number
from endpointsync.support.timing import Alarm, Backoff

_LASTING_SECONDS = 5  # A watch that ends sooner than this counts as a failure.
_CALM_SECONDS = 30  # Replacements back off. After this long without one, the back-off starts over.


@dataclass(frozen=True)
class Lost:
    """There is no resourceVersion to watch from. The first page of a list will give one."""

    not_before: float


@dataclass(frozen=True)
class Connecting:
    """There is a resourceVersion to watch from, but no watch is open."""

    not_before: float


@dataclass(frozen=True)
class Watching:
    """A watch is open, and the task `reader` passes its events to the consumer."""

    reader: asyncio.Task[None]


@dataclass(frozen=True)
class Replacing:
    """The open watch may be broken or behind. It is still read until a new one is open, because the
    API server may refuse new watches while the old one works."""

    reader: asyncio.Task[None]
    not_before: float


State = Lost | Connecting | Watching | Replacing


class Consumer(Protocol):
    """Receives a watch loop's events, states and failures, and tells it where to resume."""

    @property
    def resource_version(self) -> str: ...
    @property
    def ping_seconds(self) -> float: ...
    def on_event(self, event: Event) -> None: ...
    def on_state(self, state: State) -> None: ...
    def on_failure(self, error: ApiError) -> float:
        """Returns the least time to wait before the next try."""


class WatchLoop:
    def __init__(self, connector: Connector, consumer: Consumer) -> None:
        self.state: State = Lost(-math.inf)
        self._connector = connector
        self._consumer = consumer
        self._moved = Alarm()
        self._reconnect = Backoff(0.1, 5)
        self._replace = Backoff(1, 8)
        self._replace_at = -math.inf  # the earliest time for the next replacement

    def find_resource_version(self) -> None:
        if isinstance(self.state, Lost):
            self._enter(Connecting(self.state.not_before))

    def lose_resource_version(self) -> None:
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
        """Changes the state, and stops reading the old watch unless the new state is Replacing."""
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
        resource_version = self._consumer.resource_version
        try:
            connection = await self._connector.open(resource_version)
        except ApiError as error:
            if isinstance(self.state, Replacing) and error.status not in VERSION_REFUSED:
                not_before = max(self._replace_at, time.monotonic() + error.retry_after)
                # The old watch is still open, and the consumer suspects it already. So this failure
                # is not reported, and only delays the next try.
                self._enter(Replacing(self.state.reader, not_before))
            else:
                self._failed(error)
            return None
        if isinstance(self.state, Lost) or version_number(
            self._consumer.resource_version
        ) < version_number(resource_version):
            # The resourceVersion was lost while this watch opened, so it starts at the wrong one.
            await connection.close()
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
        """Reports a failure to the consumer, and schedules the next try. The consumer may call
        `lose_resource_version` in response, so the state is read only afterwards."""
        not_before = time.monotonic() + self._consumer.on_failure(error) + self._reconnect.delay()
        self._enter(Lost(not_before) if isinstance(self.state, Lost) else Connecting(not_before))
