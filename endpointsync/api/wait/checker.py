"""Runs one task that examines nginx's backends for all callers of /wait, while any is waiting.

Each caller (a *waiter*) asks about one pod address, in one backend or in all. The *planes*, nginx's
http and stream subsystems, tell the task which backends have changed. In a *round* it examines each
of those once, for all addresses together, and then gives each waiter its result.

A *finding* says how one backend uses those addresses. `why_unsure` is a reason why the sidecar
cannot be sure of that. A plane is *holding* while it has the *lease*, the time for which nginx uses
the sidecar's lists of pods in place of the ingress controller's.

Invariants:

 * A waiter's result rests only on findings that were made after it arrived.
 * No result is given from a round during which the preconditions have changed.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from endpointsync.api.responses import plane_of
from endpointsync.api.wait.membership import Finding, Use, examine, pack
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import Alarm, paced

# How often the task polls while a plane is missing or not running, and so cannot wake it.
_NO_ENGINE_SECONDS = 0.25


class Preconditions(NamedTuple):
    """The state on which all findings depend. When it changes, they are all made anew."""

    planes: tuple[Plane, ...]
    holding: tuple[bool, ...]
    # Why the sidecar cannot be sure about any backend, or "".
    why_unsure: str
    is_off: bool


class Observation(NamedTuple):
    """What a round has found for one waiter."""

    preconditions: Preconditions
    # How each backend that the waiter has asked about uses its address, if that backend has it.
    uses: dict[str, Use]
    # The backends that the sidecar cannot be sure about, each with the reason. This looks only at
    # the backend that the waiter has named or, without one, at those in `uses`.
    unsure_backends: dict[str, str]
    # Whether the waiter has named a backend, and that was found.
    backend_exists: bool


class Waiter:
    def __init__(self, backend: str | None, address: str) -> None:
        self.backend = backend
        self.address = pack(address)
        self.seen: Observation | None = None
        self.changed = Alarm()


def _why_unsure(sidecar: Sidecar) -> str:
    if sidecar.engine is None:
        return sidecar.idle_because
    for plane in sidecar.planes:
        if plane.error:
            return plane.error
        if not (plane.pusher.running and plane.posts.post_id):
            return "the controller's backends have not been read"
        if plane.pusher.lease.taken_by_other:
            return "another writer holds the lease"
        # The command `pause` ends the lease directly in nginx. So nginx may already be back on the
        # controller's lists while the sidecar still takes the lease to be its own.
        if plane.pusher.lease.ours and (sidecar.paused or not plane.holding):
            return "the lease is beginning or ending"
    return "our view of the cluster may be stale" if sidecar.engine.stale else ""


def _preconditions(sidecar: Sidecar) -> Preconditions:
    planes = tuple(sidecar.planes)
    holding = tuple(plane.holding for plane in planes)
    return Preconditions(planes, holding, _why_unsure(sidecar), sidecar.settings.mode == "off")


class Checker:
    def __init__(self, sidecar: Sidecar) -> None:
        self.waiters: set[Waiter] = set()
        self._sidecar = sidecar
        self._alarm = Alarm()
        self._preconditions: Preconditions | None = None
        self._changed: set[str] = set()
        # The findings of the backends that a waiter has named, or that have a waiter's address.
        self._findings: dict[str, Finding] = {}

    @contextlib.contextmanager
    def serving(self, waiter: Waiter) -> Iterator[None]:
        self.waiters.add(waiter)
        self._alarm.set()
        try:
            yield
        finally:
            self.waiters.remove(waiter)

    async def run(self) -> None:
        try:
            while True:
                began = time.monotonic()
                if await self._round():
                    # Sleeping for as long as the round took leaves half of the time to other tasks.
                    await asyncio.sleep(time.monotonic() - began)
                await self._alarm.sleep(self._seconds_to_next_look())
        finally:
            self._preconditions = None  # a restart begins afresh
            for plane in self._sidecar.planes:
                plane.subscribers.discard(self._note_changes)

    def _note_changes(self, names: Iterable[str]) -> None:
        self._changed.update(names)
        self._alarm.set()

    def _seconds_to_next_look(self) -> float | None:
        planes = self._sidecar.planes
        if not planes or not all(plane.pusher.running for plane in planes):
            return _NO_ENGINE_SECONDS
        times = [each.look_again_at for each in self._findings.values() if each.look_again_at]
        return max(0, min(times) - time.monotonic()) if times else None

    async def _round(self) -> bool:
        """Examines the backends that are due, and updates the waiters. Returns whether there was
        anything to do."""
        preconditions = _preconditions(self._sidecar)
        waiters = list(self.waiters)
        newcomers = [waiter for waiter in waiters if waiter.seen is None]
        if preconditions != self._preconditions:
            self._preconditions = preconditions
            self._findings = {}
            newcomers = waiters
            for plane in preconditions.planes:
                plane.subscribers.add(self._note_changes)
        named = {waiter.backend for waiter in waiters}
        due = self._take_due(named, {waiter.backend for waiter in newcomers})
        if not due and not newcomers:
            return False

        addresses = {waiter.address for waiter in waiters}
        async for name in paced(() if preconditions.why_unsure else due):
            owner = plane_of(self._sidecar, name)
            finding = await examine(owner, name, addresses) if owner else None
            if finding and (finding.uses or name in named):
                self._findings[name] = finding
            else:
                self._findings.pop(name, None)

        if _preconditions(self._sidecar) == preconditions:
            self._report(waiters, preconditions)
        else:
            self._preconditions = None
            self._alarm.set()
        return True

    def _take_due(self, named: set[str | None], newly_named: set[str | None]) -> set[str]:
        """Returns the backends to examine now, and drops the findings that no waiter needs.

        `named` has the backends that the waiters ask about. `newly_named` has those of the waiters
        that need fresh findings, which are examined even if they have not changed. In both, None
        stands for every backend.
        """
        changed, self._changed = self._changed, set()
        now = time.monotonic()
        for name, finding in list(self._findings.items()):
            if None not in named and name not in named:
                del self._findings[name]
            elif finding.look_again_at and finding.look_again_at <= now:
                changed.add(name)
        due = changed if None in named else {name for name in changed if name in named}
        due.update(name for name in newly_named if name is not None)
        if None in newly_named:
            due.update(*(plane.snapshot.backends for plane in self._sidecar.planes))
        return due

    def _report(self, waiters: list[Waiter], preconditions: Preconditions) -> None:
        by_address: dict[bytes, dict[str, Use]] = {}
        for name, finding in self._findings.items():
            for address, use in finding.uses.items():
                by_address.setdefault(address, {})[name] = use
        unsure_backends = {
            name: each.why_unsure for name, each in self._findings.items() if each.why_unsure
        }
        for waiter in waiters:
            uses = by_address.get(waiter.address, {})
            names = list(uses) if waiter.backend is None else [waiter.backend]
            seen = Observation(
                preconditions,
                {name: uses[name] for name in names if name in uses},
                {name: unsure_backends[name] for name in names if name in unsure_backends},
                waiter.backend in self._findings,
            )
            if seen != waiter.seen:
                waiter.seen = seen
                waiter.changed.set()
