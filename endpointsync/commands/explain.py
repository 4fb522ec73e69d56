"""`endpointsync explain`: prints which pods nginx uses for a backend, why, and what has failed.

The running sidecar computes the answer, and this file turns it into text, also for `fleet`. An
*explanation* is the answer for one backend, which is one port of one Service. The document is the
first explanation, and has those of other matching backends under `also`. A replica of an older
version may lack a field, so the newer ones are read with `get`.

A *peer* is a pod's "address:port". "Our list" is the sidecar's list of peers, as opposed to the
ingress controller's, and the *generations* are its recent versions.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.commands.text import row
from endpointsync.config.local import LocalSettings

_MOST_GENERATIONS = 10


def _peers(listed: list[str] | None, absent: str) -> str:
    return absent if listed is None else " ".join(listed) or "empty"


def _canary(canary: Any) -> str:
    rules = [f"weight {canary['weight']} of {canary['weight_total']}"]
    rules += [f"{name} {canary[name]}" for name in ("header", "cookie") if canary[name]]
    return f"{' '.join(canary['primaries']) or 'no backend'} ({', '.join(rules)})"


def _lists(explanation: Any) -> Iterator[str]:
    unknown = f"unknown: {explanation['nginx_error']}" if explanation["nginx_error"] else "changing"
    yield row("in use", _peers(explanation["in_use"], unknown))
    yield row("our list", _peers(explanation["our_list"], "none"))
    if explanation["draining"]:
        yield row("draining", " ".join(explanation["draining"]))
    if explanation["last_resort"]:
        yield row("last resort", " ".join(explanation["last_resort"]))
    for each in explanation["ejected"]:
        ejection = text.ejection(each["in_effect"], each["since"], each["meaning"])
        yield row("ejected", f"{each['peer']} {ejection}")
    behind = explanation["behind_seconds"]
    lag = f" ({text.duration(behind)} behind)" if behind else ""
    yield row("controller's list", _peers(explanation["controller_list"], "") + lag)


def _slices(explanation: Any) -> Iterator[str]:
    """Lists the endpoints of each EndpointSlice: "+" for one that is in our list, and "-" with the
    reason for one that is left out."""

    def named(address: str) -> str:
        names = explanation["pods"].get(address, {})
        return f"  ({' on '.join(filter(None, names.values()))})" if names else ""

    for each in explanation["slices"]:
        yield row("slice", f"{each['name']}  {each['problem']}")
        yield from (f"  + {address}{named(address)}" for address in each["used"])
        yield from (
            f"  - {address}  {why}{named(address)}" for address, why in each["left_out"].items()
        )


def _explanation_lines(explanation: Any) -> Iterator[str]:
    yield row("backend", f"{explanation['backend']} ({explanation['plane']})")
    why = f" ({explanation['reason']}: {explanation['meaning']})" if explanation["reason"] else ""
    yield row(
        "state", explanation["state"] + why + ", only for old workers" * explanation["departed"]
    )
    if explanation["diagnosis"]:
        yield row("problem", explanation["diagnosis"])
    yield from (row("advice", each) for each in explanation.get("advice", ()))
    if explanation["waiting_for"]:
        yield row("waiting for", explanation["waiting_for"])
    if withheld := explanation.get("withheld"):
        yield from (row(*each) for each in text.withheld(withheld, explanation["state"] == "held"))
    yield row("service", explanation["service"] or "none confirmed")
    if explanation["canary"]:
        yield row("canary of", _canary(explanation["canary"]))
    if explanation["canaries"]:
        yield row("canary", " ".join(explanation["canaries"]))
    yield from _lists(explanation)
    for each in explanation["failed_tries"] or ():
        last = f"the last at {text.moment(each['last'])} ({text.ago(each['age_seconds'])})"
        yield row("failed tries", f"{each['peer']}  {each['tries']:,} {each['kind']}, {last}")
    yield from _slices(explanation)
    for generation in explanation["generations"][:_MOST_GENERATIONS]:
        size = f"{generation['peers']} in the list, {text.ago(generation['age_seconds'])}"
        yield row(f"generation {generation['generation']}", size)
    if explanation["generations"][_MOST_GENERATIONS:]:
        yield row("", "and earlier generations; `history` has the changes")


def explain_lines(document: Any) -> Iterator[str]:
    yield from text.unhealthy(document["problem"])
    yield from _explanation_lines(document)
    for explanation in document["also"]:
        yield ""
        yield from _explanation_lines(explanation)
    if document["left_out"]:
        yield ""
        yield f"and {text.count(len(document['left_out']), 'more backend')}; `backends` lists them"


def explain(settings: LocalSettings, what: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "explain", backend=what)), as_json, explain_lines)
    return 0
