"""Works out, for `report`, which failed requests the sidecar can prevent, and counts the deploys.

In shadow mode nginx still uses the ingress controller's list of pods, and counts the requests that
fail because that list is outdated. Enforce mode would have served such a request if the sidecar's
own list had a ready pod for it. There are two cases in which it had none:

 * The backend had no ready pod at all.
 * Every ready pod was *held back*. While nginx has yet to load a changed Ingress, the requests that
   the change can affect (those that it *covers*) get no pod that is newer than the change.

A *post* is an update from the controller to nginx. The caller passes the time as an argument.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.model import covers, peers
from endpointsync.model.covers import EVERYTHING, Cover
from endpointsync.model.steps import BackendSummary, Step
from endpointsync.observe.ledger import Sums

DEPLOY_SECONDS = 60  # new pods of one Service that come closer together than this are one deploy
_WORKER_SECONDS = 2  # a worker may use the controller's previous list for this long after a post
_NO_PODS = peers.digest("")
_MOST_OUTLOOKS = 8  # kept for each backend; nginx's counts reach us within a second or two

# For each nginx location, as "namespace/ingress server path": how many requests, and when the last
# one began.
CountsByLocation = Mapping[str, tuple[int, float]]


class _Outlook(NamedTuple):
    """What a request for one backend could expect, from some moment on."""

    is_empty: bool = False  # our list has no ready pod
    held_back: tuple[Cover, ...] = ()  # our list has no pod for a request that one of these covers
    is_unlisted: bool = False  # the controller's list is empty

    def holds_back(self, backend: str, location: str) -> bool:
        return any(_covers_location(each, backend, location) for each in self.held_back)


def _held_back(summary: BackendSummary) -> tuple[Cover, ...]:
    withholding = summary.withholding
    if not withholding or not peers.as_set(summary.our_peers or "").isdisjoint(withholding.in_use):
        return ()
    return (
        (EVERYTHING,)
        if withholding.is_total
        else tuple(each.edit.cover for each in withholding.changes)
    )


def _covers_location(cover: Cover, backend: str, location: str) -> bool:
    """Whether a change covers all the requests of one of nginx's present locations.

    A change that adds a host or a longer path does not count. It takes few of those requests,
    because the new route has yet to get its clients.
    """
    ingress, server, path = location.split(" ", 2)
    if cover.everything or backend in cover.backends or ingress in cover.ingresses:
        return True
    own_start = covers.start_of(path)
    return any(
        name == server and own_start.startswith(start) and len(path) <= length
        for name, start, length in cover.paths
    )


class Forecast:
    """Keeps each backend's last few outlooks, to judge a failure by the time at which it began."""

    def __init__(self) -> None:
        self._outlooks: dict[str, collections.deque[tuple[float, _Outlook]]] = {}

    def take(self, step: Step) -> None:
        if step.after is None or step.after.our_peers is None:
            self._outlooks.pop(step.backend, None)
            return
        outlook = _Outlook(
            not step.after.our_peers, _held_back(step.after), step.posted == _NO_PODS
        )
        known = self._outlooks.get(step.backend)
        if outlook != (known[-1][1] if known else _Outlook()):
            known = self._outlooks[step.backend] = known or collections.deque(maxlen=_MOST_OUTLOOKS)
            ends_the_lag = step.is_newly_posted and step.wanted == step.posted
            known.append((step.at + _WORKER_SECONDS * ends_the_lag, outlook))

    def classify(self, backend: str, failed: CountsByLocation, untried: CountsByLocation) -> Sums:
        """Sorts nginx's counts of failed requests by whether our list had a pod for them.

        `failed` has the requests that failed on pods which Kubernetes had removed. `untried` has
        the 503s that tried no pod. A rate limit gives such a 503 too, so one counts only while the
        controller's list was empty.
        """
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
    """Counts deploys. Whenever a Service gains ready pods, for any cause, that is a deploy."""

    def __init__(self) -> None:
        # For each Service, when it last gained a pod and whether that deploy was held back. The
        # oldest comes first.
        self._under_way: dict[str, tuple[float, bool]] = {}

    def take(self, service: str, is_held_back: bool, now: float) -> Sums:
        """Call it when a Service gains a pod. Returns what to add to the counts of deploys."""
        while (oldest := next(iter(self._under_way), None)) is not None:
            if now - self._under_way[oldest][0] < DEPLOY_SECONDS:
                break
            del self._under_way[oldest]
        known = self._under_way.pop(service, None)
        was_held_back = bool(known and known[1])
        self._under_way[service] = now, is_held_back or was_held_back
        is_newly_held_back = is_held_back and not was_held_back
        return Sums(deploys=int(not known), deploys_held_back=int(is_newly_held_back))
