"""Which failed requests enforcing prevents and which it does not, and how many deploys there were.

A request that fails on the controller's outdated list is served if our list has a ready pod for it.
That is not so while the backend has no ready pod, or while a pending change keeps all of them from
that request. Times are arguments: there is no clock here.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.model import covers, peers
from endpointsync.model.covers import EVERYTHING, Cover
from endpointsync.model.steps import Step, Summary
from endpointsync.observe.ledger import Sums

DEPLOY_SECONDS = 60  # new pods of one Service that come closer together belong to one deploy
_WORKER_SECONDS = 2  # for which a worker may still use the controller's list from before a post
_NO_PODS = peers.digest("")
_MOST_OUTLOOKS = 8  # for each backend; nginx's counts reach us within a second or two

Counts = Mapping[str, tuple[int, float]]  # by nginx's location: how many requests, and when


class _Outlook(NamedTuple):
    """What a request for one backend can expect."""

    is_empty: bool = False  # our list has no ready pod
    held_back: tuple[Cover, ...] = ()  # it has none for a request that one of these covers
    is_unlisted: bool = False  # the controller's list is empty

    def holds_back(self, backend: str, location: str) -> bool:
        return any(_covers_location(each, backend, location) for each in self.held_back)


def _held_back(summary: Summary) -> tuple[Cover, ...]:
    hold = summary.hold
    if not hold or not peers.as_set(summary.listed or "").isdisjoint(hold.in_use):
        return ()
    return (EVERYTHING,) if hold.is_total else tuple(each.edit.cover for each in hold.holding)


def _covers_location(cover: Cover, backend: str, location: str) -> bool:
    """Whether a change covers all the requests of one of nginx's present locations. A new host or
    a longer path takes few of those, as it has yet to get its clients."""
    ingress, server, path = location.split(" ", 2)
    if cover.everything or backend in cover.backends or ingress in cover.ingresses:
        return True
    own_start = covers.start_of(path)
    return any(
        name == server and own_start.startswith(start) and len(path) <= length
        for name, start, length in cover.paths
    )


class Forecast:
    def __init__(self) -> None:
        self._outlooks: dict[str, collections.deque[tuple[float, _Outlook]]] = {}

    def take(self, step: Step) -> None:
        if step.after is None or step.after.listed is None:
            self._outlooks.pop(step.backend, None)
            return
        outlook = _Outlook(not step.after.listed, _held_back(step.after), step.posted == _NO_PODS)
        known = self._outlooks.get(step.backend)
        if outlook != (known[-1][1] if known else _Outlook()):
            known = self._outlooks[step.backend] = known or collections.deque(maxlen=_MOST_OUTLOOKS)
            ends_the_lag = step.is_post and step.wanted == step.posted
            known.append((step.at + _WORKER_SECONDS * ends_the_lag, outlook))

    def classify(self, backend: str, failed: Counts, untried: Counts) -> Sums:
        """Takes the requests that have failed on removed pods, and the 503s that have tried no
        pod. A rate limit gives such a 503 too, so one counts only while no pod was listed."""
        sums = Sums()
        for location, (count, at) in failed.items():
            outlook = self._outlook(backend, at)
            sums.failed_empty += count * outlook.is_empty
            sums.failed_held_back += count * outlook.holds_back(backend, location)
        for location, (count, at) in untried.items():
            outlook = self._outlook(backend, at)
            if outlook.is_unlisted and not (
                outlook.is_empty or outlook.holds_back(backend, location)
            ):
                sums.failed_unlisted += count
        return sums

    def _outlook(self, backend: str, at: float) -> _Outlook:
        known = self._outlooks.get(backend, ())
        return next((each for since, each in reversed(known) if since <= at), _Outlook())


class Deploys:
    """A deploy is a Service's gaining ready pods, whatever the cause."""

    def __init__(self) -> None:
        # When each last gained a pod, the oldest first, and whether that deploy was held back.
        self._under_way: dict[str, tuple[float, bool]] = {}

    def take(self, service: str, is_held_back: bool, now: float) -> Sums:
        """Call it when a Service gains a pod."""
        while (oldest := next(iter(self._under_way), None)) is not None:
            if now - self._under_way[oldest][0] < DEPLOY_SECONDS:
                break
            del self._under_way[oldest]
        known = self._under_way.pop(service, None)
        was_held_back = bool(known and known[1])
        self._under_way[service] = now, is_held_back or was_held_back
        is_news = is_held_back and not was_held_back
        return Sums(deploys=int(not known), deploys_held_back=int(is_news))
