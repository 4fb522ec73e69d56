"""The changes that the controller has yet to post. Times are arguments: there is no clock here.

Invariants:
 * A backend is `behind` exactly while the controller's list is not the one that it should be.
 * Each change is returned once: when a post has it or a later list, or when it has been undone.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_AWAITED, MOST_IN_ALL = 1024, 30_000  # past the second, each backend keeps only two


class _Awaited(NamedTuple):
    at: float
    digest: int
    is_change: bool  # or else just the list that we found


def _changes(awaited: list[_Awaited]) -> list[float]:
    return [each.at for each in awaited if each.is_change]


@dataclass(slots=True)
class Lag:
    catalog: str = ""  # nginx's name for the last post that is accounted for
    awaited: dict[str, list[_Awaited]] = field(default_factory=dict)
    services: dict[str, str] = field(default_factory=dict)  # of each of those backends
    posted_at: dict[str, float] = field(default_factory=dict)  # and its last new list
    count: int = 0

    @property
    def behind(self) -> dict[str, float]:
        """Since when the controller is behind, for each backend on which it is."""
        return {name: awaited[0].at for name, awaited in self.awaited.items()}

    @property
    def unposted(self) -> int:
        return sum(each.is_change for awaited in self.awaited.values() for each in awaited)

    def since(self, name: str) -> float | None:
        return self.awaited[name][0].at if name in self.awaited else None

    def note(
        self, name: str, service: str, digest: int, is_change: bool, now: float
    ) -> list[float]:
        """Takes the list that the controller should have. Returns the changes that are given up."""
        awaited, self.services[name] = self.awaited.setdefault(name, []), service
        if is_change or not awaited or awaited[-1].digest != digest:
            awaited.append(_Awaited(now, digest, is_change))
            self.count += 1
        if len(awaited) <= (MOST_AWAITED if self.count <= MOST_IN_ALL else 2):
            return []
        self.count -= 1
        return _changes([awaited.pop(1)])  # the oldest says how far behind the controller is

    def posted(self, name: str, digest: int | None, now: float) -> list[float]:
        """Returns the changes up to the first that has given this list, or all if the last has.

        A large backend skips lists. One that we have not had is newer than the post before it.
        """
        awaited = self.awaited.get(name)
        if not awaited or awaited[-1].digest == digest:
            return self.end(name)
        before, self.posted_at[name] = self.posted_at.get(name, -math.inf), now
        older = sum(each.at < before for each in awaited[:-1])
        count = next((i + 1 for i, each in enumerate(awaited) if each.digest == digest), older)
        self.awaited[name] = awaited[count:]
        self.count -= count
        return _changes(awaited[:count])

    def end(self, name: str) -> list[float]:
        self.posted_at.pop(name, None)
        self.services.pop(name, None)
        awaited = self.awaited.pop(name, [])
        self.count -= len(awaited)
        return _changes(awaited)
