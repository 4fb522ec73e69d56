"""When requests were being counted, and how. Times are arguments: there is no clock here."""

import collections
import enum
import itertools


class Counting(enum.StrEnum):
    SHADOW = "shadow"
    ENFORCE = "enforce"
    NOTHING = "nothing"  # paused, off, blind in shadow mode, or out of touch with nginx


class Spans:
    def __init__(self) -> None:
        self._starts = collections.deque[tuple[float, Counting]](maxlen=1000)

    def enter(self, counting: Counting, now: float) -> None:
        if not self._starts or self._starts[-1][1] is not counting:
            self._starts.append((now, counting))

    def seconds(self, since: float, now: float) -> dict[Counting, float]:
        spent = dict.fromkeys((Counting.SHADOW, Counting.ENFORCE), 0.0)
        for (began, counting), (ended, _) in itertools.pairwise([*self._starts, (now, None)]):
            if counting in spent:
                spent[counting] += max(0, ended - max(began, since))
        return spent
