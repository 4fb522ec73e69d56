"""Remembers the recent failures of each pod, as nginx has reported them, for `explain`.

A *try* is one attempt by nginx to proxy a request to a pod, and a *peer* is the pod's
"address:port". The caller passes the time as an argument.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

RECENT_SECONDS = 300  # memory.lua has the same number as FAILURE_SECONDS
# The limits on `Failed` records, in all and for one backend. The longest unchanged go first.
MOST_IN_ALL, MOST_EACH = 5000, 400


class Failed(NamedTuple):
    """The failed tries of one kind at one pod. The count restarts after a quiet RECENT_SECONDS."""

    peer: str
    kind: str  # refused, timed-out, reset or 5xx
    tries: int
    at: float  # the time of the last failure


@dataclass(slots=True)
class _Backend:
    answered_at: float = -math.inf
    # By peer and kind, oldest first.
    failed: dict[tuple[str, str], Failed] = field(default_factory=dict)


class Failures:
    def __init__(self) -> None:
        self._backends: dict[str, _Backend] = {}  # by name, the most recently reported last
        self._size = 0

    def __contains__(self, name: str) -> bool:
        return name in self._backends

    def add(self, name: str, failures: list[Failed], answered_at: float) -> None:
        self._size += name not in self._backends
        backend = self._backends[name] = self._backends.pop(name, _Backend())
        backend.answered_at = max(backend.answered_at, answered_at)
        self._size -= len(backend.failed)
        for new in failures:
            old = backend.failed.pop(new[:2], None)
            if old and new.at - old.at < RECENT_SECONDS:
                new = new._replace(tries=old.tries + new.tries, at=max(old.at, new.at))
            backend.failed[new[:2]] = new
        for key in list(backend.failed)[:-MOST_EACH]:
            del backend.failed[key]
        self._size += len(backend.failed)
        while self._size > MOST_IN_ALL:
            self._size -= 1 + len(self._backends.pop(next(iter(self._backends))).failed)

    def recent(self, name: str, now: float) -> list[Failed]:
        """Returns the backend's failures of the last RECENT_SECONDS, the newest first."""
        known = self._backends[name].failed.values() if name in self._backends else ()
        found = (each for each in known if now - each.at < RECENT_SECONDS)
        return sorted(found, key=lambda each: -each.at)

    def answered_at(self, name: str) -> float:
        """When a request for the backend last succeeded. nginx reports that only for backends that
        have had a recent failure."""
        return self._backends[name].answered_at if name in self._backends else -math.inf
