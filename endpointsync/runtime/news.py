"""Settles who is right when the controller's list is not ours. compute/history.py has the rule."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from itertools import starmap

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.confirm import Confirmer
from endpointsync.compute.backend import Backend
from endpointsync.compute.history import Standing
from endpointsync.dataplane.plane import Plane
from endpointsync.support import logs
from endpointsync.support.timing import Alarm, Backoff

PROOF_SECONDS = 2.0  # from the news to the read that must confirm our list
# A late controller leaves many backends questioned by one post. A broken watch shows in any.
_SAMPLE = 4
_AT_ONCE = 8
_RECENT_SECONDS = 300  # an older difference is one of those that the options make on purpose


class Referee:
    """Reads the Services that are in question, and hands back those that are not confirmed."""

    def __init__(self, planes: list[Plane], confirmer: Confirmer) -> None:
        self._planes = planes
        self._confirmer = confirmer
        self._reads_due = Alarm()
        self._deadline_moved = Alarm()

    def wake(self) -> None:
        """Call it after each post."""
        self._reads_due.set()
        self._deadline_moved.set()

    async def enforce_deadlines(self) -> None:
        """Runs apart from the reads, which may hang."""
        while True:
            now, next_at = time.monotonic(), math.inf
            for plane, backend in self._standing(Standing.SUSPECT):
                deadline = backend.history.since + PROOF_SECONDS
                if deadline <= now:
                    self._overrule(plane, backend, "no read has confirmed our list in time")
                else:
                    next_at = min(next_at, deadline)
            await self._deadline_moved.sleep(None if next_at == math.inf else next_at - now)

    async def read(self, patrol_seconds: Callable[[], float]) -> None:
        backoff = Backoff(0.25, 5)
        patrol_at = time.monotonic() + patrol_seconds()
        while True:
            if time.monotonic() >= patrol_at:
                self._patrol()
                patrol_at = time.monotonic() + patrol_seconds()
            if await self._read_those_in_question():
                backoff.reset()
                await self._reads_due.sleep(patrol_at - time.monotonic())
            else:
                await self._reads_due.sleep(backoff.delay())

    def _patrol(self) -> None:
        """A change that was undone brings no post, so now and then we ask without one."""
        now = time.monotonic()
        histories = [backend.history for _, backend in self._standing(Standing.TRUSTED)]
        if recent := [each for each in histories if now - each.steps[-1].at < _RECENT_SECONDS]:
            random.choice(recent).question(now)

    def _standing(self, wanted: Standing) -> list[tuple[Plane, Backend]]:
        return [(p, backend) for p in self._planes for backend in p.snapshot.standing(wanted)]

    async def _read_those_in_question(self) -> bool:
        """Returns whether all of them were confirmed."""
        began, questioned = time.monotonic(), self._standing(Standing.QUESTIONED)
        overruled = self._standing(Standing.OVERRULED)
        sample = random.sample(questioned, min(len(questioned), _SAMPLE))
        suspects = self._standing(Standing.SUSPECT)
        queue = [*suspects, *sample, *overruled]
        for at in range(0, len(queue), _AT_ONCE):
            if at >= len(suspects) and self._reads_due.is_set():
                return False  # a new post may have brought suspects, which go first
            if not all(await asyncio.gather(*starmap(self._read, queue[at : at + _AT_ONCE]))):
                return False
        for _, backend in questioned:
            if backend.history.standing is Standing.QUESTIONED:
                backend.history.trust(began)
        return True

    async def _read(self, plane: Plane, backend: Backend) -> bool:
        if backend.binding is None or backend.history.standing is Standing.TRUSTED:
            return True
        service, began = backend.binding.service, time.monotonic()
        try:
            right = await self._confirmer.service(service)
        except ApiError as error:
            await asyncio.sleep(error.retry_after)
            return False
        if not right:
            # Without news, the controller's list may be older still. A listing is on its way.
            if backend.history.standing is Standing.SUSPECT:
                self._overrule(plane, backend, "a read has shown our list to be outdated")
            return False
        for each in self._planes:
            each.confirm(service, began)
        return True

    def _overrule(self, plane: Plane, backend: Backend, why: str) -> None:
        logs.warning("left to the controller", backend=backend.definition.name, detail=why)
        plane.overrule(backend.definition.name)
