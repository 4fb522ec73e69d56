"""The documents behind /history and /report."""

import time
from collections.abc import Callable

from endpointsync.api import health, report, search
from endpointsync.api.report import Document
from endpointsync.model import peers
from endpointsync.model.objects import NO_NAME
from endpointsync.observe.change import Change, pods
from endpointsync.observe.ledger import Sums
from endpointsync.observe.spans import Counting
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import clock_time

MOST_CHANGES = 2000  # in one answer, because the command that reads it shares our memory limit
_MOST_AFFECTED = 10


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def _pods(lines: str) -> list[Document]:
    return [
        {name: None if text == NO_NAME else text for name, text in each._asdict().items()}
        for each in pods(lines)
    ]


def _row(service: str, change: Change, behind: dict[str, float]) -> Document:
    caught_up = change.caught_up_at
    return {
        "time": clock_time(change.at),
        "backend": change.backend,
        "service": service or None,
        "came": _pods(change.came),
        "went": _pods(change.went),
        "unnamed": change.unnamed,
        "ready": change.size,
        "empty_seconds": _rounded(change.empty_for),
        "note": change.note,
        "awaited": change.awaited and behind.get(change.backend, float("inf")) <= change.at,
        "caught_up": None if caught_up is None else clock_time(caught_up),
        "lag_seconds": None if caught_up is None else _rounded(caught_up - change.at),
    }


def _concerns(what: str, names: set[str]) -> Callable[[str, Change], bool]:
    def names_the_address(_: str, change: Change) -> bool:
        lines = f"{change.came}\n{change.went}".strip()
        return what in lines and any(peers.address_of(each.peer) == what for each in pods(lines))

    if search.as_address(what):
        return names_the_address
    return lambda service, change: what in ("", service, change.backend) or change.backend in names


def history(sidecar: Sidecar, what: str, seconds: float) -> Document | None:
    """None if neither the present nor the past has `what`."""
    journal, since = sidecar.timeline.journal, time.monotonic() - seconds
    found = search.with_relatives(search.find(sidecar, what)) if what else []
    concerns = _concerns(what, {each.name for each in found})
    ever = [(service, change) for service, change in journal.since(0) if concerns(service, change)]
    if what and not (found or ever):
        return None
    rows = sorted((each for each in ever if each[1].at >= since), key=lambda each: each[1].at)
    services = {service for service, _ in ever} | {e.backend.service for e in found}
    behind = {
        n: at for p in sidecar.planes for n, at in sidecar.timeline.lags[p.name].behind.items()
    }
    return {
        "since": clock_time(max(since, journal.complete_since)),
        "problem": health.problem(sidecar),
        "changes": [_row(service, change, behind) for service, change in rows[-MOST_CHANGES:]],
        "left_out": len(rows[:-MOST_CHANGES]),
        "forgotten_until": {
            service: clock_time(at)
            for service, at in journal.cuts(since).items()
            if not what or service in services
        },
    }


def _requests(sums: Sums, counted: dict[Counting, float]) -> Document:
    """Null is not zero: it says that nothing was counted."""
    measured = any(counted.values()) or sums.sent
    estimated = counted[Counting.ENFORCE] or sums.spared
    return {
        "requests_to_removed_pods": sums.sent if measured else None,
        "failed_on_removed_pods": sums.failed if measured else None,
        "estimated_requests_spared": round(sums.spared) if estimated else None,
    }


def summary(sidecar: Sidecar, seconds: float) -> Document:
    now = time.monotonic()
    period = sidecar.timeline.ledger.since(now - seconds, now)
    counted = sidecar.timeline.spans.seconds(period.began, now)
    for plane in sidecar.planes:  # a Service that is still waiting may be the most affected
        for name, at in sidecar.timeline.lags[plane.name].behind.items():
            service = plane.snapshot.backends[name].service or name
            period.services.setdefault(service, Sums()).add(Sums(worst_lag=now - at))
    return {
        "version": report.VERSION,
        "mode": "paused" if sidecar.paused else sidecar.settings.mode,
        "problem": health.problem(sidecar),
        "since": clock_time(period.began, "seconds"),
        "until": clock_time(now, "seconds"),
        "seconds": round(now - period.began, 1),
        "shadow_seconds": round(counted[Counting.SHADOW], 1),
        "enforce_seconds": round(counted[Counting.ENFORCE], 1),
        "changes": period.total.changes,
        "lag": {
            "samples": period.lags.total(),
            "median_seconds": _rounded(period.lag(0.5)),
            "p99_seconds": _rounded(period.lag(0.99)),
            "worst_seconds": _rounded(period.total.worst_lag if period.lags else None),
        },
        "unposted_changes": sum(
            sidecar.timeline.lags[each.name].unposted for each in sidecar.planes
        ),
        "controller_behind_seconds": max(
            (report.behind_seconds(sidecar, each) for each in sidecar.planes), default=0
        ),
        **_requests(period.total, counted),
        "services": [
            {
                "service": service,
                "changes": sums.changes,
                "worst_lag_seconds": _rounded(sums.worst_lag),
                **_requests(sums, counted),
            }
            for service, sums in period.most_affected(_MOST_AFFECTED).items()
        ],
    }
