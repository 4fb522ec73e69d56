"""Records when the sidecar was measuring, and why it was not at other times.

`history` and `report` show these *gaps*, so that nobody takes a time without data for a time
without trouble. A *span* is a stretch of time with one `Coverage`. The caller passes the time as an
argument.
"""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_SPANS = 1000


class Gap(enum.StrEnum):
    NOT_STARTED = "not-started"
    RESTARTED = "restarted"
    BLIND = "blind"  # the watches of the API server may have been stale
    PAUSED = "paused"
    OFF = "off"
    NO_NGINX = "no-nginx"
    FORGOTTEN = "forgotten"


MEANING = {
    Gap.NOT_STARTED: "the sidecar had not yet started",
    Gap.RESTARTED: "the sidecar restarted, and saw no change meanwhile",
    Gap.BLIND: "the sidecar was blind, so it saw changes late or not at all",
    Gap.PAUSED: "it was paused, so no change reached nginx early and no request was counted",
    Gap.OFF: "the mode was off",
    Gap.NO_NGINX: "nginx was out of reach, so no post or request was seen",
    Gap.FORGOTTEN: "there was no room to remember it",
}


class Coverage(NamedTuple):
    gap: Gap | None  # None while everything is measured
    shadow: bool = False  # requests are counted for backends in shadow mode
    enforce: bool = False  # requests are counted for backends that use the sidecar's addresses


class Span(NamedTuple):
    began: float
    ended: float
    coverage: Coverage


@dataclass(slots=True)
class Spans:
    starts: list[tuple[float, Coverage]] = field(
        default_factory=lambda: [(-math.inf, Coverage(Gap.NOT_STARTED))]
    )

    @property
    def present(self) -> Coverage:
        return self.starts[-1][1]

    def enter(self, coverage: Coverage, at: float) -> None:
        if self.present.gap is Gap.RESTARTED and coverage.gap is Gap.OFF:
            at = self.starts[-1][0]  # the sidecar restarted in mode off, so it was off all along
        self.starts.append((max(at, self.starts[-1][0]), coverage))
        if len(self.starts) > _MOST_SPANS:
            self.starts[:2] = [(-math.inf, Coverage(Gap.FORGOTTEN))]

    def between(self, start: float, end: float) -> Iterator[Span]:
        for (began, coverage), (ended, _) in itertools.pairwise(
            [*self.starts, (end, self.present)]
        ):
            if max(began, start) < min(ended, end):
                yield Span(max(began, start), min(ended, end), coverage)

    def gaps(self, start: float, end: float, kept_since: float) -> list[tuple[float, float, Gap]]:
        """Returns the start, end and cause of each gap between two times. The caller has no data
        from before `kept_since`, so that time counts as FORGOTTEN."""
        found: list[tuple[float, float, Gap]] = []
        cut = min(max(start, kept_since), end)
        for began, ended, (gap, _, _) in (*self.between(start, cut), *self.between(cut, end)):
            gap = gap if began >= cut or gap is Gap.NOT_STARTED else Gap.FORGOTTEN
            if gap and found and found[-1][1:] == (began, gap):
                found[-1] = found[-1][0], ended, gap
            elif gap:
                found.append((began, ended, gap))
        return found
