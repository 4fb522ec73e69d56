"""Parses the `since` and `until` of /history and /report into a period.

Each may be an age such as "15m", a time of day such as "14:02", or an RFC 3339 time. A time without
a zone is in UTC, like the times that the sidecar prints.
"""

import contextlib
import re
import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from endpointsync.config.duration import parse_seconds
from endpointsync.config.local import unquote

_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?(?:\.\d+)? ?(?:Z|UTC)?", re.ASCII)
_LONGEST = timedelta(days=3650)
_DAY = timedelta(days=1)


class Period(NamedTuple):
    """A span of time on the monotonic clock, which the sidecar's records use."""

    start: float
    end: float
    is_open: bool  # it lasts until now


def _moment(name: str, text: str, now: datetime) -> datetime:
    """Parses the parameter `name`. A time of day means today, or yesterday if it is still to
    come."""
    with contextlib.suppress(ValueError, OverflowError):
        if clock := _CLOCK.fullmatch(text):
            hour, minute, second = map(int, clock.groups("0"))
            today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return today - _DAY * (today > now)
        if re.match(r"\d{4}-", text):
            given = datetime.fromisoformat(text.removesuffix("UTC").strip())
            return max(given if given.tzinfo else given.replace(tzinfo=UTC), now - _LONGEST)
        if text[-1:].isalpha() and len(text) <= 30:  # a bare number could be meant as minutes
            return now - min(timedelta(seconds=parse_seconds(text)), _LONGEST)
    examples = "90s, 15m or 2d, 14:02 in UTC, or 2026-01-31T14:02:00+01:00"
    raise ValueError(f"{name} is {text[:40].lower()!r}, but must be a time such as {examples}")


def parse(since: str, until: str, usual: timedelta) -> Period:
    """Returns the period, which ends now at the latest. Without `since`, it has the `usual` length.
    Raises ValueError for a time that cannot be read, or a start after the end."""
    now, monotonic = datetime.fromtimestamp(time.time(), UTC), time.monotonic()
    since, until = unquote(since).upper(), unquote(until).upper()
    end = _moment("until", until, now) if until else now
    start = _moment("since", since, now) if since else min(end, now) - usual
    if _CLOCK.fullmatch(until) and end < start and end + _DAY - start < _DAY / 2:
        # At 14:10, "since 14:00 until 14:30" means 14:30 today, though it was read as yesterday.
        end += _DAY
    if start > min(end, now):
        raise ValueError(f"since is {start.isoformat(timespec='seconds')}, after until or now")
    first, last = (monotonic - (now - each).total_seconds() for each in (start, min(end, now)))
    return Period(first, last, is_open=end >= now)
