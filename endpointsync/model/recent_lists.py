"""Remembers one backend's recent address lists, and whether the ingress controller has the last.

The lists are kept as digests, which ignore the order of the pods. `explain` shows them.
"""

from typing import NamedTuple

from endpointsync.model import peers

_RECORDS = 32


class ListRecord(NamedTuple):
    """One list that the sidecar has computed for the backend."""

    revision: int
    at: float
    digest: int
    size: int


class RecentLists:
    __slots__ = ("controller_digest", "records")

    def __init__(self) -> None:
        self.records: list[ListRecord] = []  # the oldest first
        self.controller_digest: int | None = None  # the digest of the controller's list

    @property
    def differs_from_controller(self) -> bool:
        return bool(self.records) and self.records[-1].digest != self.controller_digest

    @property
    def has_had_controllers_list(self) -> bool:
        return any(record.digest == self.controller_digest for record in self.records)

    def add(self, listed: str, revision: int, now: float) -> bool:
        """Records the sidecar's present list. Returns whether it differs from the last one."""
        digest = peers.digest(listed)
        if self.records and self.records[-1].digest == digest:
            return False
        self.records.append(ListRecord(revision, now, digest, peers.size(listed)))
        del self.records[:-_RECORDS]
        return True

    def posted(self, listed: str) -> bool:
        """Records the controller's list. Returns whether it differs from its last one."""
        before, self.controller_digest = self.controller_digest, peers.digest(listed)
        return self.controller_digest != before
