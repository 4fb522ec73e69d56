"""Remembers one backend's recent address lists, to tell whether the ingress controller is behind.

When an update from the controller (a *post*) has another list than the sidecar's, one of the two is
behind. If the posts move forward through lists that the sidecar has had, it is the controller. Any
other post is *unexplained*: the sidecar's own watch may be stale, and it must pass a freshness
check, or nginx goes back to the controller's lists.
"""

import enum
from typing import NamedTuple

from endpointsync.model import peers

# Each backend keeps 32 lists. But a busy backend changes many times between two posts, and a late
# post must still be found. So lists that the controller has yet to reach are kept up to the second
# number of lists, and up to the third in seconds.
_RECORDS, _MOST_RECORDS, _MOST_SECONDS = 32, 1024, 300


class ListRecord(NamedTuple):
    """One list that the sidecar has computed for the backend."""

    revision: int
    at: float
    digest: int
    size: int


class Verdict(enum.Enum):
    MATCHES_CONTROLLER = "the post has our present list"
    LATE = "it has an earlier list of ours, and a later one than the post before"
    UNEXPLAINED = "it has any other list"


class RecentLists:
    """The sidecar's recent lists for one backend, and how far the controller has got in them."""

    __slots__ = ("_misses", "_reached", "records", "theirs")

    def __init__(self) -> None:
        self.records: list[ListRecord] = []
        self.theirs: int | None = None  # the digest of the controller's list
        # The index in `records` of the last list that the controller has reached.
        self._reached = -1
        self._misses = 0  # posts in a row that have not changed the controller's list

    @property
    def differs(self) -> bool:
        return bool(self.records) and self.records[-1].digest != self.theirs

    @property
    def has_had_theirs(self) -> bool:
        return any(record.digest == self.theirs for record in self.records)

    def add(self, listed: str, revision: int, now: float) -> bool:
        """Records the sidecar's present list. Returns whether it differs from the last one."""
        digest = peers.digest(listed)
        if self.records and self.records[-1].digest == digest:
            return False
        self.records.append(ListRecord(revision, now, digest, peers.size(listed)))
        if digest == self.theirs:
            self._agree()
        self._trim(now)
        return True

    def posted(self, listed: str, now: float) -> Verdict | None:
        """Records the controller's list and classifies it. Returns None if it has not changed."""
        digest = peers.digest(listed)
        if digest == self.theirs:
            return None
        self.theirs = digest
        self._misses = -1  # `post_ended` adds one, and this post must not count as a miss
        if self.records and not self.differs:
            self._agree()
            self._trim(now)
            return Verdict.MATCHES_CONTROLLER
        for index in range(self._reached + 1, len(self.records)):
            if self.records[index].digest == digest:
                self._reached = index
                return Verdict.LATE
        return Verdict.UNEXPLAINED

    def post_ended(self) -> bool:
        """Counts a post after which the two lists still differ. Returns whether it is unexplained.

        It is unexplained if this is the second post in a row that leaves the controller's list as
        it was. The controller works on one post at a time, so the first may have been computed
        before the sidecar's change, but the second was not.
        """
        self._misses += 1
        return self._misses == 2

    def _trim(self, now: float) -> None:
        while len(self.records) > _RECORDS:
            awaited = self._reached < 0 and now - self.records[0].at < _MOST_SECONDS
            if awaited and len(self.records) <= _MOST_RECORDS:
                return
            del self.records[0]
            self._reached = max(-1, self._reached - 1)

    def _agree(self) -> None:
        self._reached = len(self.records) - 1
        self._misses = 0
