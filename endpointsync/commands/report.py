"""`endpointsync report`: what the controller's lag has cost in a period, to paste into a ticket."""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import Local

_COLUMNS = {
    "requests_to_removed_pods": "TO REMOVED PODS",
    "failed_on_removed_pods": "FAILED THERE",
    "failed_on_other_pods": "FAILED ELSEWHERE",
    "estimated_requests_spared": "KEPT FROM THEM (ESTIMATE)",
}


def _row(label: str, value: str) -> str:
    return f"  {label:<33} {value}"


def _named(count: int, names: list[str]) -> str:
    return f"{count:,}" + f" ({', '.join(names)})" * bool(names)


def _lag(document: Any) -> Iterator[str]:
    lag, behind = document["lag"], document["controller_behind_seconds"]
    if lag["samples"]:
        names = ("median", "p99", "worst")
        figures = ", ".join(f"{name} {text.duration(lag[f'{name}_seconds'])}" for name in names)
        yield _row("The controller was behind by", f"{figures} ({lag['samples']:,} caught up)")
    if behind:
        unposted = text.count(document["unposted_changes"], "change")
        yield _row("It is still behind by", f"{text.duration(behind)} ({unposted})")


def _requests(part: Any, mode: str, seconds: float) -> Iterator[str]:
    yield ""
    yield f"In {mode} mode, for {text.duration(seconds)}"
    yield _row("HTTP requests to removed pods", f"{part['requests_to_removed_pods']:,}")
    yield _row("Of those, failed", f"{part['failed_on_removed_pods']:,}")
    hint = "; `backends --failing` shows where" * bool(part["failed_on_other_pods"])
    yield _row("Failed on other pods", f"{part['failed_on_other_pods']:,}{hint}")


def _risks(shadow: Any) -> Iterator[str]:
    yield ""
    yield "What enforcing would risk"
    yield _row(
        "Pods failing in the first 10 s", _named(shadow["cold_pods"], shadow["cold_pod_names"])
    )
    yield _row(
        "Deploys that would have waited", _named(shadow["waits"], shadow["waiting_services"])
    )
    yield "  Such a pod would fail about one request on each replica. One that was warm before the"
    yield "  controller listed it does not show here. A deploy that waits moves as fast as today."


def _estimate(enforce: Any) -> Iterator[str]:
    yield "  We use removed pods on purpose: as the last resort, and for sessions that drain."
    yield ""
    yield "Estimated"
    yield _row("Requests kept from removed pods", f"about {enforce['estimated_requests_spared']:,}")
    yield "  Stock would have sent these to a pod that we had taken out, if it spreads requests"
    yield "  evenly. Such pods often still answer: how many would have failed is unknown."


def _services(part: Any) -> Iterator[str]:
    columns = {name: title for name, title in _COLUMNS.items() if part[name] is not None}
    rows = [["MOST AFFECTED", "CHANGES", "WORST LAG", *columns.values()]]
    for each in part["services"]:
        lag = text.duration(each["worst_lag_seconds"]) if each["worst_lag_seconds"] else "-"
        rows.append([each["service"], each["changes"], lag, *(each[name] for name in columns)])
    if part["services"]:
        yield ""
        yield from text.table(rows)


def report_lines(document: Any) -> Iterator[str]:
    period = f"{text.moment(document['since'])} to {text.moment(document['until'])} UTC"
    yield f"endpointsync {document['version']}, mode {document['mode']}"
    yield f"{period} ({text.duration(document['seconds'])})"
    yield from text.unhealthy(document["problem"])
    yield from text.gaps(document)
    yield ""
    yield "Measured"
    yield _row("Changes of a backend's pods", f"{document['changes']:,}")
    yield from _lag(document)
    if document["requests_to_removed_pods"] is None:
        yield _row("HTTP requests to removed pods", "not counted: paused, off, or nginx is down")
        yield from _services(document)
    for mode, more in (("shadow", _risks), ("enforce", _estimate)):
        if (part := document[mode])["requests_to_removed_pods"] is not None:
            yield from _requests(part, mode, document[f"{mode}_seconds"])
            yield from more(part)
            yield from _services(part)
    yield ""
    yield f"Verdict: {document['verdict']}"


def report(settings: Local, since: str, until: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "report", since=since, until=until)), as_json, report_lines)
    return 0
