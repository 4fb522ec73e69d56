"""`endpointsync explain`: prints which pods nginx uses for a backend, why, and what has failed.

The running sidecar computes the answer, and this file turns it into text, also for `fleet`. A
*story* is the answer for one backend, which is one port of one Service. The document is the first
story, and has those of other matching backends under `also`. A replica of an older version may lack
a field, so the newer ones are read with `get`.

A *peer* is a pod's "address:port". "Our list" is the sidecar's list of peers, as opposed to the
ingress controller's, and the *generations* are its recent versions.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.commands.text import row
from endpointsync.config.local import Local

_MOST_GENERATIONS = 10


def _peers(listed: list[str] | None, absent: str) -> str:
    return absent if listed is None else " ".join(listed) or "empty"


def _canary(canary: Any) -> str:
    rules = [f"weight {canary['weight']} of {canary['weight_total']}"]
    rules += [f"{name} {canary[name]}" for name in ("header", "cookie") if canary[name]]
    return f"{' '.join(canary['primaries']) or 'no backend'} ({', '.join(rules)})"


def _lists(story: Any) -> Iterator[str]:
    unknown = f"unknown: {story['nginx_error']}" if story["nginx_error"] else "changing"
    yield row("in use", _peers(story["in_use"], unknown))
    yield row("our list", _peers(story["our_list"], "none"))
    if story["draining"]:
        yield row("draining", " ".join(story["draining"]))
    if story["last_resort"]:
        yield row("last resort", " ".join(story["last_resort"]))
    for each in story["ejected"]:
        ejection = text.ejection(each["in_effect"], each["since"], each["meaning"])
        yield row("ejected", f"{each['peer']} {ejection}")
    behind = story["behind_seconds"]
    lag = f" ({text.duration(behind)} behind)" if behind else ""
    yield row("controller's list", _peers(story["controller_list"], "") + lag)


def _slices(story: Any) -> Iterator[str]:
    """Lists the endpoints of each EndpointSlice: "+" for one that is in our list, and "-" with the
    reason for one that is left out."""

    def named(address: str) -> str:
        names = story["pods"].get(address, {})
        return f"  ({' on '.join(filter(None, names.values()))})" if names else ""

    for each in story["slices"]:
        yield row("slice", f"{each['name']}  {each['problem']}")
        yield from (f"  + {address}{named(address)}" for address in each["used"])
        yield from (
            f"  - {address}  {why}{named(address)}" for address, why in each["left_out"].items()
        )


def _story_lines(story: Any) -> Iterator[str]:
    yield row("backend", f"{story['backend']} ({story['plane']})")
    why = f" ({story['reason']}: {story['meaning']})" if story["reason"] else ""
    yield row("state", story["state"] + why + ", only for old workers" * story["departed"])
    if story["diagnosis"]:
        yield row("problem", story["diagnosis"])
    yield from (row("advice", each) for each in story.get("advice", ()))
    if story["waiting_for"]:
        yield row("waiting for", story["waiting_for"])
    if withheld := story.get("withheld"):
        yield from (row(*each) for each in text.withheld(withheld, story["state"] == "held"))
    yield row("service", story["service"] or "none confirmed")
    if story["canary"]:
        yield row("canary of", _canary(story["canary"]))
    if story["canaries"]:
        yield row("canary", " ".join(story["canaries"]))
    yield from _lists(story)
    for each in story["failed_tries"] or ():
        last = f"the last at {text.moment(each['last'])} ({text.ago(each['age_seconds'])})"
        yield row("failed tries", f"{each['peer']}  {each['tries']:,} {each['kind']}, {last}")
    yield from _slices(story)
    for past in story["generations"][:_MOST_GENERATIONS]:
        size = f"{past['peers']} in the list, {text.ago(past['age_seconds'])}"
        yield row(f"generation {past['generation']}", size)
    if story["generations"][_MOST_GENERATIONS:]:
        yield row("", "and earlier generations; `history` has the changes")


def explain_lines(document: Any) -> Iterator[str]:
    yield from text.unhealthy(document["problem"])
    yield from _story_lines(document)
    for story in document["also"]:
        yield ""
        yield from _story_lines(story)
    if document["left_out"]:
        yield ""
        yield f"and {text.count(len(document['left_out']), 'more backend')}; `backends` lists them"


def explain(settings: Local, backend: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "explain", backend=backend)), as_json, explain_lines)
    return 0
