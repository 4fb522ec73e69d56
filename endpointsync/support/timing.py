"""Small helpers for time: back-off, an alarm, and giving way in long loops."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime
from typing import TypeVar

T = TypeVar("T")
_SLICE_SECONDS = 0.002
_SAVED_REST_SECONDS = 2.5
_TURNS = 4  # of the event loop, for an event to get from its socket to nginx


def jitter(seconds: float) -> float:
    """All replicas see the same events, and must not all act on them at the same moment."""
    return seconds * random.uniform(0.75, 1.25)


def from_unix(at: float) -> float:
    """A Unix time on the monotonic clock."""
    return time.monotonic() - (time.time() - at)


def clock_time(at: float, timespec: str = "milliseconds") -> str:
    """A time of the monotonic clock, in UTC."""
    moment = datetime.fromtimestamp(time.time() - (time.monotonic() - at), UTC)
    return moment.isoformat(timespec=timespec)


class Backoff:
    """Delays that double, up to a limit."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._next = first

    def reset(self) -> None:
        self._next = self._first

    def delay(self) -> float:
        delay = self._next
        self._next = min(delay * 2, self._longest)
        return jitter(delay)


class Alarm(asyncio.Event):
    """Lets one task cut short the sleep of another."""

    async def sleep(self, seconds: float | None) -> None:
        """Sleeps until the time is up or the alarm has been set, and clears it."""
        timer = None
        if seconds is not None:
            timer = asyncio.get_running_loop().call_later(seconds, self.set)
        try:
            await self.wait()
        finally:
            if timer:
                timer.cancel()
        self.clear()


class Ration:
    """Holds a repeated job to a share of a core. After a calm time, a small one needs no rest."""

    def __init__(self, share: float, longest_rest: float) -> None:
        self._share = share
        self._longest_rest = longest_rest
        self._rested_at = -math.inf

    @contextlib.asynccontextmanager
    async def spending(self) -> AsyncIterator[None]:
        began = time.process_time()
        yield
        rest = min((time.process_time() - began) / self._share, self._longest_rest)
        self._rested_at = max(self._rested_at, time.monotonic() - _SAVED_REST_SECONDS) + rest
        await asyncio.sleep(self._rested_at - time.monotonic())


async def give_way() -> None:
    for _ in range(_TURNS):
        await asyncio.sleep(0)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterates, letting the live path run every two milliseconds."""
    resumed = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - resumed > _SLICE_SECONDS:
            await give_way()
            resumed = time.monotonic()
