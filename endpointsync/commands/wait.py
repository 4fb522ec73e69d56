"""`endpointsync wait`: waits until nginx has taken a pod's address out, or put it in.

The running sidecar does the waiting, in its route /wait. This file calls that and prints the
result. If the wait fails, `ask` raises the sidecar's error, and the command exits 1.
"""

import asyncio

from endpointsync.commands.client import ask
from endpointsync.config.local import LocalSettings

_GRACE_SECONDS = 10  # the sidecar may answer up to 5 s after the timeout


def wait(
    settings: LocalSettings,
    backend: str | None,
    address: str,
    state: str,
    timeout: float,
    replicas: str | None,
) -> int:
    query = {"address": address, "state": state, "timeout": str(timeout)}
    if backend is not None:
        query["backend"] = backend
    if replicas is not None:
        query["replicas"] = replicas
    answer = asyncio.run(ask(settings, "wait", max(0, timeout) + _GRACE_SECONDS, **query))

    if state == "in":
        line = f"{address} is in {backend or 'its backends'}"
    else:
        line = f"{address} is out of {backend or 'every backend'}"
    if count := answer.get("replicas"):
        line += " on the only replica" if count == 1 else f" on all {count} replicas"
    print(line)
    if remaining := answer.get("remaining_traffic"):
        print(f"It may still get {' and '.join(remaining)} traffic.")
    if answer.get("known") is False:
        print("The backend did not have this address during the wait.")
    if skipped := answer.get("replicas_not_serving"):
        print(f"Replicas that are not ready, and were not asked: {skipped}.")
    return 0
