"""The recent changes, within a fixed amount of memory.

Invariant: room is made at the cost of the Services that have long been quiet and of those that take
most, so a busy one erases only its own past. Times are arguments: there is no clock here.
"""

import collections
from collections.abc import Iterator

from endpointsync.observe.change import Change

MOST_BYTES = 3 << 20
_QUIET_SECONDS = 86400
_LEAST_SHARE = 2048  # a few changes; if there is less for each Service, whole ones go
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
        while self.size > most and count < len(self.changes) - 1:  # the newest stays
            self.size -= _size(self.changes[count])
            self.cut_at = self.changes[count].at
            count += 1
        del self.changes[:count]


class Journal:
    def __init__(self, began: float) -> None:
        self.complete_since = began  # for each Service that `cuts` does not name
        self._watched_since = began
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
        if self._size > MOST_BYTES:
            self._make_room(change.at)

    def settle(self, key: str, backend: str, times: list[float], at: float | None) -> None:
        """The controller has caught up with the changes of these times. With None, it has not, but
        we have no room to wait any longer."""
        kept, settled = self._services.get(key), set(times)
        for change in reversed(kept.changes if kept else []):
            if change.at < times[0]:
                break
            if change.awaited and change.at in settled and change.backend == backend:
                change.awaited, change.caught_up_at = False, at

    def since(self, at: float) -> Iterator[tuple[str, Change]]:
        for key, kept in self._services.items():
            service = key if "/" in key else ""
            yield from ((service, change) for change in kept.changes if change.at >= at)

    def cuts(self, since: float) -> dict[str, float]:
        """The Services that have lost changes from after that time, and up to when."""
        cut_at = {key: kept.cut_at for key, kept in self._services.items()}
        return {key: at for key, at in cut_at.items() if at is not None and at >= since}

    def interrupt(self, now: float) -> None:
        """Nothing was seen for a while, until now."""
        self._watched_since = now

    def _empty_for(self, kept: _Service, change: Change) -> float | None:
        emptied_at = None
        for earlier in reversed(kept.changes):
            if earlier.backend == change.backend:
                if earlier.size != 0 or earlier.at < self._watched_since:
                    break
                emptied_at = earlier.at
        return None if emptied_at is None else change.at - emptied_at

    def _make_room(self, now: float) -> None:
        """Frees a tenth, so that this is rare."""
        goal = MOST_BYTES * 9 // 10
        while self._services and now - self._quietest().changes[-1].at > _QUIET_SECONDS:
            self._forget_quietest()
        ordered = sorted(self._services.values(), key=lambda kept: kept.size)
        left = goal
        for index, kept in enumerate(ordered):
            kept.shrink(max(left // (len(ordered) - index), _LEAST_SHARE))
            left -= kept.size
        self._size = goal - left
        while self._size > goal:
            self._forget_quietest()

    def _quietest(self) -> _Service:
        return next(iter(self._services.values()))

    def _forget_quietest(self) -> None:
        _, kept = self._services.popitem(last=False)
        self._size -= kept.size
        self.complete_since = max(self.complete_since, kept.changes[-1].at)
