"""Restarts a task that has failed, and nothing around it."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from endpointsync.support import logs, metrics
from endpointsync.support.timing import Backoff


async def supervise(name: str, job: Callable[[], Awaitable[None]]) -> None:
    backoff = Backoff(0.5, 30)
    while True:
        started = time.monotonic()
        try:
            await job()
        except Exception:
            logs.exception("a task has failed and will restart", task=name)
            metrics.TASK_FAILURES.inc()
            if time.monotonic() - started > 60:
                backoff.reset()
            await asyncio.sleep(backoff.delay())
