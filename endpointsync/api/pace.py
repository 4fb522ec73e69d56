"""Whether the controller is keeping up, slow, stuck or idle. The alerts must agree.

Only a change of pods tells. The controller owes nginx a post for each of those, while an edit of an
Ingress may change nothing in nginx, and then brings neither a reload nor a post.
"""

import enum

SLOW_SECONDS = 30  # a quick controller takes 3 s, plus the time for a reload
STUCK_SECONDS = 180  # the longest that we give one sync


class Pace(enum.StrEnum):
    KEEPING_UP = "keeping-up"
    SLOW = "slow"
    STUCK = "stuck"
    IDLE = "idle"  # its lists are level, and nginx has not reloaded for some edit


def judge(behind: float, since_post: float, unloaded: float) -> Pace:
    """Takes the seconds since the oldest change of pods that is not posted, since the last post,
    and since the oldest edit after the last reload.

    A change waits for the sync that is under way and then for its own. So a controller that has
    not posted it in the time of two syncs is stuck, whatever else it posts.
    """
    if min(behind, since_post) >= STUCK_SECONDS or behind >= 2 * STUCK_SECONDS:
        return Pace.STUCK
    if behind >= SLOW_SECONDS:
        return Pace.SLOW
    return Pace.IDLE if unloaded >= SLOW_SECONDS and not behind else Pace.KEEPING_UP
