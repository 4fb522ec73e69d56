"""`endpointsync backends`: asks the running sidecar for nginx's backends, and prints them as a
table.

A backend is one port of one Service. Its row has the number of pods in the sidecar's list (`ours`,
which is None if the sidecar has no list for it) and in the ingress controller's. `fleet backends`
uses the same headings and cells.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import LocalSettings

HEADINGS = ["BACKEND", "SERVICE", "STATE", "OUR PODS", "CONTROLLER'S", "NOTES"]


def cells(row: Any) -> list[object]:
    is_empty = (row["controller"] if row["ours"] is None else row["ours"]) == 0
    notes = [
        "EMPTY" * is_empty,
        "FAILING" * (row["failing"] and not is_empty),
        "differs" * row["differs"],
        "canary" * row["canary"],
        row["reason"],
        row["diagnosis"],
    ]
    facts = (row[name] for name in ("backend", "service", "state", "ours", "controller"))
    return [*facts, ", ".join(filter(None, notes))]


def _lines(document: Any) -> Iterator[str]:
    yield from text.unhealthy(document["problem"])
    rows = document["backends"]
    if not rows:
        yield f"None of {text.count(document['total'], 'backend')} matches."
        return
    yield from text.table([HEADINGS, *map(cells, rows)])
    if document["matching"] > len(rows):
        yield f"and {document['matching'] - len(rows):,} more; use a filter"


def backends(settings: LocalSettings, as_json: bool, **filters: str | bool | None) -> int:
    """Each filter is a parameter of the sidecar's route, under the same name. The route ignores one
    that is empty."""
    query = {name: "true" if value is True else value or "" for name, value in filters.items()}
    show(asyncio.run(ask(settings, "backends", 30, **query)), as_json, _lines)
    return 0
