"""The lists that one backend has had, and what that says about the controller's posts.

A post that differs from our list means that the controller is behind, or that we are. It counts as
behind only while its posts move forward along our history. Anything else is news, and the
controller's list wins unless a consistent read of the API server shows that we are right.

Times are arguments: there is no clock here.
"""

import enum
import math
from typing import NamedTuple

from endpointsync.compute import peers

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


class Standing(enum.Enum):
    TRUSTED = "nothing speaks against our list"
    QUESTIONED = "a post lacks our change, but may have been under way: worth a read"
    SUSPECT = "there is news, and a read must confirm our list in time"
    OVERRULED = "none has, so the backend is the controller's"


class History:
    """Our side and the controller's side of one backend."""

    __slots__ = ("_misses", "_reached", "since", "standing", "steps", "theirs")

    def __init__(self) -> None:
        self.steps: list[Past] = []
        self.standing = Standing.TRUSTED
        self.since = -math.inf  # the last post that spoke against us; a read must be newer
        self.theirs: int | None = None  # the digest of the controller's list
        self._reached = -1  # the step that the controller has got to
        self._misses = 0  # posts in a row that have brought it no further

    @property
    def differs(self) -> bool:
        return bool(self.steps) and self.steps[-1].digest != self.theirs

    def record(self, listed: str, revision: int, now: float) -> bool:
        """Takes our present list. Returns whether it is a new one."""
        digest = peers.digest(listed)
        if self.steps and self.steps[-1].digest == digest:
            return False
        self.steps.append(Past(revision, now, digest, peers.size(listed)))
        if not self.differs:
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
        self._suspect(now)
        return Verdict.NEWS

    def post_ended(self, blind: bool, now: float) -> None:
        """Counts a post after which the lists still differ.

        The controller works on one post at a time, so the first may be older than our change, but
        the second is not. One read settles that, unless we have gone blind since.
        """
        self._misses += 1
        if self._misses == 1 and self.standing is Standing.TRUSTED:
            self.question(now)
        elif self._misses == 2 or (self._misses > 2 and blind):
            self._suspect(now)

    def question(self, now: float) -> None:
        self.standing = Standing.QUESTIONED
        self.since = now

    def overrule(self) -> None:
        if self.differs:
            self.standing = Standing.OVERRULED

    def trust(self, read_at: float = math.inf) -> None:
        """Ends any doubt that is older than a read which has shown us right."""
        if read_at >= self.since:
            self.standing = Standing.TRUSTED

    def _suspect(self, now: float) -> None:
        if self.standing is Standing.SUSPECT:
            return  # further news does not put the deadline off
        self.since = now
        if self.standing is not Standing.OVERRULED:
            self.standing = Standing.SUSPECT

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
        self.standing = Standing.TRUSTED
