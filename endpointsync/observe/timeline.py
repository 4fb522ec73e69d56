"""What has happened to each backend, for `history`, `report`, the metrics and the log.

It is fed through a bounded queue, and works in batches after the pushes have left. It outlives an
engine.
"""

import asyncio
import collections
import itertools
import time

from endpointsync.model.steps import Step
from endpointsync.observe.allowance import Allowance
from endpointsync.observe.change import Change, describe, pods
from endpointsync.observe.journal import Journal
from endpointsync.observe.lag import Lag
from endpointsync.observe.ledger import Ledger, Sums
from endpointsync.observe.spans import Spans
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, clock_time, paced

_BATCH_SECONDS = 0.1
_LOGGED_PODS = 20
_MOST_UNWRITTEN_BYTES = 4 << 20  # in a burst, the writing cannot wait


def _size(step: Step) -> int:
    """Roughly what it keeps alive: an old list, and the slice that has been replaced."""
    return 1000 + 4 * len((step.before and step.before.listed) or "")


class Timeline:
    def __init__(self) -> None:
        now = time.monotonic()
        self.journal = Journal(now)
        self.ledger = Ledger(now)
        self.spans = Spans()
        self.lags = collections.defaultdict[str, Lag](Lag)  # by plane
        self._unwritten = collections.deque[tuple[Lag, Step]]()
        self._unwritten_bytes = 0
        self._allowance = Allowance()
        self._alarm = Alarm()

    def resume(self) -> None:
        """A new engine starts. Nothing was seen for a while, until now."""
        self.journal.interrupt(time.monotonic())
        self.lags.clear()

    def take(self, plane: str, step: Step) -> None:
        self._unwritten.append((self.lags[plane], step))
        self._unwritten_bytes += _size(step)
        while self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            self._write_next()
        self._alarm.set()

    def count(self, service: str, sums: Sums) -> None:
        self.ledger.add(service, sums, time.monotonic())
        metrics.SENT_TO_REMOVED.inc(sums.sent)
        metrics.FAILED_ON_REMOVED.inc(sums.failed)
        metrics.SPARED.inc(sums.spared)

    async def run(self) -> None:
        allowance = self._allowance
        while True:
            left = allowance.ends_at - time.monotonic()
            await self._alarm.sleep(left if allowance.dropped else None)
            await asyncio.sleep(_BATCH_SECONDS)
            if allowance.dropped and time.monotonic() >= allowance.ends_at:
                most = dict(allowance.dropped.most_common(5))
                logs.warning("changes were not logged", count=allowance.dropped.total(), most=most)
                allowance.dropped.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        async for _ in paced(itertools.count()):
            if not self._unwritten:
                return
            self._write_next()

    def _write_next(self) -> None:
        lag, step = self._unwritten.popleft()
        self._unwritten_bytes -= _size(step)
        name = step.backend
        if step.is_post:
            self._settle(step, lag.posted(name, step.posted, step.at), step.at)
        if step.is_visible:
            self._write_step(step)
        if step.after is None:
            self._settle(step, lag.end(name), step.at)
        elif step.wanted is None:
            lag.end(name)  # we will not learn when the controller catches up
        else:
            self._settle(step, lag.note(name, step.wanted, step.is_change, step.at), None)
            if step.wanted == step.posted:
                self._settle(step, lag.end(name), step.at)

    def _write_step(self, step: Step) -> None:
        change, service = describe(step), step.service or step.backend
        self.journal.add(step.service, change)
        if step.is_change:
            self.ledger.add(service, Sums(changes=1), step.at)
            metrics.CHANGES.inc()
        if self._allowance.take(service, step.at):
            _log(step.service, change)
        else:
            metrics.CHANGE_LINES_DROPPED.inc()

    def _settle(self, step: Step, times: list[float], caught_up_at: float | None) -> None:
        if not times:
            return
        service, lags = step.service or step.backend, [step.at - at for at in times]
        self.journal.settle(service, step.backend, times, caught_up_at)
        self.ledger.add_lags(service, lags, step.at)
        for lag in lags:
            metrics.LEAD.observe(lag)


def _log(service: str, change: Change) -> None:
    came, went = pods(change.came), pods(change.went)
    optional = {
        "came": [each._asdict() for each in came[:_LOGGED_PODS]],
        "went": [each._asdict() for each in went[:_LOGGED_PODS]],
        "unnamed": change.unnamed + len(came[_LOGGED_PODS:]) + len(went[_LOGGED_PODS:]),
        "note": change.note,
    }
    logs.info(
        "changed",
        at=clock_time(change.at),
        backend=change.backend,
        service=service,
        ready=change.size,
        **{name: value for name, value in optional.items() if value},
    )
