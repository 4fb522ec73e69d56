"""Measures how long the ingress controller takes to send nginx each change of a backend's pods.

An update from the controller to nginx is a *post*. For each backend, this keeps the lists of pods
that the controller has yet to post, as digests. A change is identified by its time, which the
caller passes as an argument.

Invariants:
 * A backend is in `behind` exactly while the controller's list is not the one that it should be.
 * The methods return each change once: when a post has it or a later list, when it has been undone,
   or when there is no room to keep it.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

# The limits on awaited lists, for one backend and in all. Past the second, a backend that changes
# drops one list for each that it adds, once it has two.
MOST_AWAITED, MOST_IN_ALL = 1024, 30_000


class _Awaited(NamedTuple):
    at: float
    digest: int
    is_change: bool  # false if we only found this list, and did not see when it came about


def _changes(awaited: list[_Awaited]) -> list[float]:
    return [each.at for each in awaited if each.is_change]


@dataclass(slots=True)
class Lag:
    # nginx's id for the last post that is accounted for. The field's name is in the saved history.
    catalog: str = ""
    awaited: dict[str, list[_Awaited]] = field(default_factory=dict)  # by backend, the oldest first
    services: dict[str, str] = field(default_factory=dict)  # the Service of each of those backends
    # When each last had a new list posted.
    posted_at: dict[str, float] = field(default_factory=dict)
    count: int = 0  # of all awaited lists

    @property
    def behind(self) -> dict[str, float]:
        """For each backend on which the controller is behind, since when it has been."""
        return {name: awaited[0].at for name, awaited in self.awaited.items()}

    @property
    def unposted(self) -> int:
        return sum(each.is_change for awaited in self.awaited.values() for each in awaited)

    def since(self, name: str) -> float | None:
        return self.awaited[name][0].at if name in self.awaited else None

    def note(
        self, name: str, service: str, digest: int, is_change: bool, now: float
    ) -> list[float]:
        """Records the list that the controller should have now. Returns the times of the changes
        that are dropped to make room."""
        awaited, self.services[name] = self.awaited.setdefault(name, []), service
        if is_change or not awaited or awaited[-1].digest != digest:
            awaited.append(_Awaited(now, digest, is_change))
            self.count += 1
        if len(awaited) <= (MOST_AWAITED if self.count <= MOST_IN_ALL else 2):
            return []
        self.count -= 1
        # The oldest stays: it says how far behind the controller is.
        return _changes([awaited.pop(1)])

    def posted(self, name: str, digest: int | None, now: float) -> list[float]:
        """Records a posted list. Returns the times of the changes that it has brought to nginx.

        Those are all changes if it is our latest list, and otherwise those up to the first that
        gave this list. It can also be a list that we never had, because we debounce a large
        backend. It then counts as having the changes from before the previous post.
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
        """Stops waiting for a backend. Returns the times of the changes that were still awaited."""
        self.posted_at.pop(name, None)
        self.services.pop(name, None)
        awaited = self.awaited.pop(name, [])
        self.count -= len(awaited)
        return _changes(awaited)
