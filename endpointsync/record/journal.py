"""The recent changes, within a fixed amount of memory.

Invariant: room is made at the cost of the Services that have long been quiet and of those that take
most, so a busy one erases only its own past. Times are arguments: there is no clock here.
"""

import collections
from collections.abc import Iterator

from endpointsync.compute.steps import Reached
from endpointsync.record.change import Change

MOST_BYTES = 3 << 20
_QUIET_SECONDS = 86400
_CHANGE_BYTES, _SERVICE_BYTES = 300, 300  # what Python takes for each, besides the texts


def _size(change: Change) -> int:
    return _CHANGE_BYTES + len(change.note) + len(change.came) + len(change.went)


class _Service:
    __slots__ = ("changes", "cut_at", "size")

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.size = _SERVICE_BYTES
        self.cut_at: float | None = None  # the time of the last change that had to go

    def shrink(self, most: int) -> None:
        count = 0
        while self.size > most and count < len(self.changes):
            self.size -= _size(self.changes[count])
            self.cut_at = self.changes[count].at
            count += 1
        del self.changes[:count]


class Journal:
    def __init__(self, began: float, most_bytes: int = MOST_BYTES) -> None:
        self.complete_since = began  # for each Service that `cuts` does not name
        self._most_bytes = most_bytes
        self._size = 0
        self._services = collections.OrderedDict[str, _Service]()  # the longest unchanged first

    def add(self, service: str, change: Change) -> None:
        key = service or change.backend
        if key not in self._services:
            self._services[key] = _Service()
            self._size += _SERVICE_BYTES
        self._services.move_to_end(key)
        kept = self._services[key]
        if change.size:
            change.empty_for = self._empty_for(kept, change)
        kept.changes.append(change)
        kept.size += _size(change)
        self._size += _size(change)
        if self._size > self._most_bytes:
            self._make_room(change.at)

    def reach(self, reached: Reached) -> None:
        kept = self._services.get(reached.service or reached.backend)
        times = set(reached.changes)
        for change in reversed(kept.changes if kept else []):
            if change.at < reached.changes[0]:
                break
            if change.awaited and change.at in times and change.backend == reached.backend:
                change.awaited = False
                change.caught_up_at = None if reached.given_up else reached.at

    def since(self, at: float) -> Iterator[tuple[str, Change]]:
        for key, kept in self._services.items():
            service = key if "/" in key else ""
            yield from ((service, change) for change in kept.changes if change.at >= at)

    def cuts(self, since: float) -> dict[str, float]:
        """The Services that have lost changes from after that time, and up to when."""
        cut_at = {key: kept.cut_at for key, kept in self._services.items()}
        return {key: at for key, at in cut_at.items() if at is not None and at >= since}

    @staticmethod
    def _empty_for(kept: _Service, change: Change) -> float | None:
        emptied_at = None
        for earlier in reversed(kept.changes):
            if earlier.backend == change.backend and earlier.size:
                break
            if earlier.backend == change.backend and earlier.size == 0:
                emptied_at = earlier.at
        return None if emptied_at is None else change.at - emptied_at

    def _make_room(self, now: float) -> None:
        """Frees a tenth, so that this is rare."""
        goal = self._most_bytes * 9 // 10
        while self._services:
            kept = next(iter(self._services.values()))
            is_old = not kept.changes or now - kept.changes[-1].at > _QUIET_SECONDS
            if not is_old and len(self._services) * 2048 <= goal:  # a few changes for each
                break
            self._services.popitem(last=False)
            if kept.changes:
                self.complete_since = max(self.complete_since, kept.changes[-1].at)
        ordered = sorted(self._services.values(), key=lambda kept: kept.size)
        left = goal
        for index, kept in enumerate(ordered):
            kept.shrink(left // (len(ordered) - index))
            left -= kept.size
        self._size = goal - left
