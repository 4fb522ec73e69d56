"""Records what happens to each backend, for `history`, `report`, `explain`, metrics and the log.

It has two inputs: a `Step` each time that the sidecar recomputes a backend, and a `Tally` with
nginx's counts of failed requests. Steps wait in a bounded queue and are written in batches, so that
recording them does not delay the push of new addresses to nginx.

A *plane* is one of nginx's subsystems, http or stream. A *post* is an update from the ingress
controller to nginx, and a *lag* is the time from a change of pods to the post that has it. The
*engine* is the part of the sidecar that watches and pushes. A timeline survives a restart of the
engine, and its `Past` is saved to a file to survive a restart of the process.
"""

import asyncio
import collections
import itertools
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from endpointsync.model.steps import Step
from endpointsync.nginx.channel import Tally
from endpointsync.observe.allowance import Allowance
from endpointsync.observe.change import Change, describe, pods
from endpointsync.observe.failures import Failed, Failures
from endpointsync.observe.forecast import Deploys, Forecast
from endpointsync.observe.journal import Journal
from endpointsync.observe.lag import Lag
from endpointsync.observe.ledger import Ledger, Sums
from endpointsync.observe.spans import Coverage, Gap, Spans
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, clock_time, from_unix, paced

FIRST_SECONDS = 10  # a pod that fails this soon after turning ready was ready too early
_BATCH_SECONDS = 0.1
_LOGGED_PODS = 20
_MOST_UNWRITTEN_BYTES = 4 << 20  # past this size, `take` writes steps at once


@dataclass(slots=True)
class Past:
    journal: Journal  # the changes of pods
    shadow: Ledger  # the counts for backends in shadow mode
    enforce: Ledger  # the counts for backends that use the sidecar's addresses
    spans: Spans = field(default_factory=Spans)  # when nothing was measured, and why
    lags: dict[str, Lag] = field(default_factory=dict)  # by plane

    @classmethod
    def beginning(cls, now: float) -> "Past":
        return cls(Journal(now), Ledger(now), Ledger(now))

    def ledger(self, is_enforced: bool) -> Ledger:
        return self.enforce if is_enforced else self.shadow


class _Unwritten(NamedTuple):
    lag: Lag
    step: Step
    is_enforced: bool
    is_late: bool  # the watches may have been stale, so the change may have happened earlier

    @property
    def size(self) -> int:
        """Estimates the bytes that it keeps alive: an old list, and the replaced slice."""
        return 1000 + 4 * len((self.step.before and self.step.before.listed) or "")


class Timeline:
    def __init__(self, past: Past) -> None:
        self.past = past
        self.failures = Failures()
        self.unsaved = Alarm()  # set when `past` has changed
        self._forecast, self._deploys = Forecast(), Deploys()
        self._resumed: set[str] = set()  # the planes for which this engine has called `resume`
        self._unwritten = collections.deque[_Unwritten]()
        self._unwritten_bytes = 0
        self._allowance = Allowance()
        self._alarm = Alarm()

    def lag(self, plane: str) -> Lag:
        return self.past.lags[plane] if plane in self._resumed else Lag()

    def interrupt(self, gap: Gap, at: float) -> None:
        """Records that no engine runs from time `at` on, for the reason `gap`."""
        self._resumed.clear()
        self.past.journal.watched_since = time.monotonic()
        if self.past.spans.present.gap is not Gap.NOT_STARTED or gap is Gap.OFF:
            self.cover(Coverage(gap), at)

    def resume(self, plane: str, catalog: str) -> None:
        """Goes on measuring a plane's lags after a break. `catalog` identifies nginx's last post.

        If that is the same post as before the break, the controller is still behind and the lags go
        on. Otherwise we cannot tell when they ended, so they count only up to the break.
        """
        if plane in self._resumed:
            return
        self._resumed.add(plane)
        lag, spans = self.past.lags.setdefault(plane, Lag()), self.past.spans.starts
        if lag.catalog != catalog:
            seen_until, was_enforcing = spans[-1][0], spans[-2:][0][1].enforce
            for name, service in list(lag.services.items()):
                if lags := [max(0, seen_until - at) for at in lag.end(name)]:
                    self.past.ledger(was_enforcing).add_lags(service, lags, seen_until)

    def cover(self, coverage: Coverage, since: float) -> None:
        """Records what is being measured from this time on."""
        if coverage != self.past.spans.present:
            self.past.spans.enter(coverage, since)
            self.unsaved.set()

    def take(self, plane: str, step: Step, is_enforced: bool) -> None:
        """Queues a step. `is_enforced` is false if its backend is in shadow mode."""
        is_late = self.past.spans.present.gap is Gap.BLIND
        self._unwritten.append(unwritten := _Unwritten(self.lag(plane), step, is_enforced, is_late))
        self._unwritten_bytes += unwritten.size
        while self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            self._write_next()
        self._alarm.set()

    def count(self, service: str, tally: Tally) -> None:
        """Records the requests that one nginx worker has counted for one backend."""
        failures = [
            Failed(peer, kind, tries, from_unix(at))
            for key, (tries, at) in tally.failures.items()
            for peer, kind in [key.split(" ")]
        ]
        if failures or tally.answered_at:
            answered_at = from_unix(tally.answered_at) if tally.answered_at else -math.inf
            self.failures.add(tally.backend, failures, answered_at)
        journal = self.past.journal
        cold = [
            journal.note_cold(service, tally.backend, f.peer, f.at - FIRST_SECONDS)
            for f in failures
        ]
        sums = Sums(tally.sent, tally.failed, tally.errors, tally.spared, cold_pods=sum(cold))
        failed, untried = (
            {location: (count, from_unix(at)) for location, (count, at) in each.items()}
            for each in (tally.failed_at, tally.untried_at)
        )
        sums.add(self._forecast.classify(tally.backend, failed, untried))
        if sums != Sums():
            self.past.ledger(tally.is_held).add(service, sums, time.monotonic())
            self.unsaved.set()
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
        """Writes all queued steps, and lets other tasks run in between."""
        if self._unwritten:
            self.unsaved.set()
        async for _ in paced(itertools.count()):
            if not self._unwritten:
                return
            self._write_next()

    def _write_next(self) -> None:
        lag, step, is_enforced, is_late = unwritten = self._unwritten.popleft()
        self._unwritten_bytes -= unwritten.size
        name, service, ledger = (
            step.backend,
            step.service or step.backend,
            self.past.ledger(is_enforced),
        )

        def settle(times: list[float], caught_up_at: float | None) -> None:
            if lags := [step.at - at for at in times]:
                self.past.journal.settle(service, name, times, caught_up_at)
                ledger.add_lags(service, lags, step.at)
                for each in lags:
                    metrics.LEAD.observe(each)

        self._forecast.take(step)
        if step.is_post:
            settle(lag.posted(name, step.posted, step.at), step.at)
        if step.is_visible:
            self._write_step(step, is_enforced, is_late)
        if step.after is None:
            settle(lag.end(name), step.at)
        elif step.wanted is None:
            lag.end(name)  # the backend is left to the controller, so there is no list to wait for
        else:
            is_sample = step.is_change and not is_late
            settle(lag.note(name, service, step.wanted, is_sample, step.at), None)
            if step.wanted == step.posted:
                settle(lag.end(name), step.at)

    def _write_step(self, step: Step, is_enforced: bool, is_late: bool) -> None:
        change, service = describe(step, is_enforced), step.service or step.backend
        change.awaited &= not is_late
        self.past.journal.add(step.service, change)
        if step.is_change:
            self.past.ledger(is_enforced).add(service, Sums(changes=1), step.at)
            metrics.CHANGES.inc()
        if step.is_change and change.came:
            deploy = self._deploys.take(service, bool(step.after and step.after.hold), step.at)
            self.past.ledger(is_enforced).add(service, deploy, step.at)
        if step.holds_pods_back:
            self.past.ledger(is_enforced).add(service, Sums(waits=1), step.at)
        if self._allowance.take(service, step.at):
            _log(step.service, change)
        else:
            metrics.CHANGE_LINES_DROPPED.inc()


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
