"""Has nginx count the requests that it sends to removed pods, and collects the counts.

Under a lease the workers know those pods from our entries. In shadow mode we *mark* them, in a dict
that no pick reads. A mark stays true until its pod comes back, so only then is it deleted; when the
dict is full, nginx forgets the marks that it has needed least.
"""

import asyncio
import itertools
import time
from collections.abc import Callable

from endpointsync.model.steps import Step
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.observe.change import moved
from endpointsync.observe.ledger import Sums
from endpointsync.observe.spans import Counting
from endpointsync.observe.timeline import Timeline
from endpointsync.support.timing import Alarm, paced

_RENEW_SECONDS = 4  # removed.lua stops looking for marks 10 s after our last word
_RETRY_SECONDS = 1
_MOST_MARKS = 1000  # in one request


class RequestCounter:
    def __init__(self, plane: Plane, timeline: Timeline, in_shadow: Callable[[], bool]) -> None:
        self._plane = plane
        self._timeline = timeline
        self._in_shadow = in_shadow
        self._marking = ""  # the instance of nginx that has our marks, if one has
        self._unsent: dict[str, float | None] = {}  # the time of each removal, or None to unmark
        self._catalog = ""  # the post whose outdated peers have been marked
        self._renewed_at = 0.0
        self._alarm = Alarm()
        self._turn = asyncio.Lock()

    def take(self, step: Step) -> None:
        if not (self._marking and step.after and step.is_visible):
            return
        before = step.before.listed if step.before else None
        if before is not None and step.after.listed is None:
            self._unsent[step.backend] = time.time()  # we would not see its pods come back
        else:
            came, went = moved(before, step.after.listed)
            self._unsent |= {f"{step.backend} {peer}": None for peer in came}
            self._unsent |= {f"{step.backend} {peer}": time.time() for peer in went}
        self._alarm.set()

    def review(self) -> None:
        """Call it after each reply of nginx."""
        state = self._plane.nginx_state
        if self._marking or self._in_shadow() or (state and state.tallies):
            self._alarm.set()
        self._note_counting()

    async def run(self) -> None:
        try:
            while True:
                await self._alarm.sleep(_RENEW_SECONDS)
                if self._is_due():
                    await self.exchange()
                self._note_counting()
                if not self._marking:
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._timeline.spans.enter(Counting.NOTHING, time.monotonic())

    async def exchange(self) -> None:
        async with self._turn:
            try:
                await self._send_all()
            except NginxError:
                self._marking = ""  # the pusher reports what is wrong with nginx

    def _note_counting(self) -> None:
        counting = Counting.SHADOW if self._marking else Counting.NOTHING
        if self._plane.holding:
            counting = Counting.ENFORCE
        self._timeline.spans.enter(counting, time.monotonic())

    def _wanted(self) -> str:
        state = self._plane.nginx_state
        return state.instance if state and self._plane.catalog_id and self._in_shadow() else ""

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
            await self._mark_outdated_peers()
        self._renewed_at = time.monotonic()
        while True:
            keys = list(itertools.islice(self._unsent, _MOST_MARKS))
            marks = {key: self._unsent.pop(key) for key in keys}
            message = {"shadow": bool(wanted), "afresh": afresh, "marks": marks}
            for each in await self._plane.channel.tally(message):
                backend = self._plane.snapshot.backends.get(each.backend)
                service = (backend and backend.service) or each.backend
                self._timeline.count(service, Sums(each.failed, each.sent, each.spared))
            afresh = False
            if not self._unsent:
                return

    async def _mark_outdated_peers(self) -> None:
        """Those that went before we began. nginx keeps the earlier time for all the others."""
        async for name, backend in paced(list(self._plane.snapshot.contested.items())):
            _, went = moved(backend.definition.peers, backend.summary.listed)
            for peer in went:
                self._unsent.setdefault(f"{name} {peer}", time.time())
