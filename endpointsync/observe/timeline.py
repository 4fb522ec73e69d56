"""Records what happens to each backend, for `history`, `report`, `explain`, metrics and the log.

It has two inputs: a `Step` each time that the sidecar recomputes a backend, and a `RequestCounts`
with nginx's counts of failed requests. Steps wait in a bounded queue and are written in batches, so
that recording them does not delay the push of new addresses to nginx.

A *plane* is one of nginx's subsystems, http or stream. A *post* is an update from the ingress
controller to nginx, and a *lag* is the time from a change of pods to the post that has it. The
*engine* is the part of the sidecar that watches and pushes. A timeline survives a restart of the
engine, and its `History` is saved to a file to survive a restart of the process.
"""

import asyncio
import collections
import itertools
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from endpointsync.model.steps import Step
from endpointsync.nginx.channel import RequestCounts
from endpointsync.observe.failures import Failed, Failures
from endpointsync.observe.forecast import Deploys, Forecast
from endpointsync.observe.history_item import HistoryItem, describe, pods
from endpointsync.observe.journal import Journal
from endpointsync.observe.lag import Lag
from endpointsync.observe.ledger import Ledger, Sums
from endpointsync.observe.log_limit import LogLimit
from endpointsync.observe.spans import Coverage, Gap, Spans
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, clock_time, from_unix, paced

FIRST_SECONDS = 10  # a pod that fails this soon after turning ready was ready too early
_BATCH_SECONDS = 0.1
_LOGGED_PODS = 20
_MOST_UNWRITTEN_BYTES = 4 << 20  # past this size, `take` writes steps at once


@dataclass(slots=True)
class History:
    journal: Journal  # the changes of pods
    shadow: Ledger  # the counts for backends in shadow mode
    enforce: Ledger  # the counts for backends that use the sidecar's addresses
    spans: Spans = field(default_factory=Spans)  # when nothing was measured, and why
    lags: dict[str, Lag] = field(default_factory=dict)  # by plane

    @classmethod
    def beginning(cls, now: float) -> "History":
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
        return 1000 + 4 * len((self.step.before and self.step.before.our_peers) or "")


class Timeline:
    def __init__(self, history: History) -> None:
        self.history = history
        self.failures = Failures()
        self.unsaved = Alarm()  # set when `history` has changed
        self._forecast, self._deploys = Forecast(), Deploys()
        self._resumed: set[str] = set()  # the planes for which this engine has called `resume`
        self._unwritten = collections.deque[_Unwritten]()
        self._unwritten_bytes = 0
        self._log_limit = LogLimit()
        self._alarm = Alarm()

    def lag(self, plane: str) -> Lag:
        return self.history.lags[plane] if plane in self._resumed else Lag()

    def interrupt(self, gap: Gap, at: float) -> None:
        """Records that no engine runs from time `at` on, for the reason `gap`."""
        self._resumed.clear()
        self.history.journal.watched_since = time.monotonic()
        if self.history.spans.present.gap is not Gap.NOT_STARTED or gap is Gap.OFF:
            self.cover(Coverage(gap), at)

    def resume(self, plane: str, post_id: str) -> None:
        """Goes on measuring a plane's lags after a break. `post_id` identifies nginx's last post.

        If that is the same post as before the break, the controller is still behind and the lags go
        on. Otherwise we cannot tell when they ended, so they count only up to the break.
        """
        if plane in self._resumed:
            return
        self._resumed.add(plane)
        lag, spans = self.history.lags.setdefault(plane, Lag()), self.history.spans.starts
        if lag.catalog != post_id:
            seen_until, was_enforcing = spans[-1][0], spans[-2:][0][1].enforce
            for name, service in list(lag.services.items()):
                if lags := [max(0, seen_until - at) for at in lag.end(name)]:
                    self.history.ledger(was_enforcing).add_lags(service, lags, seen_until)

    def cover(self, coverage: Coverage, since: float) -> None:
        """Records what is being measured from this time on."""
        if coverage != self.history.spans.present:
            self.history.spans.enter(coverage, since)
            self.unsaved.set()

    def take(self, plane: str, step: Step, is_enforced: bool) -> None:
        """Queues a step. `is_enforced` is false if its backend is in shadow mode."""
        is_late = self.history.spans.present.gap is Gap.BLIND
        self._unwritten.append(unwritten := _Unwritten(self.lag(plane), step, is_enforced, is_late))
        self._unwritten_bytes += unwritten.size
        while self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            self._write_next()
        self._alarm.set()

    def count(self, service: str, counts: RequestCounts) -> None:
        """Records the requests that one nginx worker has counted for one backend."""
        failures = [
            Failed(peer, kind, tries, from_unix(at))
            for key, (tries, at) in counts.failures.items()
            for peer, kind in [key.split(" ")]
        ]
        if failures or counts.answered_at:
            answered_at = from_unix(counts.answered_at) if counts.answered_at else -math.inf
            self.failures.add(counts.backend, failures, answered_at)
        journal = self.history.journal
        cold = [
            journal.note_cold(service, counts.backend, f.peer, f.at - FIRST_SECONDS)
            for f in failures
        ]
        sums = Sums(counts.sent, counts.failed, counts.errors, counts.spared, cold_pods=sum(cold))
        failed, untried = (
            {location: (count, from_unix(at)) for location, (count, at) in each.items()}
            for each in (counts.failed_at, counts.untried_at)
        )
        sums.add(self._forecast.classify(counts.backend, failed, untried))
        if sums != Sums():
            self.history.ledger(counts.is_enforced).add(service, sums, time.monotonic())
            self.unsaved.set()
        metrics.SENT_TO_REMOVED.inc(sums.sent)
        metrics.FAILED_ON_REMOVED.inc(sums.failed)
        metrics.SPARED.inc(sums.spared)

    async def run(self) -> None:
        log_limit = self._log_limit
        while True:
            left = log_limit.ends_at - time.monotonic()
            await self._alarm.sleep(left if log_limit.dropped else None)
            await asyncio.sleep(_BATCH_SECONDS)
            if log_limit.dropped and time.monotonic() >= log_limit.ends_at:
                most = dict(log_limit.dropped.most_common(5))
                logs.warning("changes were not logged", count=log_limit.dropped.total(), most=most)
                log_limit.dropped.clear()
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
            self.history.ledger(is_enforced),
        )

        def settle(times: list[float], caught_up_at: float | None) -> None:
            if lags := [step.at - at for at in times]:
                self.history.journal.settle(service, name, times, caught_up_at)
                ledger.add_lags(service, lags, step.at)
                for each in lags:
                    metrics.CONTROLLER_LAG.observe(each)

        self._forecast.take(step)
        if step.is_newly_posted:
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
        self.history.journal.add(step.service, change)
        if step.is_change:
            self.history.ledger(is_enforced).add(service, Sums(changes=1), step.at)
            metrics.CHANGES.inc()
        if step.is_change and change.came:
            deploy = self._deploys.take(
                service, bool(step.after and step.after.withholding), step.at
            )
            self.history.ledger(is_enforced).add(service, deploy, step.at)
        if step.holds_pods_back:
            self.history.ledger(is_enforced).add(service, Sums(waits=1), step.at)
        if self._log_limit.take(service, step.at):
            _log(step.service, change)
        else:
            metrics.CHANGE_LINES_DROPPED.inc()


def _log(service: str, change: HistoryItem) -> None:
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
