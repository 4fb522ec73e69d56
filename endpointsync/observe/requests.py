"""Collects nginx's counts of the requests that fail or go to pods which Kubernetes has removed.

In enforce mode, nginx's workers know the removed pods from the addresses that the sidecar pushes.
In shadow mode it pushes none, so this file tells nginx of each removed pod with a *mark*. Marks are
in a shared dict of their own, which load balancing never reads. One call to nginx (`tally`) both
sends marks and fetches the counts.

A mark stays true until its pod comes back, so only then is it deleted. When the dict is full, nginx
evicts the least recently used marks.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from endpointsync.model.steps import Step
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.observe.change import moved
from endpointsync.observe.timeline import Timeline
from endpointsync.support.timing import Alarm, paced

_RENEW_SECONDS = 4  # nginx stops looking at the marks 10 s after our last call
_RETRY_SECONDS = 1
_TOTAL_SECONDS = 10  # between two reads of nginx's count of all requests
_MOST_MARKS = 1000  # in one call to nginx


class Shadowed(NamedTuple):
    # Shadow mode applies to every backend except those in these namespaces.
    but: frozenset[str]

    def has(self, service: str) -> bool:
        return service.partition("/")[0] not in self.but


class _Marking(NamedTuple):
    instance: str  # identifies the start of nginx that has our marks
    backends: Shadowed


class RequestCounter:
    """Sends the marks and passes nginx's counts to the timeline.

    `shadowed` returns the backends that are in shadow mode now, or None. `on_change` is called when
    `is_marking` may have changed, and every few seconds.
    """

    def __init__(
        self,
        plane: Plane,
        timeline: Timeline,
        shadowed: Callable[[], Shadowed | None],
        on_change: Callable[[], None],
    ) -> None:
        self._plane = plane
        self._timeline = timeline
        self._shadowed = shadowed
        self._on_change = on_change
        self._marking: _Marking | None = None
        # By "backend peer", where a peer is "address:port": when the pod was removed, or None to
        # delete its mark. A backend's name alone voids all its earlier marks.
        self._unsent: dict[str, float | None] = {}
        self._catalog = ""  # the controller's last update for which outdated peers were marked
        self._renewed_at = 0.0
        self._total: int | None = None
        self._total_read_at = -math.inf
        self._alarm = Alarm()
        self._turn = asyncio.Lock()

    @property
    def is_marking(self) -> bool:
        return self._marking is not None

    def take(self, step: Step) -> None:
        """Queues the marks for the pods that came or went when a backend was recomputed."""
        if not (self._marking and step.after and step.is_visible):
            return
        if not self._marking.backends.has(step.service):
            return
        before = step.before.listed if step.before else None
        if before is not None and step.after.listed is None:
            # We no longer follow this backend, so we would not see its pods come back. Void its
            # marks.
            self._unsent[step.backend] = time.time()
        else:
            came, went = moved(before, step.after.listed)
            self._unsent |= {f"{step.backend} {peer}": None for peer in came}
            self._unsent |= {f"{step.backend} {peer}": time.time() for peer in went}
        self._alarm.set()

    def review(self) -> None:
        """Wakes `run` if there may be marks to send or counts to fetch. Call it after each reply
        from nginx."""
        state = self._plane.nginx_state
        if self._marking or self._shadowed() or (state and state.tallies):
            self._alarm.set()

    async def run(self) -> None:
        while True:
            await self._alarm.sleep(_RENEW_SECONDS)
            if self._is_due():
                await self.exchange()
            self._on_change()
            is_counting = self._marking or self._plane.holding
            if is_counting and time.monotonic() - self._total_read_at >= _TOTAL_SECONDS:
                await self.read_total()
            if not self._marking:
                await asyncio.sleep(_RETRY_SECONDS)

    async def exchange(self) -> None:
        # The timeline must first record which pods are new. Otherwise a failure of such a pod would
        # not be recognised as one in its first seconds.
        await self._timeline.catch_up()
        async with self._turn:
            try:
                await self._send_all()
            except NginxError:
                # The code that pushes addresses reports what is wrong with nginx.
                self._marking = None

    async def read_total(self) -> None:
        """Records how many requests nginx has served since the last call. nginx counts them anyway,
        so this adds no work to a request."""
        self._total_read_at = time.monotonic()
        async with self._turn:
            total = await self._plane.channel.requests_taken()
        before, self._total = self._total, total
        if before is not None and total is not None:  # a restart of nginx resets its count
            ledger = self._timeline.past.ledger(self._plane.holding)
            ledger.add_requests(max(0, total - before), time.monotonic())

    def _wanted(self) -> _Marking | None:
        state, backends = self._plane.nginx_state, self._shadowed()
        return (
            _Marking(state.instance, backends)
            if state and self._plane.catalog_id and backends
            else None
        )

    def _is_due(self) -> bool:
        state = self._plane.nginx_state
        if self._marking != self._wanted() or (state and state.tallies):
            return True
        is_old = time.monotonic() - self._renewed_at >= _RENEW_SECONDS
        has_news = bool(self._unsent) or self._catalog != self._plane.catalog_id
        return bool(self._marking) and (is_old or has_news)

    async def _send_all(self) -> None:
        wanted = self._wanted()
        afresh = wanted != self._marking or not wanted
        if afresh:
            self._marking, self._unsent, self._catalog = wanted, {}, ""
        if wanted and self._catalog != self._plane.catalog_id:
            self._catalog = self._plane.catalog_id
            await self._mark_outdated_peers(wanted.backends)
        self._renewed_at = time.monotonic()
        while True:
            keys = list(itertools.islice(self._unsent, _MOST_MARKS))
            marks = {key: self._unsent.pop(key) for key in keys}
            message = {"shadow": bool(wanted), "afresh": afresh, "marks": marks}
            for each in await self._plane.channel.tally(message):
                backend = self._plane.snapshot.backends.get(each.backend)
                if each.is_held or each.sent or (backend and backend.entry):
                    self._timeline.count((backend and backend.service) or each.backend, each)
            afresh = False
            if not self._unsent:
                return

    async def _mark_outdated_peers(self, backends: Shadowed) -> None:
        """Marks the pods that the ingress controller lists and we do not.

        This finds the pods that were removed before marking began. For a pod that has a mark
        already, nginx keeps the earlier time.
        """
        async for name, backend in paced(list(self._plane.snapshot.contested.items())):
            _, went = moved(backend.definition.peers, backend.summary.listed)
            for peer in went if backends.has(backend.service) else ():
                self._unsent.setdefault(f"{name} {peer}", time.time())
