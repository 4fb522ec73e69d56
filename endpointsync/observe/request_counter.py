"""Collects nginx's counts of the requests that fail or go to pods which Kubernetes has removed.

In enforce mode, nginx's workers know the removed pods from the addresses that the sidecar pushes.
In shadow mode it pushes none, so this file sends nginx a record for each removed pod. The records
are in a shared dict of their own, which load balancing never reads. One call to nginx
(`exchange_counts`) both sends records and fetches the counts.

A record stays true until its pod comes back, so only then is it deleted. When the dict is full,
nginx evicts the least recently used records.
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
from endpointsync.observe.history_item import moved
from endpointsync.observe.timeline import Timeline
from endpointsync.support.timing import Alarm, paced

_RENEW_SECONDS = 4  # nginx stops looking at the removed pods 10 s after our last call
_RETRY_SECONDS = 1
_TOTAL_SECONDS = 10  # between two reads of nginx's count of all requests
_MOST_REMOVED_PODS = 1000  # in one call to nginx


class Shadowed(NamedTuple):
    # Shadow mode applies to every backend except those in these namespaces.
    enforced_namespaces: frozenset[str]

    def has(self, service: str) -> bool:
        return service.partition("/")[0] not in self.enforced_namespaces


class _Target(NamedTuple):
    instance: str  # identifies the start of nginx that has our records
    backends: Shadowed


class RequestCounter:
    """Sends the removed pods, and passes nginx's counts to the timeline.

    `shadowed` returns the backends that are in shadow mode now, or None. `on_change` is called when
    `sends_removed_pods` may have changed, and every few seconds.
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
        self._target: _Target | None = None
        # By "backend peer", where a peer is "address:port": when the pod was removed, or None to
        # delete its record. A backend's name alone voids all its earlier records.
        self._unsent: dict[str, float | None] = {}
        self._post_id = ""  # the controller's last update for which outdated peers were queued
        self._renewed_at = 0.0
        self._total: int | None = None
        self._total_read_at = -math.inf
        self._alarm = Alarm()
        self._turn = asyncio.Lock()

    @property
    def sends_removed_pods(self) -> bool:
        return self._target is not None

    def take(self, step: Step) -> None:
        """Queues the records for the pods that came or went when a backend was recomputed."""
        if not (self._target and step.after and step.is_visible):
            return
        if not self._target.backends.has(step.service):
            return
        before = step.before.our_peers if step.before else None
        if before is not None and step.after.our_peers is None:
            # We no longer follow this backend, so we would not see its pods come back. Its records
            # are voided.
            self._unsent[step.backend] = time.time()
        else:
            came, went = moved(before, step.after.our_peers)
            self._unsent |= {f"{step.backend} {peer}": None for peer in came}
            self._unsent |= {f"{step.backend} {peer}": time.time() for peer in went}
        self._alarm.set()

    def review(self) -> None:
        """Wakes `run` if there may be removed pods to send or counts to fetch. Call it after each
        reply from nginx."""
        state = self._plane.nginx_state
        if self._target or self._shadowed() or (state and state.count_batches):
            self._alarm.set()

    async def run(self) -> None:
        while True:
            await self._alarm.sleep(_RENEW_SECONDS)
            if self._is_due():
                await self.exchange()
            self._on_change()
            is_counting = self._target or self._plane.holding
            if is_counting and time.monotonic() - self._total_read_at >= _TOTAL_SECONDS:
                await self.read_total()
            if not self._target:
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
                self._target = None

    async def read_total(self) -> None:
        """Records how many requests nginx has served since the last call. nginx counts them anyway,
        so this adds no work to a request."""
        self._total_read_at = time.monotonic()
        async with self._turn:
            total = await self._plane.channel.requests_taken()
        before, self._total = self._total, total
        if before is not None and total is not None:  # a restart of nginx resets its count
            ledger = self._timeline.history.ledger(self._plane.holding)
            ledger.add_requests(max(0, total - before), time.monotonic())

    def _wanted(self) -> _Target | None:
        state, backends = self._plane.nginx_state, self._shadowed()
        return (
            _Target(state.instance, backends)
            if state and self._plane.posts.post_id and backends
            else None
        )

    def _is_due(self) -> bool:
        state = self._plane.nginx_state
        if self._target != self._wanted() or (state and state.count_batches):
            return True
        is_old = time.monotonic() - self._renewed_at >= _RENEW_SECONDS
        has_updates = bool(self._unsent) or self._post_id != self._plane.posts.post_id
        return bool(self._target) and (is_old or has_updates)

    async def _send_all(self) -> None:
        wanted = self._wanted()
        reset = wanted != self._target or not wanted
        if reset:
            self._target, self._unsent, self._post_id = wanted, {}, ""
        if wanted and self._post_id != self._plane.posts.post_id:
            self._post_id = self._plane.posts.post_id
            await self._queue_outdated_peers(wanted.backends)
        self._renewed_at = time.monotonic()
        while True:
            keys = list(itertools.islice(self._unsent, _MOST_REMOVED_PODS))
            removed_pods = {key: self._unsent.pop(key) for key in keys}
            message = {"shadow": bool(wanted), "reset": reset, "removed_pods": removed_pods}
            for each in await self._plane.channel.exchange_counts(message):
                backend = self._plane.snapshot.backends.get(each.backend)
                if each.is_enforced or each.sent or (backend and backend.entry):
                    self._timeline.count((backend and backend.service) or each.backend, each)
            reset = False
            if not self._unsent:
                return

    async def _queue_outdated_peers(self, backends: Shadowed) -> None:
        """Queues as removed the pods that the ingress controller lists and we do not.

        This finds the pods that were removed before we began to send records. For a pod that has a
        record already, nginx keeps the earlier time.
        """
        async for name, backend in paced(list(self._plane.snapshot.index.differing.items())):
            _, went = moved(backend.controller_backend.peers, backend.summary.our_peers)
            for peer in went if backends.has(backend.service) else ():
                self._unsent.setdefault(f"{name} {peer}", time.time())
