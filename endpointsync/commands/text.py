"""Formats what several commands print: rows, tables, counts, durations and some shared
sentences."""

from collections.abc import Iterator, Sequence
from typing import Any


def row(label: str, value: object) -> str:
    return f"{label:<18} {value}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def ago(seconds: float | None) -> str:
    return "never" if seconds is None else f"{duration(seconds)} ago"


def moment(time: str) -> str:
    """Turns one of the sidecar's RFC 3339 times, which are in UTC, into a date and a time of
    day."""
    return time.removesuffix("+00:00").replace("T", " ")


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [["-" if cell is None else str(cell) for cell in each] for each in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for each in cells:
        yield "  ".join(map(str.ljust, each, widths))


def unhealthy(problem: str) -> Iterator[str]:
    if problem:
        yield f"Not healthy, so this may be incomplete: {problem}"


def gaps(document: Any) -> Iterator[str]:
    """Lists the times for which an answer of `history` or `report` has no complete data, and
    why."""
    for each in document["gaps"]:
        span = f"{moment(each['since'])} to {moment(each['until'])} ({duration(each['seconds'])})"
        yield f"Not covered: {span}: {each['meaning']}"
    if document["shorter_gaps"]:
        yield f"Not covered: {count(document['shorter_gaps'], 'shorter time')}"


def some(names: Sequence[str], most: int, left_out: int = 0) -> str:
    """Joins the first `most` names, and says how many more there are. `left_out` counts further
    names that the caller does not have."""
    more = len(names[most:]) + left_out
    return ", ".join(names[:most]) + f" and {more:,} more" * bool(more)


def ejection(in_effect: bool, since: str, meaning: str) -> str:
    """Describes a pod that is left out because it accepts no connection. `in_effect` is false if
    nginx still uses the pod, as in shadow mode."""
    return f"{'is out' if in_effect else 'would be out'} since {since}: {meaning}"


def withheld(found: Any, in_effect: bool) -> list[tuple[str, str]]:
    """Returns the titles and details of the lines about a change, such as an edit of an Ingress,
    that nginx has yet to load. They say which new pods are kept from which requests until then, and
    which removed pods stay in use."""
    requests = found["requests"]
    lines = [
        ("withheld" if in_effect else "would be withheld", " ".join(found["pods"])),
        ("still in use", " ".join(found["still_in_use"])),
        ("for", some(requests, len(requests), found["requests_left_out"])),
        ("until loaded", f"{found['change']}, seen {ago(found['age_seconds'])}"),
    ]
    return [(title, detail) for title, detail in lines if detail]
