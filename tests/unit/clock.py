"""An event loop whose time passes only when every task waits, and then at once."""

import asyncio
import selectors
from unittest import mock


class _Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


def run(coroutine):
    """Runs it on the fake clock, where work takes no time. Fails if it leaves a task running."""
    selector = _Selector()

    async def checked():
        await coroutine
        leaked = asyncio.all_tasks() - {asyncio.current_task()}
        assert not leaked, f"tasks have leaked: {leaked}"

    with (
        mock.patch("time.monotonic", lambda: selector.now),
        mock.patch("time.process_time", lambda: 0.0),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        runner.run(checked())


class running:
    """Runs coroutines in the background of an `async with` block, and raises what they raise."""

    def __init__(self, *coroutines):
        self._coroutines = coroutines

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(each) for each in self._coroutines]

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
