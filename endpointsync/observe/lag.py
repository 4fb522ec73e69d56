"""The changes that the controller has yet to post. Times are arguments: there is no clock here.

Invariants:
 * A backend is `behind` exactly while the controller's list is not the one that it should be.
 * Each change is returned once: when a post has it or a later list, or when it has been undone.
"""

import math
from typing import NamedTuple

MOST_AWAITED, MOST_IN_ALL = 1024, 30_000  # past the second, each backend keeps only two


class _Awaited(NamedTuple):
    at: float
    digest: int
    is_change: bool  # or else just the list that we found


def _changes(awaited: list[_Awaited]) -> list[float]:
    return [each.at for each in awaited if each.is_change]


class Lag:
    def __init__(self) -> None:
        self._awaited: dict[str, list[_Awaited]] = {}
        self._posted_at: dict[str, float] = {}  # the last new list of each of those
        self._count = 0

    @property
    def behind(self) -> dict[str, float]:
        """Since when the controller is behind, for each backend on which it is."""
        return {name: awaited[0].at for name, awaited in self._awaited.items()}

    @property
    def unposted(self) -> int:
        return sum(each.is_change for awaited in self._awaited.values() for each in awaited)

    def since(self, name: str) -> float | None:
        return self._awaited[name][0].at if name in self._awaited else None

    def note(self, name: str, digest: int, is_change: bool, now: float) -> list[float]:
        """Takes the list that the controller should have. Returns the changes that are given up."""
        awaited = self._awaited.setdefault(name, [])
        if is_change or not awaited or awaited[-1].digest != digest:
            awaited.append(_Awaited(now, digest, is_change))
            self._count += 1
        if len(awaited) <= (MOST_AWAITED if self._count <= MOST_IN_ALL else 2):
            return []
        self._count -= 1
        return _changes([awaited.pop(1)])  # the oldest says how far behind the controller is

    def posted(self, name: str, digest: int | None, now: float) -> list[float]:
        """Returns the changes up to the first that has given this list, or all if the last has.

        A large backend skips lists. One that we have not had is newer than the post before it.
        """
        awaited = self._awaited.get(name)
        if not awaited or awaited[-1].digest == digest:
            return self.end(name)
        before, self._posted_at[name] = self._posted_at.get(name, -math.inf), now
        older = sum(each.at < before for each in awaited[:-1])
        count = next((i + 1 for i, each in enumerate(awaited) if each.digest == digest), older)
        self._awaited[name] = awaited[count:]
        self._count -= count
        return _changes(awaited[:count])

    def end(self, name: str) -> list[float]:
        self._posted_at.pop(name, None)
        awaited = self._awaited.pop(name, [])
        self._count -= len(awaited)
        return _changes(awaited)
