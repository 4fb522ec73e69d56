"""Helpers for time: back-off, a sleep that can be cut short, and sharing the CPU.

The sidecar has one event loop. Long jobs must therefore *give way* now and then, or they would
delay the watch events on their way to nginx.
"""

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
# The most idle time that a CpuBudget credits against the next sleep.
_MOST_CREDIT_SECONDS = 2.5
_TURNS = 4  # How many turns of the event loop a watch event needs to get from its socket to nginx.


def jitter(seconds: float) -> float:
    """Varies a delay by up to 25%. All replicas see the same events, and must not all act on them
    at the same moment."""
    return seconds * random.uniform(0.75, 1.25)


def from_unix(at: float) -> float:
    """Converts a Unix time to the monotonic clock."""
    return time.monotonic() - (time.time() - at)


def clock_time(at: float, timespec: str = "milliseconds") -> str:
    """Formats a time of the monotonic clock as an ISO 8601 time in UTC."""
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


class CpuBudget:
    """Limits a repeated job to a share of one core, by sleeping after each run in proportion to the
    CPU time that it took. Earlier idle time is credited, so a rare short run needs no sleep."""

    def __init__(self, share: float, longest_sleep: float) -> None:
        self._share = share
        self._longest_sleep = longest_sleep
        self._next_run_at = -math.inf

    @contextlib.asynccontextmanager
    async def spending(self) -> AsyncIterator[None]:
        began = time.process_time()
        yield
        sleep = min((time.process_time() - began) / self._share, self._longest_sleep)
        self._next_run_at = max(self._next_run_at, time.monotonic() - _MOST_CREDIT_SECONDS) + sleep
        await asyncio.sleep(self._next_run_at - time.monotonic())


async def give_way() -> None:
    """Lets other tasks run for long enough that a waiting watch event can be sent to nginx."""
    for _ in range(_TURNS):
        await asyncio.sleep(0)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and gives way to other tasks after every two milliseconds of work."""
    resumed = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - resumed > _SLICE_SECONDS:
            await give_way()
            resumed = time.monotonic()
