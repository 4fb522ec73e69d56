"""Refutes the controller's news, with one proof that our watches are current for all backends.

Until then its post stays unanswered, and nginx ends the lease by itself if that lasts 2 s.
"""

import asyncio
import random
import time
from collections.abc import Callable

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.confirm import Confirmer
from endpointsync.model.backend import Backend
from endpointsync.nginx.plane import Plane
from endpointsync.support.timing import Alarm, Backoff

_SAMPLE = 4  # Services that are read, since a watch that has gone mute looks current
_RECENT_SECONDS = 300  # an older difference is one of those that the options make on purpose


class Prover:
    def __init__(self, planes: list[Plane], confirmer: Confirmer) -> None:
        self._planes = planes
        self._confirmer = confirmer
        self._posted = Alarm()

    def wake(self) -> None:
        """Call it after each post."""
        self._posted.set()

    async def run(self, patrol_seconds: Callable[[], float]) -> None:
        backoff = Backoff(0.25, 5)
        patrol_at = time.monotonic() + patrol_seconds()
        while True:
            await self._posted.sleep(patrol_at - time.monotonic())
            sample = self._doubted()
            if time.monotonic() >= patrol_at:
                sample = sample or self._recently_changed()
                patrol_at = time.monotonic() + patrol_seconds()
            if sample and not await self._prove(sample):
                patrol_at = time.monotonic() + backoff.delay()
            else:
                backoff.reset()

    def _doubted(self) -> list[Backend]:
        """A list that we have never had is the likeliest sign of a missed change."""
        found = [p.snapshot.backends[name] for p in self._planes for name in p.snapshot.doubted]
        found = [each for each in found if not each.history.has_had_theirs] or found
        return random.sample(found, min(len(found), _SAMPLE))

    def _recently_changed(self) -> list[Backend]:
        """A change that was undone brings no post, so now and then we ask without one."""
        since = time.monotonic() - _RECENT_SECONDS
        differing = (each for p in self._planes for each in p.snapshot.contested.values())
        found = [each for each in differing if each.history.steps[-1].at > since]
        return random.sample(found, min(len(found), 1))

    async def _prove(self, sample: list[Backend]) -> bool:
        posts = [plane.last_post for plane in self._planes]
        try:
            services = sorted({each.service for each in sample})
            if not await self._confirmer.services(services):
                return False
        except ApiError as error:
            await asyncio.sleep(error.retry_after)
            return False
        for plane, post in zip(self._planes, posts, strict=True):
            plane.refute(post)
        return True
