"""`endpointsync wait`."""

import asyncio

from endpointsync.commands.client import ask
from endpointsync.config.local import Local


def wait(settings: Local, backend: str, address: str, state: str, timeout: float) -> int:
    query = {"backend": backend, "address": address, "state": state, "timeout": str(timeout)}
    asyncio.run(ask(settings, "wait", max(0, timeout) + 5, **query))
    print(f"{address} is {'in' if state == 'in' else 'out of'} {backend}")
    return 0
