"""Finds out who is behind when the controller and the sidecar disagree about a backend's pods.

A *post* is the controller sending its backends to nginx. Usually a difference only means that the
controller is late. But our own watches may have missed a change, so the backend is *unverified*.

This file then makes a *freshness check*: it reads a few of those Services and their EndpointSlices
from the API server. If the cache agrees, the watches are current, and that *verifies* all backends.
The sidecar then confirms the post to nginx. If that does not happen within 2 s of the post, nginx
goes back to the controller's addresses by itself.
"""

import asyncio
import random
import time
from collections.abc import Callable

from endpointsync.cluster.api import ApiError
from endpointsync.cluster.spot_check import SpotChecker
from endpointsync.model.backend import Backend
from endpointsync.nginx.plane import Plane
from endpointsync.support.timing import Alarm, Backoff

# The most Services that one check reads. It must read real objects, because a watch that has
# stopped delivering looks the same as one that has nothing to deliver.
_SAMPLE = 4
# A difference that is older than this is taken to be one that the settings make on purpose.
_RECENT_SECONDS = 300


class PostVerifier:
    def __init__(self, planes: list[Plane], spot_checker: SpotChecker) -> None:
        self._planes = planes
        self._spot_checker = spot_checker
        self._posted = Alarm()

    def wake(self) -> None:
        """Starts a check if any backend is unverified. Call it after each post."""
        self._posted.set()

    async def run(self, routine_seconds: Callable[[], float]) -> None:
        """Checks after each post that differs, and every `routine_seconds()` without one."""
        backoff = Backoff(0.25, 5)
        routine_at = time.monotonic() + routine_seconds()
        while True:
            await self._posted.sleep(routine_at - time.monotonic())
            sample = self._unverified()
            if time.monotonic() >= routine_at:
                sample = sample or self._recently_changed()
                routine_at = time.monotonic() + routine_seconds()
            if sample and not await self._check(sample):
                routine_at = time.monotonic() + backoff.delay()
            else:
                backoff.reset()

    def _unverified(self) -> list[Backend]:
        """Picks some unverified backends. It prefers those for which the controller has a pod list
        that we have never had, as that is the likeliest sign of a missed change, and then those
        whose list the controller has changed last."""
        found = [p.snapshot.backends[name] for p in self._planes for name in p.posts.unverified]
        found.sort(
            key=lambda each: (not each.recent_lists.has_had_controllers_list, each.list_posted_at)
        )
        return found[-_SAMPLE:]

    def _recently_changed(self) -> list[Backend]:
        """Picks one backend that differs from the controller's, and whose list has lately changed.

        Suppose that a pod turns unready and then ready again, and our watch misses the second
        event. The controller may see no difference and post nothing, so only this check finds the
        mistake.
        """
        since = time.monotonic() - _RECENT_SECONDS
        differing = (each for p in self._planes for each in p.snapshot.index.differing.values())
        found = [each for each in differing if each.recent_lists.records[-1].at > since]
        return random.sample(found, min(len(found), 1))

    async def _check(self, sample: list[Backend]) -> bool:
        """Checks these backends' Services, and returns whether the cache was right."""
        # The check says nothing about a post that comes after it began, so the posts are noted
        # first.
        posts = [plane.posts.last for plane in self._planes]
        try:
            services = sorted({each.service for each in sample})
            if not await self._spot_checker.services(services):
                return False
        except ApiError as error:
            await asyncio.sleep(error.retry_after)
            return False
        for plane, post in zip(self._planes, posts, strict=True):
            plane.mark_verified(post)
        return True
