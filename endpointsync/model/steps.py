"""Defines the record that is made each time a backend is computed.

The observe package turns these records into the history, the reports and the log. Nothing that
nginx serves depends on them.
"""

from typing import NamedTuple

from endpointsync.model.objects import Slice
from endpointsync.model.reasons import Reason
from endpointsync.model.withheld import Withholding


class BackendSummary(NamedTuple):
    """A backend at one moment."""

    our_peers: str | None = None  # the peers ("address:port") that its slices give; None if unknown
    ejected: str = ""  # the peers that are left out because they accept no connection
    reason: Reason | None = None  # why nginx may not use that list
    slices: tuple[Slice, ...] = ()
    # The slices give no ready pod, as while the Service is being deleted, but the earlier pods stay
    # in use until the ingress controller catches up. `our_peers` then has those pods.
    is_kept: bool = False
    # The pods that wait for nginx to load a rule, if the reason is WAITING.
    withholding: Withholding | None = None


class Step(NamedTuple):
    """One computation of a backend. `before` or `after` is None if the ingress controller did not
    have the backend at that point."""

    backend: str
    service: str
    at: float
    before: BackendSummary | None
    after: BackendSummary | None
    wanted: int | None  # the digest of the list that the controller should have, if we know it
    posted: int | None  # the digest of the list that the controller has sent to nginx
    is_newly_posted: bool  # the controller has just sent that list

    @property
    def is_visible(self) -> bool:
        """Whether the backend has come or gone, or its list, ejections or reason have changed."""
        return self.before is None or self.after is None or self.before[:3] != self.after[:3]

    @property
    def holds_pods_back(self) -> bool:
        """Whether new pods have just begun to wait for nginx to load a rule."""
        was_withholding = self.before is None or self.before.reason is Reason.WAITING
        is_withholding = self.after is not None and self.after.reason is Reason.WAITING
        return is_withholding and not was_withholding and not (self.after and self.after.is_kept)

    @property
    def is_change(self) -> bool:
        """Whether Kubernetes has changed the backend's list of pods."""
        if self.before is None or self.after is None:
            return False
        lists = self.before.our_peers, self.after.our_peers
        return None not in lists and lists[0] != lists[1]
