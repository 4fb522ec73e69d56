"""Keeps one asyncio job running, so that a bug in it does not stop the rest of the sidecar."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from endpointsync.support import logs, metrics
from endpointsync.support.timing import Backoff


async def keep_running(name: str, job: Callable[[], Awaitable[None]]) -> None:
    """Runs the job again and again: at once if it returns, and after a back-off if it raises."""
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
