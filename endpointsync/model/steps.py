"""What a snapshot tells of itself, for the timeline. Nothing that nginx serves depends on it."""

from typing import NamedTuple

from endpointsync.model.objects import Slice
from endpointsync.model.reasons import Reason
from endpointsync.model.withheld import Hold


class Summary(NamedTuple):
    """A backend at one moment."""

    listed: str | None = None  # the list that its objects give, if we follow them
    ejected: str = ""
    reason: Reason | None = None
    slices: tuple[Slice, ...] = ()
    is_kept: bool = False  # they give none, as in a deletion, so `listed` is what the wait keeps
    hold: Hold | None = None  # set while the reason is WAITING


class Step(NamedTuple):
    """A backend has been computed. None stands for one that the controller does not have."""

    backend: str
    service: str
    at: float
    before: Summary | None
    after: Summary | None
    wanted: int | None  # the digest of the list that the controller should have, if we know it
    posted: int | None  # and of the one that it has
    is_post: bool  # that one is new

    @property
    def is_visible(self) -> bool:
        return self.before is None or self.after is None or self.before[:3] != self.after[:3]

    @property
    def holds_pods_back(self) -> bool:
        """Whether a wait for rules has just begun to make a difference."""
        was_waiting = self.before is None or self.before.reason is Reason.WAITING
        is_waiting = self.after is not None and self.after.reason is Reason.WAITING
        return is_waiting and not was_waiting and not (self.after and self.after.is_kept)

    @property
    def is_change(self) -> bool:
        """Whether Kubernetes has changed its list."""
        if self.before is None or self.after is None:
            return False
        lists = self.before.listed, self.after.listed
        return None not in lists and lists[0] != lists[1]
