"""Pieces of the commands' text."""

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
    """One of the sidecar's times, which are in UTC, as a date and a time of day."""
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
    for each in document["gaps"]:
        span = f"{moment(each['since'])} to {moment(each['until'])} ({duration(each['seconds'])})"
        yield f"Not covered: {span}: {each['meaning']}"
    if document["shorter_gaps"]:
        yield f"Not covered: {count(document['shorter_gaps'], 'shorter time')}"


def some(names: Sequence[str], most: int, left_out: int = 0) -> str:
    """The first of the names, and how many more there are."""
    more = len(names[most:]) + left_out
    return ", ".join(names[:most]) + f" and {more:,} more" * bool(more)


def ejection(in_effect: bool, since: str, meaning: str) -> str:
    return f"{'is out' if in_effect else 'would be out'} since {since}: {meaning}"


def withheld(found: Any, in_effect: bool) -> list[tuple[str, str]]:
    """The titles and details of the lines that say what a pending change does to a backend."""
    requests = found["requests"]
    lines = [
        ("withheld" if in_effect else "would be withheld", " ".join(found["pods"])),
        ("still in use", " ".join(found["still_in_use"])),
        ("for", some(requests, len(requests), found["requests_left_out"])),
        ("until loaded", f"{found['change']}, seen {ago(found['age_seconds'])}"),
    ]
    return [(title, detail) for title, detail in lines if detail]
