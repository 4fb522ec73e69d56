"""Tracks the sidecar's lease on one nginx subsystem (HTTP or stream), from nginx's replies.

The *lease* is the time for which nginx uses the sidecar's pod lists (its *entries*) in place of the
controller's. One *writer*, that is one run of the sidecar, has it at a time. A writer takes it with
a *claim*, and renews it with each update that it sends (a *push*).

Invariants:
 * The phase changes only by `_TRANSITIONS`. A cause that the table lacks changes nothing.
 * A writer's first claim may take over a live lease, so that a restart of the sidecar does not
   affect traffic. Its later claims wait for the other's lease to end, or two writers would take the
   lease from each other for ever.

This file reads no clock: callers pass the time in.
"""

import enum
import math


class Phase(enum.Enum):
    NEW = "we have never had the lease"
    CLAIMED = "it is ours, but a push from before may still be under way"
    COMPARING = "it is ours, and we are reading which entries nginx has"
    HOLDING = "it is ours, and we know which entries nginx has"
    LOST = "it has lapsed, was released, or has gone to another writer"


class Cause(enum.Enum):
    OURS = "a reply shows a live lease of ours"
    NOT_OURS = "a reply shows no live lease of ours"
    RENEWED = "nginx has accepted a push"
    COMPARED = "nginx's entries have been read"
    RESYNC_REQUIRED = "nginx's entries may not be what we think"


# Nothing is pushed while COMPARING. So if the entries cannot be read, the lease ends by itself.
_TRANSITIONS = {
    (Phase.NEW, Cause.OURS): Phase.CLAIMED,
    (Phase.LOST, Cause.OURS): Phase.CLAIMED,
    (Phase.CLAIMED, Cause.RENEWED): Phase.COMPARING,
    (Phase.CLAIMED, Cause.NOT_OURS): Phase.LOST,
    (Phase.COMPARING, Cause.COMPARED): Phase.HOLDING,
    (Phase.COMPARING, Cause.NOT_OURS): Phase.LOST,
    (Phase.HOLDING, Cause.RESYNC_REQUIRED): Phase.CLAIMED,
    (Phase.HOLDING, Cause.NOT_OURS): Phase.LOST,
}


class Lease:
    """Who may write to nginx, and until when."""

    def __init__(self, writer: str) -> None:
        self.writer = writer  # our name in the protocol
        self.phase = Phase.NEW
        self.renewed_at = -math.inf
        self.taken_by_other = False  # the last reply showed a live lease of another writer
        self._ends_at = -math.inf

    @property
    def ours(self) -> bool:
        return self.phase not in (Phase.NEW, Phase.LOST)

    @property
    def may_claim(self) -> bool:
        return self.phase is Phase.NEW or (self.phase is Phase.LOST and not self.taken_by_other)

    def in_effect(self, now: float) -> bool:
        """Whether the entries that nginx has acknowledged are the ones that it uses."""
        return self.phase is Phase.HOLDING and now < self._ends_at

    def observe(self, writer: str, seconds_left: float, asked_at: float) -> None:
        """Notes the lease that a reply shows. Its time is counted from when we asked, so that we
        never think that it lasts longer than it does."""
        alive = seconds_left > 0
        self.taken_by_other = alive and writer != self.writer
        self._ends_at = asked_at + seconds_left
        self._move(Cause.OURS if alive and writer == self.writer else Cause.NOT_OURS)

    def renewed(self, asked_at: float) -> None:
        self.renewed_at = asked_at
        self._move(Cause.RENEWED)

    def compared(self) -> None:
        self._move(Cause.COMPARED)

    def require_resync(self) -> None:
        """Notes that nginx's entries may not be what we think, so that they are read again."""
        self._move(Cause.RESYNC_REQUIRED)

    def _move(self, cause: Cause) -> None:
        self.phase = _TRANSITIONS.get((self.phase, cause), self.phase)
