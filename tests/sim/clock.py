"""An event loop without sockets, whose time passes only when every task waits, and then at once."""

import asyncio
from unittest import mock

UNIX_OFFSET = 1_800_000_000  # what the wall clock is ahead of the monotonic one


class _Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now, self._selector = 1000.0, self

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass


def run(coroutine):
    """Returns its result. Fails if it leaves a task running."""
    loop = _Loop()
    clocks = {
        "monotonic": loop.time,
        "time": lambda: loop.now + UNIX_OFFSET,
        "process_time": lambda: 0.0,
    }
    with mock.patch.multiple("time", **clocks), asyncio.Runner(loop_factory=lambda: loop):
        result = loop.run_until_complete(coroutine)
        leaked = asyncio.all_tasks(loop)
        assert not leaked, f"tasks have leaked: {leaked}"
    return result
