"""The lists that one backend has had, and what that says about the controller's posts.

A post that differs from our list means that the controller is behind, or that we are. It counts as
behind only while its posts move forward along our history. Anything else is news.

Times are arguments: there is no clock here.
"""

import enum
from typing import NamedTuple

from endpointsync.model import peers

# A busy backend changes many times between two posts, and a late post must still be found.
_STEPS, _MOST_STEPS, _MOST_SECONDS = 32, 1024, 300


class Past(NamedTuple):
    """A list that we have had."""

    revision: int
    at: float
    digest: int
    size: int


class Verdict(enum.Enum):
    LEVEL = "the post has our present list"
    LATE = "it has an earlier list of ours, and a later one than the post before"
    NEWS = "it has any other list"


class History:
    """Our side and the controller's side of one backend."""

    __slots__ = ("_misses", "_reached", "steps", "theirs")

    def __init__(self) -> None:
        self.steps: list[Past] = []
        self.theirs: int | None = None  # the digest of the controller's list
        self._reached = -1  # the step that the controller has got to
        self._misses = 0  # posts in a row that have brought it no further

    @property
    def differs(self) -> bool:
        return bool(self.steps) and self.steps[-1].digest != self.theirs

    @property
    def has_had_theirs(self) -> bool:
        return any(step.digest == self.theirs for step in self.steps)

    def add(self, listed: str, revision: int, now: float) -> bool:
        """Takes our present list. Returns whether it is a new one."""
        digest = peers.digest(listed)
        if self.steps and self.steps[-1].digest == digest:
            return False
        self.steps.append(Past(revision, now, digest, peers.size(listed)))
        if digest == self.theirs:
            self._agree()
        self._trim(now)
        return True

    def posted(self, listed: str, now: float) -> Verdict | None:
        """Takes the controller's list. Returns None if it is the same as before."""
        digest = peers.digest(listed)
        if digest == self.theirs:
            return None
        self.theirs = digest
        self._misses = -1  # `post_ended` follows, and this post is no miss
        if self.steps and not self.differs:
            self._agree()
            self._trim(now)
            return Verdict.LEVEL
        for index in range(self._reached + 1, len(self.steps)):
            if self.steps[index].digest == digest:
                self._reached = index
                return Verdict.LATE
        return Verdict.NEWS

    def post_ended(self) -> bool:
        """Counts a post after which the lists still differ. Returns whether that alone is news.

        The controller works on one post at a time, so the first may be older than our change, but
        the second is not.
        """
        self._misses += 1
        return self._misses == 2

    def _trim(self, now: float) -> None:
        while len(self.steps) > _STEPS:
            awaited = self._reached < 0 and now - self.steps[0].at < _MOST_SECONDS
            if awaited and len(self.steps) <= _MOST_STEPS:
                return
            del self.steps[0]
            self._reached = max(-1, self._reached - 1)

    def _agree(self) -> None:
        self._reached = len(self.steps) - 1
        self._misses = 0
