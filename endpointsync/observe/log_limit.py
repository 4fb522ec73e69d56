"""Rate-limits the log lines about changed backends, so that a node drain cannot flood the log.

The caller passes the time as an argument.
"""

import collections
import math

WINDOW_SECONDS = 10
MOST_LINES, MOST_LINES_EACH = 500, 100  # lines in one window: in all, and for one Service


class LogLimit:
    def __init__(self) -> None:
        self.ends_at = -math.inf
        self.dropped = collections.Counter[str]()  # lines refused, by Service; the caller clears it
        self._written = collections.Counter[str]()
        self._total = 0

    def take(self, service: str, now: float) -> bool:
        """Returns whether a line about this Service may be logged now, and counts it."""
        if now >= self.ends_at:
            self.ends_at = now + WINDOW_SECONDS
            self._written.clear()
            self._total = 0
        if self._total >= MOST_LINES or self._written[service] >= MOST_LINES_EACH:
            self.dropped[service] += 1
            return False
        self._written[service] += 1
        self._total += 1
        return True
