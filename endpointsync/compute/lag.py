"""The changes that the controller has yet to post. Times are arguments: there is no clock here.

Invariants:
 * A backend is `behind` exactly while the controller's list is not the one that it should be.
 * Each change is returned once: when a post has it or a later list, or when it has been undone.
"""

from typing import NamedTuple

MOST_AWAITED = 1024  # for one backend


class _Awaited(NamedTuple):
    at: float
    digest: int
    is_change: bool  # or else just the list that we found


def _changes(awaited: list[_Awaited]) -> list[float]:
    return [each.at for each in awaited if each.is_change]


class Lag:
    def __init__(self) -> None:
        self._awaited: dict[str, list[_Awaited]] = {}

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
        # The oldest stays, because it says how far behind the controller is.
        return _changes([awaited.pop(1)]) if len(awaited) > MOST_AWAITED else []

    def posted(self, name: str, digest: int | None) -> list[float]:
        """Returns the changes up to the first that has given this list."""
        awaited = self._awaited.get(name, [])
        count = next((i + 1 for i, each in enumerate(awaited) if each.digest == digest), 0)
        if count == len(awaited):
            return self.end(name)
        self._awaited[name] = awaited[count:]
        return _changes(awaited[:count])

    def end(self, name: str) -> list[float]:
        return _changes(self._awaited.pop(name, []))
