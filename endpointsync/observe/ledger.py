"""The sums behind `report`, for up to a week. The older they are, the coarser their periods.

Times are arguments: there is no clock here.
"""

import collections
import heapq
import math
import operator
from dataclasses import dataclass, field

_TIERS = ((1, 120), (60, 120), (3600, 168))  # the seconds in a period, and how many are kept
MOST_SERVICES = 30  # that a minute or an hour remembers
_STEP = 1.04  # from one class of lags to the next
_SHORTEST = 0.001
_RANK = operator.attrgetter("failed", "sent", "spared", "worst_lag", "changes")


@dataclass(slots=True)
class Sums:
    """Requests to removed pods, and changes."""

    failed: int = 0
    sent: int = 0
    spared: float = 0
    worst_lag: float = 0
    changes: int = 0

    def add(self, other: "Sums") -> None:
        self.failed += other.failed
        self.sent += other.sent
        self.spared += other.spared
        self.worst_lag = max(self.worst_lag, other.worst_lag)
        self.changes += other.changes


@dataclass(slots=True)
class Period:
    began: float
    ended: float
    total: Sums = field(default_factory=Sums)
    services: dict[str, Sums] = field(default_factory=dict)
    lags: collections.Counter[int] = field(default_factory=collections.Counter)

    def absorb(self, other: "Period") -> None:
        self.began = min(self.began, other.began)
        self.ended = max(self.ended, other.ended)
        self.total.add(other.total)
        self.lags.update(other.lags)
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


class Ledger:
    def __init__(self, began: float) -> None:
        self.complete_since = began
        self._tiers = [collections.deque[Period]() for _ in _TIERS]

    def add(self, service: str, sums: Sums, now: float) -> None:
        period = self._present(now)
        period.total.add(sums)
        period.services.setdefault(service, Sums()).add(sums)

    def add_lags(self, service: str, lags: list[float], now: float) -> None:
        self.add(service, Sums(worst_lag=max(lags)), now)
        steps = (round(math.log(max(lag / _SHORTEST, 1), _STEP)) for lag in lags)
        self._present(now).lags.update(steps)

    def since(self, at: float, now: float) -> Period:
        """It begins earlier if that time lies inside one of the periods."""
        whole = Period(max(at, self.complete_since), now)
        for period in (each for tier in self._tiers for each in tier if each.ended >= at):
            whole.absorb(period)
        return whole

    def _present(self, now: float) -> Period:
        tier = self._tiers[0]
        if not tier or now - tier[-1].began >= _TIERS[0][0]:
            self._file(0, Period(now, now))
        tier[-1].ended = max(tier[-1].ended, now)
        return tier[-1]

    def _file(self, index: int, period: Period) -> None:
        (seconds, most), tier = _TIERS[index], self._tiers[index]
        if tier and period.began - tier[-1].began < seconds:
            tier[-1].absorb(period)
            return
        if tier and index:
            tier[-1].services = tier[-1].most_affected(MOST_SERVICES)
        tier.append(period)
        if len(tier) <= most:
            return
        oldest = tier.popleft()
        if index + 1 < len(_TIERS):
            self._file(index + 1, oldest)
        else:
            self.complete_since = oldest.ended
