"""Judges whether the ingress controller is keeping up, slow, stuck or idle, for `status` and
`doctor`. The Prometheus alerts use the same thresholds, so change them together.

Only a change of pods can show that the controller is late, because it must send nginx an update (a
*post*) for each one. An edit of an Ingress may change nothing in nginx, and then brings neither a
reload nor a post.
"""

import enum

SLOW_SECONDS = 30  # a quick controller takes 3 s, plus the time for a reload
# The longest time that one sync of the controller is expected to take.
STUCK_SECONDS = 180


class Pace(enum.StrEnum):
    KEEPING_UP = "keeping-up"
    SLOW = "slow"
    STUCK = "stuck"
    # The controller has posted every change of pods, but nginx has not reloaded since some edit.
    IDLE = "idle"


def judge(behind: float, since_post: float, unloaded: float) -> Pace:
    """Returns the controller's pace. Each argument is an age in seconds.

    `behind` is the age of the oldest change of pods that is not posted, or 0 if there is none.
    `since_post` is that of the last post, and `unloaded` that of the oldest edit since the last
    reload.

    A change waits for the sync that is under way and then for its own. So a controller that has not
    posted it in the time of two syncs is stuck, whatever else it posts.
    """
    if min(behind, since_post) >= STUCK_SECONDS or behind >= 2 * STUCK_SECONDS:
        return Pace.STUCK
    if behind >= SLOW_SECONDS:
        return Pace.SLOW
    return Pace.IDLE if unloaded >= SLOW_SECONDS and not behind else Pace.KEEPING_UP
