"""`endpointsync report`: what the controller's lag has cost in a period, to paste into a ticket."""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import Local


def _row(label: str, value: str) -> str:
    return f"  {label:<31} {value}"


def _lag(document: Any) -> Iterator[str]:
    lag, behind = document["lag"], document["controller_behind_seconds"]
    if lag["samples"]:
        names = ("median", "p99", "worst")
        figures = ", ".join(f"{name} {text.duration(lag[f'{name}_seconds'])}" for name in names)
        yield _row("The controller was behind by", f"{figures} ({lag['samples']:,} caught up)")
    if behind:
        unposted = text.count(document["unposted_changes"], "change")
        yield _row("It is still behind by", f"{text.duration(behind)} ({unposted})")


def _requests(document: Any) -> Iterator[str]:
    if document["requests_to_removed_pods"] is None:
        yield _row("HTTP requests to removed pods", "not counted: paused, off, or nginx is down")
        return
    spans = [
        f"{text.duration(seconds)} in {mode} mode"
        for mode in ("shadow", "enforce")
        if (seconds := document[f"{mode}_seconds"])
    ]
    counted = f" (counted for {' and '.join(spans)})" if spans else ""
    yield _row(
        "HTTP requests to removed pods", f"{document['requests_to_removed_pods']:,}{counted}"
    )
    yield _row("Of those, failed", f"{document['failed_on_removed_pods']:,}")
    if document["enforce_seconds"]:
        yield "  In enforce mode these are the terminating pods that we use on purpose: the last"
        yield "  resort, and sticky sessions that drain."


def _estimate(document: Any) -> Iterator[str]:
    if document["estimated_requests_spared"] is not None:
        yield ""
        yield "Estimated"
        yield _row(
            "Requests kept from removed pods", f"about {document['estimated_requests_spared']:,}"
        )
        yield "  Stock would have sent these to a pod that we had taken out, if it spreads requests"
        yield "  evenly. Such pods often still answer: how many would have failed is unknown."


def _services(document: Any) -> Iterator[str]:
    columns = {"requests_to_removed_pods": "TO REMOVED PODS", "failed_on_removed_pods": "FAILED"}
    if document["estimated_requests_spared"] is not None:
        columns["estimated_requests_spared"] = "KEPT FROM THEM (ESTIMATE)"
    rows = [["MOST AFFECTED", "CHANGES", "WORST LAG", *columns.values()]]
    for each in document["services"]:
        lag = text.duration(each["worst_lag_seconds"]) if each["worst_lag_seconds"] else "-"
        rows.append([each["service"], each["changes"], lag, *(each[name] for name in columns)])
    if document["services"]:
        yield ""
        yield from text.table(rows)


def report_lines(document: Any) -> Iterator[str]:
    period = f"{text.moment(document['since'])} to {text.moment(document['until'])} UTC"
    yield f"endpointsync {document['version']}, mode {document['mode']}"
    yield f"{period} ({text.duration(document['seconds'])})"
    yield from text.unhealthy(document["problem"])
    yield ""
    yield "Measured"
    yield _row("Changes of a backend's pods", f"{document['changes']:,}")
    yield from _lag(document)
    yield from _requests(document)
    yield from _estimate(document)
    yield from _services(document)


def report(settings: Local, since: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "report", since=since)), as_json, report_lines)
    return 0
