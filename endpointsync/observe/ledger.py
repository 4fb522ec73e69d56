"""The sums behind `report`, for up to a week. The older they are, the coarser their periods.

Times are arguments: there is no clock here.
"""

import collections
import heapq
import itertools
import math
import operator
from dataclasses import dataclass, field

_TIERS = ((1, 120), (60, 120), (3600, 168))  # the seconds in a period, and how many are kept
MOST_SERVICES = 30  # that a period remembers
_STEP = 1.04  # from one class of lags to the next
_SHORTEST = 0.001
_RANK = operator.attrgetter("failed", "errors", "sent", "spared", "worst_lag", "changes")


@dataclass(slots=True)
class Sums:
    """Of one Service, or of all."""

    sent: int = 0  # requests to removed pods
    failed: int = 0  # those of them that failed
    errors: int = 0  # the other requests that failed
    spared: float = 0
    worst_lag: float = 0
    changes: int = 0
    cold_pods: int = 0  # that failed a request in their first seconds
    waits: int = 0  # that have held pods back
    deploys: int = 0
    deploys_held_back: int = 0
    failed_held_back: int = 0  # of `failed`, while a pending change held every ready pod back
    failed_empty: int = 0  # and while the backend had no ready pod
    failed_unlisted: int = 0  # 503s for an empty list of the controller's, where ours had a pod

    def add(self, other: "Sums") -> None:
        self.failed += other.failed
        self.sent += other.sent
        self.spared += other.spared
        self.worst_lag = max(self.worst_lag, other.worst_lag)
        self.changes += other.changes
        self.errors += other.errors
        self.cold_pods += other.cold_pods
        self.waits += other.waits
        self.deploys += other.deploys
        self.deploys_held_back += other.deploys_held_back
        self.failed_held_back += other.failed_held_back
        self.failed_empty += other.failed_empty
        self.failed_unlisted += other.failed_unlisted


@dataclass(slots=True)
class Period:
    began: float
    ended: float
    total: Sums = field(default_factory=Sums)
    services: dict[str, Sums] = field(default_factory=dict)
    lags: collections.Counter[int] = field(default_factory=collections.Counter)
    requests: int | None = None  # all that nginx has taken, if it has told us

    def absorb(self, other: "Period") -> None:
        self.began = min(self.began, other.began)
        self.ended = max(self.ended, other.ended)
        self.total.add(other.total)
        self.lags.update(other.lags)
        if other.requests is not None:
            self.requests = (self.requests or 0) + other.requests
        for service, sums in other.services.items():
            self.services.setdefault(service, Sums()).add(sums)

    def most_affected(self, count: int) -> dict[str, Sums]:
        return dict(heapq.nlargest(count, self.services.items(), key=lambda item: _RANK(item[1])))

    def lag(self, share: float) -> float | None:
        """The lag that this share of the samples does not exceed, within 2%."""
        left = math.ceil(share * self.lags.total())
        for step, count in sorted(self.lags.items()):
            left -= count
            if left <= 0:
                return min(self.total.worst_lag, _SHORTEST * _STEP**step)
        return None


@dataclass(slots=True)
class Ledger:
    complete_since: float
    tiers: list[list[Period]] = field(default_factory=lambda: [[] for _ in _TIERS])

    def add(self, service: str, sums: Sums, now: float) -> None:
        period = self._present(now)
        period.total.add(sums)
        period.services.setdefault(service, Sums()).add(sums)

    def add_lags(self, service: str, lags: list[float], now: float) -> None:
        self.add(service, Sums(worst_lag=max(lags)), now)
        steps = (round(math.log(max(lag / _SHORTEST, 1), _STEP)) for lag in lags)
        self._present(now).lags.update(steps)

    def add_requests(self, count: int, now: float) -> None:
        period = self._present(now)
        period.requests = (period.requests or 0) + count

    def between(self, start: float, end: float) -> Period:
        """It is longer if one of those times lies inside a period."""
        whole = Period(min(max(start, self.complete_since), end), end)
        for period in itertools.chain(*self.tiers):
            if period.ended >= start and period.began <= end:
                whole.absorb(period)
        return whole

    def _present(self, now: float) -> Period:
        tier = self.tiers[0]
        if not tier or now - tier[-1].began >= _TIERS[0][0]:
            self._file(0, Period(now, now))
        tier[-1].ended = max(tier[-1].ended, now)
        return tier[-1]

    def _file(self, index: int, period: Period) -> None:
        (seconds, most), tier = _TIERS[index], self.tiers[index]
        if tier and period.began - tier[-1].began < seconds:
            tier[-1].absorb(period)
            return
        if tier:
            tier[-1].services = tier[-1].most_affected(MOST_SERVICES)
        tier.append(period)
        if len(tier) <= most:
            return
        oldest = tier.pop(0)
        if index + 1 < len(_TIERS):
            self._file(index + 1, oldest)
        else:
            self.complete_since = oldest.ended
