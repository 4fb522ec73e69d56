"""Builds the answer to /history: the pods that came and went in a period, and when the ingress
controller caught up with each change by sending it to nginx.

The changes come from the sidecar's *journal*, which has a limited size. A *gap* is a time for which
the record is incomplete, as when the sidecar was restarting, or its watches of the API server may
have been *stale* (the cause "blind"). A *peer* is a pod's "address:port".
"""

import heapq
import math
from collections.abc import Callable

from endpointsync.api import health, search
from endpointsync.api.period import Period
from endpointsync.api.status import Document, rounded
from endpointsync.model import peers
from endpointsync.model.objects import NO_NAME
from endpointsync.observe import spans
from endpointsync.observe.history_item import HistoryItem, pods
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import clock_time, paced

# The limit for one answer. The command that reads it runs under the sidecar's memory limit.
MOST_CHANGES = 2000
_MOST_GAPS = 20


def gaps(sidecar: Sidecar, period: Period, kept_since: float) -> Document:
    """Returns the longest gaps of the period in order of time, and the number of shorter ones. The
    caller has no records from before `kept_since`, so that time is a gap too."""
    found = sidecar.timeline.history.spans.gaps(period.start, period.end, kept_since)
    longest = heapq.nlargest(_MOST_GAPS, found, key=lambda each: each[1] - each[0])
    rows = [
        {
            "since": clock_time(began, "seconds"),
            "until": clock_time(ended, "seconds"),
            "seconds": round(ended - began, 1),
            "cause": cause,
            "meaning": spans.MEANING[cause],
        }
        for began, ended, cause in sorted(longest)
    ]
    return {"gaps": rows, "shorter_gaps": len(found) - len(rows)}


def _pods(lines: str) -> list[Document]:
    return [
        {name: None if text == NO_NAME else text for name, text in each._asdict().items()}
        for each in pods(lines)
    ]


def _row(
    service: str,
    change: HistoryItem,
    behind: dict[str, float],
    stale_times: list[tuple[float, float]],
) -> Document:
    """Describes one change. `behind` says for each backend since when the controller has been
    behind on it, and `stale_times` has the start and end of each time in which the watches may have
    been stale."""
    caught_up = change.caught_up_at
    # A change that a stale watch delivered may have happened at any time since it went stale.
    earliest = next((began for began, ended in stale_times if began <= change.at <= ended), None)
    return {
        "time": clock_time(change.at),
        "earliest": earliest and clock_time(earliest),
        "backend": change.backend,
        "service": service or None,
        "came": _pods(change.came),
        "went": _pods(change.went),
        "unnamed": change.unnamed,
        "ready": change.size,
        "empty_seconds": rounded(change.empty_for),
        "note": change.note,
        "awaited": change.awaited and behind.get(change.backend, float("inf")) <= change.at,
        "caught_up": None if caught_up is None else clock_time(caught_up),
        "lag_seconds": None if caught_up is None else rounded(caught_up - change.at),
    }


def _concerns(what: str, names: set[str]) -> Callable[[str, HistoryItem], bool]:
    """Returns a filter for the changes that the caller has asked about. `names` are the backends to
    which `what` leads now. A Service or backend that is gone still matches by its own name."""

    def names_the_address(_: str, change: HistoryItem) -> bool:
        lines = f"{change.came}\n{change.went}".strip()
        return what in lines and any(peers.address_of(each.peer) == what for each in pods(lines))

    if search.as_address(what):
        return names_the_address
    return lambda service, change: what in ("", service, change.backend) or change.backend in names


async def history(sidecar: Sidecar, what: str, period: Period) -> Document | None:
    """Returns the changes that concern `what`, or all changes if it is empty. Returns None if
    `what` matches neither a present backend nor any change in the journal."""
    journal, (since, until, _) = sidecar.timeline.history.journal, period
    found = search.with_relatives(await search.find(sidecar, what)) if what else []
    services = {each.backend.service for each in found}
    concerns = _concerns(what, {each.name for each in found})
    ever = [
        (service, change)
        async for service, change in paced(list(journal.since(-math.inf)))
        if concerns(service, change)
    ]
    if what and not (found or ever):
        return None
    rows = sorted(
        (each for each in ever if since <= each[1].at <= until), key=lambda each: each[1].at
    )
    services.update(service for service, _ in ever)
    behind = {
        n: at for p in sidecar.planes for n, at in sidecar.timeline.lag(p.name).behind.items()
    }
    every_gap = sidecar.timeline.history.spans.gaps(-math.inf, until, -math.inf)
    stale_times = [(began, ended) for began, ended, cause in every_gap if cause is spans.Gap.BLIND]
    return {
        "since": clock_time(min(max(since, journal.complete_since), until)),
        "until": None if period.is_open else clock_time(until),
        **gaps(sidecar, period, journal.complete_since),
        "problem": health.problem(sidecar),
        "changes": [
            _row(service, change, behind, stale_times)
            async for service, change in paced(rows[-MOST_CHANGES:])
        ],
        "left_out": len(rows[:-MOST_CHANGES]),
        "forgotten_until": {
            service: clock_time(at)
            for service, at in journal.cuts(since).items()
            if not what or service in services
        },
    }
