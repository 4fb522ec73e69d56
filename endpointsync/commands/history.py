"""`endpointsync history`: prints the pods that came and went, and when the controller caught up.

The running sidecar keeps the history, and this file turns it into text, also for `fleet`. The
ingress controller has *caught up* with a change once it has sent it to nginx too, and until then
the change is `awaited`. While its watches of the API server may be stale, which the output calls
"blind", the sidecar may see a change late.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import LocalSettings


def catching_up(change: Any) -> str:
    if change["caught_up"]:
        time_of_day = text.moment(change["caught_up"]).split()[1]
        return (
            f"controller caught up at {time_of_day}, after {text.duration(change['lag_seconds'])}"
        )
    return "controller has not caught up" if change["awaited"] else ""


def change_lines(change: Any, controller: str) -> Iterator[str]:
    """Yields a heading for one change, and a line for each pod. `controller` is the text that says
    when the controller caught up."""
    facts = []
    if change["ready"] is not None:
        facts.append(f"{change['ready']} ready" if change["ready"] else "EMPTY")
    if change["empty_seconds"] is not None:
        facts.append(f"was empty for {text.duration(change['empty_seconds'])}")
    if change["earliest"]:
        facts.append(
            f"seen while blind, so it may be from as early as {text.moment(change['earliest'])}"
        )
    summary = "; ".join(filter(None, [*facts, change["note"], controller]))
    yield f"{text.moment(change['time'])}  {change['backend']}  {summary}"
    for sign, pods in (("+", change["came"]), ("-", change["went"])):
        for each in pods:
            where = " on ".join(filter(None, [each["pod"], each["node"]]))
            yield "  ".join(filter(None, [f"    {sign} {each['peer']}", where, each["reason"]]))
    if change["unnamed"]:
        yield f"    and {text.count(change['unnamed'], 'more pod')}"


def period(document: Any) -> str:
    until = f" until {text.moment(document['until'])}" if document["until"] else ""
    return f"since {text.moment(document['since'])}{until} UTC"


def _history_lines(document: Any) -> Iterator[str]:
    yield from text.unhealthy(document["problem"])
    since = period(document)
    yield f"Changes {since}:" if document["changes"] else f"No change was seen {since}."
    yield from text.gaps(document)
    if document["left_out"]:
        yield f"({document['left_out']:,} earlier ones are left out; name a Service to see its own)"
    for service, until in document["forgotten_until"].items():
        yield f"({service} is busy: its changes until {text.moment(until)} are only in the log)"
    for change in document["changes"]:
        yield from change_lines(change, catching_up(change))


def history(settings: LocalSettings, what: str, since: str, until: str, as_json: bool) -> int:
    show(
        asyncio.run(ask(settings, "history", what=what, since=since, until=until)),
        as_json,
        _history_lines,
    )
    return 0
