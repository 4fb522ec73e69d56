"""`endpointsync report`: prints what the controller's lag has cost, as text to paste into a ticket.

The *lag* is the time that the ingress controller takes to send nginx a change of pods. The running
sidecar computes the figures, and this file words them, also for `fleet`. They come in two *parts*:
one for the time in shadow mode, in which the sidecar only measures, and one for enforce mode, in
which nginx uses the sidecar's lists. A figure that is None was not measured.

A *removed* pod is one that Kubernetes no longer calls ready. A new pod is *held back* until nginx
has loaded a changed Ingress, ConfigMap or Service. A *cold* pod has failed a request in its first
seconds of being ready.
"""

import asyncio
import textwrap
from collections.abc import Iterator
from typing import Any

from endpointsync.api.verdict import preventable
from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import LocalSettings

_COLUMNS = {
    "requests_to_removed_pods": "TO REMOVED PODS",
    "failed_on_removed_pods": "FAILED THERE",
    "failed_on_other_pods": "FAILED ELSEWHERE",
    "estimated_requests_spared": "KEPT FROM THEM (ESTIMATE)",
}


def _row(label: str, value: str) -> str:
    return f"  {label:<33} {value}"


def _named(figure: str, names: list[str], is_cut: bool) -> str:
    """Adds names to a figure, in brackets. `is_cut` says that there are more than those given."""
    return figure + f" ({', '.join(names)}{', and others' * is_cut})" * bool(names)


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
    if part["deploys"] is not None:
        were = "would have been" if mode == "shadow" else "were"
        held_back = f"{part['deploys']:,}, of which {part['deploys_held_back']:,} {were} held back"
        names = part.get("waiting_services", [])
        yield _row("Deploys", _named(held_back, names, part.get("waiting_services_cut", False)))
    yield _row("HTTP requests to removed pods", f"{part['requests_to_removed_pods']:,}")
    yield _row("Of those, failed", f"{part['failed_on_removed_pods']:,}")
    if part["failed_on_removed_pods"] and (others := preventable(part)) is not None:
        yield _row("  while pods were held back", f"{part['failed_while_held_back']:,}")
        yield _row("  while no pod was ready", f"{part['failed_while_empty']:,}")
        yield _row("  enforcing would prevent" if mode == "shadow" else "  others", f"{others:,}")
    if unlisted := part["failed_before_listed"]:
        yield _row("503 before any pod was listed", f"{unlisted:,}; enforcing would prevent these")
    hint = "; `backends --failing` shows where" * bool(part["failed_on_other_pods"])
    yield _row("Failed on other pods", f"{part['failed_on_other_pods']:,}{hint}")


def _risks(shadow: Any) -> Iterator[str]:
    count, names = shadow["cold_pods"], shadow["cold_pod_names"]
    yield ""
    yield "What enforcing would risk"
    yield _row("Pods failing in the first 10 s", _named(f"{count:,}", names, len(names) < count))
    yield "  Such a pod would cost a few requests for each replica. One that was warm before the"
    yield "  controller listed it does not show here. A held-back deploy moves as fast as today."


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
    if part["services_cut"]:
        yield "and more Services that were less affected; the totals have them all"


def figure_lines(document: Any) -> Iterator[str]:
    period = f"{text.moment(document['since'])} to {text.moment(document['until'])} UTC"
    yield f"endpointsync {document['version']}, mode {document['mode']}"
    yield f"{period} ({text.duration(document['seconds'])})"
    yield from text.unhealthy(document["problem"])
    yield from text.gaps(document)
    yield ""
    yield "Measured"
    if document["requests"] is not None:
        yield _row("HTTP requests in all", f"about {document['requests']:,}")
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


def verdict_lines(document: Any) -> list[str]:
    return ["", *textwrap.wrap(f"Verdict: {document['verdict']}", 100, break_on_hyphens=False)]


def _lines(document: Any) -> list[str]:
    return [*figure_lines(document), *verdict_lines(document)]


def report(settings: LocalSettings, since: str, until: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "report", since=since, until=until)), as_json, _lines)
    return 0
