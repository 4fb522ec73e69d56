"""What a snapshot tells of itself, for the record. Nothing that nginx serves depends on it."""

from typing import NamedTuple

from endpointsync.compute.objects import Slice
from endpointsync.compute.reasons import Reason


class Sighting(NamedTuple):
    """A backend at one moment."""

    listed: str | None = None  # the list that its objects give, if we follow them
    ejected: str = ""
    reason: Reason | None = None
    slices: tuple[Slice, ...] = ()
    is_kept: bool = False  # they give none, as in a deletion, so `listed` is what the wait keeps

    def is_like(self, other: "Sighting") -> bool:
        return self[:3] == other[:3]


class Step(NamedTuple):
    """A backend has changed. None stands for one that the controller does not have."""

    backend: str
    service: str
    at: float
    before: Sighting | None
    after: Sighting | None

    @property
    def is_change(self) -> bool:
        """Whether Kubernetes has changed its list."""
        if self.before is None or self.after is None:
            return False
        lists = self.before.listed, self.after.listed
        return None not in lists and lists[0] != lists[1]


class Reached(NamedTuple):
    """The controller is no longer behind on these changes, although it may have skipped them."""

    backend: str
    service: str
    at: float
    changes: list[float]  # the time of each
    given_up: bool = False  # it still is, but we have no room to wait any longer


Happening = Step | Reached
