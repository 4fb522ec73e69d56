"""Stores each Service's recent changes of pods for `history`, within a fixed amount of memory.

When it is full, it drops the Services that have been quiet for a day, and then the oldest changes
of those that take the most room. So a busy Service erases only its own past. The caller passes the
time as an argument.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from endpointsync.observe.history_item import COLD, READY, HistoryItem

MOST_BYTES = 3 << 20
_QUIET_SECONDS = 86400
# Room for a few changes. No Service is cut to less: the longest unchanged ones are dropped instead.
_LEAST_SHARE = 2048
_CHANGE_BYTES, _SERVICE_BYTES = 300, 300  # Python's overhead for each, beside its strings


def _size(change: HistoryItem) -> int:
    return _CHANGE_BYTES + len(change.note) + len(change.came) + len(change.went)


@dataclass(slots=True)
class _Service:
    changes: list[HistoryItem] = field(default_factory=list)
    size: int = _SERVICE_BYTES
    cut_at: float | None = None  # the time of the newest change that was dropped for room

    def shrink(self, most: int) -> None:
        count = 0
        while self.size > most and count < len(self.changes) - 1:  # the newest stays
            self.size -= _size(self.changes[count])
            self.cut_at = self.changes[count].at
            count += 1
        del self.changes[:count]


@dataclass(slots=True)
class Journal:
    complete_since: float  # no later change is lost, apart from those that `cuts` reports
    watched_since: float = 0  # the sidecar has been watching without a break since then
    size: int = 0
    # By the Service's "namespace/name", or by the backend's name if it has no Service. The longest
    # unchanged comes first.
    services: dict[str, _Service] = field(default_factory=dict)

    def add(self, service: str, change: HistoryItem) -> None:
        key = service or change.backend
        self.size += _SERVICE_BYTES * (key not in self.services)
        kept = self.services[key] = self.services.pop(key, _Service())
        if change.size:
            change.empty_for = self._empty_for(kept, change)
        kept.changes.append(change)
        kept.size += _size(change)
        self.size += _size(change)
        if self.size > MOST_BYTES:
            self._make_room(change.at)

    def settle(self, key: str, backend: str, times: list[float], at: float | None) -> None:
        """Records that the ingress controller, at time `at`, has sent nginx the backend's changes
        that were made at `times`. If `at` is None, we have stopped waiting for lack of memory."""
        kept, settled = self.services.get(key), set(times)
        for change in reversed(kept.changes if kept else []):
            if change.at < times[0]:
                break
            if change.awaited and change.at in settled and change.backend == backend:
                change.awaited, change.caught_up_at = False, at

    def since(self, at: float) -> Iterator[tuple[str, HistoryItem]]:
        for key, kept in self.services.items():
            service = key if "/" in key else ""
            yield from ((service, change) for change in kept.changes if change.at >= at)

    def cuts(self, since: float) -> dict[str, float]:
        """Returns the Services that have lost changes from `since` on, each with the time of the
        newest one lost."""
        cut_at = {key: kept.cut_at for key, kept in self.services.items()}
        return {key: at for key, at in cut_at.items() if at is not None and at >= since}

    def note_cold(self, service: str, backend: str, peer: str, since: float) -> bool:
        """Call it when a pod has failed a request. If the pod became ready after `since`, this
        labels it COLD (ready too soon) in that change. Returns whether it has done so."""
        kept = self.services.get(service) or _Service()
        for change in reversed(kept.changes):
            if change.at < since:
                break
            lines = change.came.split("\n") if change.backend == backend else []
            for index, line in enumerate(lines):
                if line.startswith(f"{peer} ") and line.endswith(f" {READY}"):
                    lines[index] = line.removesuffix(READY) + COLD
                    change.came = "\n".join(lines)
                    kept.size += len(COLD) - len(READY)
                    self.size += len(COLD) - len(READY)
                    return True
        return False

    def _empty_for(self, kept: _Service, change: HistoryItem) -> float | None:
        """How long the backend had no ready pod before this change, or None if it had one."""
        emptied_at = None
        for earlier in reversed(kept.changes):
            if earlier.backend == change.backend:
                if earlier.size != 0 or earlier.at < self.watched_since:
                    break
                emptied_at = earlier.at
        return None if emptied_at is None else change.at - emptied_at

    def _make_room(self, now: float) -> None:
        """Frees a tenth of the memory at once, so that this has to run only rarely."""
        goal = MOST_BYTES * 9 // 10
        while self.services and now - self._quietest().changes[-1].at > _QUIET_SECONDS:
            self._forget_quietest()
        ordered = sorted(self.services.values(), key=lambda kept: kept.size)
        left = goal
        for index, kept in enumerate(ordered):
            kept.shrink(max(left // (len(ordered) - index), _LEAST_SHARE))
            left -= kept.size
        self.size = goal - left
        while self.size > goal:
            self._forget_quietest()

    def _quietest(self) -> _Service:
        return next(iter(self.services.values()))

    def _forget_quietest(self) -> None:
        kept = self.services.pop(next(iter(self.services)))
        self.size -= kept.size
        self.complete_since = max(self.complete_since, kept.changes[-1].at)
