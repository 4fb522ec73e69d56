"""Writes down what the snapshots tell: in the journal, the ledger, the metrics and the log.

It outlives an engine. It works in batches, after the pushes have left.
"""

import asyncio
import collections
import time

from endpointsync.compute.steps import Happening, Reached, Step
from endpointsync.record.allowance import Allowance
from endpointsync.record.change import Change, describe, pods
from endpointsync.record.journal import Journal
from endpointsync.record.ledger import Ledger, Sums
from endpointsync.record.spans import Spans
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, clock_time, paced

_BATCH_SECONDS = 0.1
_LOGGED_PODS = 20


class Chronicle:
    def __init__(self) -> None:
        now = time.monotonic()
        self.journal = Journal(now)
        self.ledger = Ledger(now)
        self.spans = Spans()
        self._unwritten = collections.deque[Happening]()
        self._allowance = Allowance()
        self._alarm = Alarm()

    def take(self, happening: Happening) -> None:
        self._unwritten.append(happening)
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
        async for _ in paced(range(len(self._unwritten))):
            if not self._unwritten:
                return  # another caller has helped
            happening = self._unwritten.popleft()
            if isinstance(happening, Step):
                self._write_step(happening)
            else:
                self._write_reached(happening)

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

    def _write_reached(self, reached: Reached) -> None:
        self.journal.reach(reached)
        lags = [reached.at - at for at in reached.changes]
        self.ledger.add_lags(reached.service or reached.backend, lags, reached.at)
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
