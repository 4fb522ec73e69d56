"""Keeps up to a week of the counts that `report` shows, in a fixed amount of memory.

The counts are summed in periods. Recent periods last a second, and are merged into minutes and then
hours as they age. A *lag* is the time that the ingress controller took to send nginx a change of
pods. A *removed* pod is one that Kubernetes no longer calls ready. A new pod is *held back* while
nginx has yet to load a change of its Ingress or Service. The caller passes the time as an argument.
"""

import collections
import heapq
import itertools
import math
import operator
from dataclasses import dataclass, field

_TIERS = ((1, 120), (60, 120), (3600, 168))  # the seconds in a period, and how many are kept
MOST_SERVICES = 30  # a finished period keeps only this many of the most affected Services
_STEP = 1.04  # lags are counted in buckets, each 4% wider than the one before
_SHORTEST = 0.001
_RANK = operator.attrgetter("failed", "errors", "sent", "spared", "worst_lag", "changes")


@dataclass(slots=True)
class Sums:
    """The counts of one Service, or of all Services together."""

    sent: int = 0  # requests to removed pods
    failed: int = 0  # those of `sent` that failed
    errors: int = 0  # the other requests that failed
    spared: float = 0  # an estimate of the requests that the sidecar kept from removed pods
    worst_lag: float = 0
    changes: int = 0
    cold_pods: int = 0  # pods that failed a request in their first seconds of being ready
    waits: int = 0  # how often a backend began to hold pods back
    deploys: int = 0
    deploys_held_back: int = 0
    failed_held_back: int = 0  # those of `failed` for which every ready pod was held back
    failed_empty: int = 0  # those of `failed` for which the backend had no ready pod
    failed_unlisted: int = 0  # 503s because the controller's list was empty, while ours had a pod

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
    lags: collections.Counter[int] = field(default_factory=collections.Counter)  # by bucket
    requests: int | None = None  # all requests that nginx has served; None if it has not told us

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
        """Returns a quantile of the lags, such as the median for 0.5, to within 2%."""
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
        """Returns the sum of the periods between two times. A period that lies partly outside
        counts whole, so the result may be longer than what was asked for."""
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
        """Adds a period to a tier. If the tier is full, its oldest period moves to the next one."""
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
