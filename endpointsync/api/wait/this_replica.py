"""Waits until this replica's nginx has a pod's address in or out, as a caller of /wait has asked.

One `Checker` task examines the backends for all callers, and gives each an `Observation` whenever
its result changes. This file decides whether that is what the caller wants, and words the error if
the time runs out. No wait succeeds while the sidecar cannot be sure which pods nginx uses
(`why_unsure`). A *plane* is nginx's http or stream subsystem, and has a `post_id` once its backends
have been read.
"""

import asyncio
import time
from typing import NamedTuple

from endpointsync.api.wait.checker import Checker, Observation, Waiter
from endpointsync.api.wait.membership import Membership
from endpointsync.api.wait.query import Query, WaitError
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.runtime.task_restart import keep_running

# Even a caller with a timeout of 0 waits up to this long for its first observation.
_FIRST_LOOK_SECONDS = 3
_OBSTACLES = {
    Membership.IN: "nginx sends it requests",
    Membership.EJECTED: "it is ejected, and may be back",
    Membership.CHANGING: "nginx has yet to take up its last change",
    Membership.WITHHELD: "some requests may not use it until nginx has loaded their rules",
    Membership.STILL_IN_USE: "some requests use it until nginx has loaded their rules",
}


class NoSuchBackend(Exception):
    pass


class Success(NamedTuple):
    # The backends that have had the address at some time during the wait.
    backends: list[str]
    remaining: frozenset[str]  # the traffic that it may get although it is out


def _obstacle(query: Query, seen: Observation, is_local: bool) -> str:
    """Says why the address is not yet as the caller wants it, or returns "" if it is.

    "out" means out of every backend that was asked about. "in" means in at least one, and clearly
    in or out in the others. Only a caller on loopback is told the name of a backend that it did not
    give.
    """

    def in_backend(name: str, text: str) -> str:
        return f"{text} ({name})" if is_local and query.backend is None else text

    if seen.preconditions.why_unsure:
        return f"we cannot vouch for any backend: {seen.preconditions.why_unsure}"
    for name, why_unsure in seen.unsure_backends.items():
        return in_backend(name, f"we cannot vouch for the backend: {why_unsure}")
    allowed = {Membership.OUT, Membership.IN} if query.state == "in" else {Membership.OUT}
    for name, use in seen.uses.items():
        if use.membership not in allowed:
            return in_backend(name, _OBSTACLES[use.membership])
    if query.state == "in" and all(use.membership is Membership.OUT for use in seen.uses.values()):
        return "nginx does not use it as a ready pod"
    return ""


def _failure(query: Query, seen: Observation, obstacle: str) -> Exception:
    """Returns the error for a wait that has timed out. If there was no obstacle and the backend
    exists, the wait failed because no backend ever had the address."""
    planes = seen.preconditions.planes
    if not planes or not all(plane.posts.post_id for plane in planes):
        return WaitError(503, f"no backends are known: {seen.preconditions.why_unsure}")
    if query.backend is not None and all(query.backend not in p.snapshot.backends for p in planes):
        return NoSuchBackend()
    if not obstacle:
        return WaitError(
            404,
            f"{query.address} is not known as a pod of {query.backend or 'any backend'}; a call"
            " from the kubelet, or through NAT or a mesh, must give the pod's address",
        )
    if query.state == "in":
        wanted = f"in {query.backend or 'its backends'}"
    else:
        wanted = f"out of {query.backend or 'every backend'}"
    return WaitError(504, f"{query.address} is not {wanted} after {query.seconds:g} s: {obstacle}")


class ThisReplica:
    """Starts a checker for the first caller, and ends it after the last."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._running: tuple[Checker, asyncio.Task[None]] | None = None

    async def wait(self, query: Query, is_local: bool) -> Success:
        """Returns once the address is as the query wants it. Raises WaitError or NoSuchBackend."""
        if self._running is None:
            checker = Checker(self._sidecar)
            self._running = checker, asyncio.create_task(keep_running("wait", checker.run))
        checker, task = self._running
        waiter = Waiter(query.backend, query.address)
        try:
            with checker.serving(waiter):
                return await self._follow(waiter, query, is_local)
        finally:
            if not checker.waiters:
                task.cancel()
                self._running = None

    async def _follow(self, waiter: Waiter, query: Query, is_local: bool) -> Success:
        deadline = time.monotonic() + query.seconds
        known_in: set[str] = set()
        await waiter.changed.sleep(max(query.seconds, _FIRST_LOOK_SECONDS))
        while seen := waiter.seen:
            if seen.preconditions.is_off:
                raise WaitError(503, "no backends are known: the mode is off")
            known_in.update(seen.uses)
            obstacle = _obstacle(query, seen, is_local)
            is_found = query.backend is None or seen.backend_exists
            if not obstacle and is_found and (known_in or not query.must_be_known):
                remaining = (kind for use in seen.uses.values() for kind in use.remaining)
                return Success(sorted(known_in), frozenset(remaining))
            if time.monotonic() >= deadline:
                raise _failure(query, seen, obstacle)
            await waiter.changed.sleep(deadline - time.monotonic())
        raise WaitError(503, "the backends could not be examined in time")
