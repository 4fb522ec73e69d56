"""`endpointsync backends`: a table of them."""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import Local


def _cells(row: Any) -> list[object]:
    is_empty = (row["controller"] if row["ours"] is None else row["ours"]) == 0
    notes = [
        "EMPTY" * is_empty,
        "differs" * row["differs"],
        "canary" * row["canary"],
        row["reason"],
    ]
    facts = (row[name] for name in ("backend", "service", "state", "ours", "controller"))
    return [*facts, ", ".join(filter(None, notes))]


def _lines(document: Any) -> Iterator[str]:
    yield from text.unhealthy(document["problem"])
    rows = document["backends"]
    if not rows:
        yield f"None of {text.count(document['total'], 'backend')} matches."
        return
    head = ["BACKEND", "SERVICE", "STATE", "OUR PODS", "CONTROLLER'S", "NOTES"]
    yield from text.table([head, *map(_cells, rows)])
    if document["matching"] > len(rows):
        yield f"and {document['matching'] - len(rows):,} more; use a filter"


def backends(
    settings: Local,
    what: str,
    namespace: str,
    state: str | None,
    empty: bool,
    differing: bool,
    as_json: bool,
) -> int:
    query = {"what": what, "namespace": namespace, "state": state or ""}
    query |= {"empty": "true" * empty, "differing": "true" * differing}
    show(asyncio.run(ask(settings, "backends", 30, **query)), as_json, _lines)
    return 0
