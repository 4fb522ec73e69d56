"""`fleet history`: merges the histories of all ingress-nginx pods (*replicas*) into one.

Every replica sees the same changes of pods, at slightly different times. Changes with the same
content at about the same time become one *row*. Each replica has its own ingress controller, so the
row says when each of those *caught up*, that is sent the change to its nginx.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.history import catching_up, change_lines, period
from endpointsync.tools.fleet.merging import Answers, Merged, group, who

# How far apart two replicas may see the same change, including the error of their clocks.
_SAME_SECONDS = 5
# A sidecar may take this long to notice that its controller has updated nginx. So lags that differ
# by less than this are shown as one.
_ALIKE_SECONDS = 1
# The fields of a change that the JSON gives separately for each replica.
_OWN_FIELDS = ("time", "earliest", "awaited", "caught_up", "lag_seconds")

# Maps each replica that has seen a change to its own record of that change.
Row = dict[str, Any]


def _at(change: Any) -> float:
    return datetime.fromisoformat(change["time"]).timestamp()


def _first(row: Row) -> Any:
    return min(row.values(), key=_at)


def _content(change: Any) -> tuple[object, ...]:
    came = frozenset(each["peer"] for each in change["came"])
    went = frozenset(each["peer"] for each in change["went"])
    return change["backend"], came, went, change["ready"], change["note"]


def _join(rows: list[Row], replica: str, changes: list[Any]) -> None:
    """Adds one replica's changes to `rows`, each to an existing row or as a new one.

    The rows and the changes all have the same content. There can be several, as when a pod flaps,
    so those that are nearest in time are paired first.
    """
    row_times = [_at(_first(row)) for row in rows]
    pairs = sorted(
        (abs(at - row_at), number, row_number)
        for number, at in enumerate(map(_at, changes))
        for row_number, row_at in enumerate(row_times)
        if abs(at - row_at) <= _SAME_SECONDS
    )
    unpaired = dict(enumerate(changes))
    for _, number, row_number in pairs:
        if number in unpaired and replica not in rows[row_number]:
            rows[row_number][replica] = unpaired.pop(number)
    rows += [{replica: change} for change in unpaired.values()]


def _rows(answers: Answers) -> list[Row]:
    by_content: dict[tuple[object, ...], list[Row]] = {}
    for replica, answer in answers.items():
        own: dict[tuple[object, ...], list[Any]] = {}
        for change in answer["changes"]:
            own.setdefault(_content(change), []).append(change)
        for content, changes in own.items():
            _join(by_content.setdefault(content, []), replica, changes)
    rows = [row for each in by_content.values() for row in each]
    return sorted(rows, key=lambda row: _at(_first(row)))


def _catching_up(row: Row) -> dict[str, list[str]]:
    """Groups the replicas by the text that says when their controller caught up. If all did so at
    about the same time, the slowest stands for them all."""
    lags = [change["lag_seconds"] for change in row.values()]
    if None not in lags and max(lags) - min(lags) < _ALIKE_SECONDS:
        slowest = max(row.values(), key=lambda change: change["lag_seconds"])
        return {catching_up(slowest): list(row)}
    return group({replica: catching_up(change) for replica, change in row.items()})


def _row_lines(row: Row, answers: Answers) -> Iterator[str]:
    outcomes = _catching_up(row)
    if len(outcomes) == 1:
        yield from change_lines(_first(row), next(iter(outcomes)))
    else:
        yield from change_lines(_first(row), "")
        for outcome, replicas in outcomes.items():
            yield f"    {', '.join(replicas)}: {outcome or 'when it caught up is not known'}"
    if len(row) < len(answers):
        yield f"    seen only by {', '.join(row)}"


def _gaps(replica: str, answer: Any) -> Iterator[str]:
    """Says what is missing from one replica's history, and why."""
    for line in (*text.unhealthy(answer["problem"]), *text.gaps(answer)):
        yield f"({replica}: {line})"
    if answer["left_out"]:
        yield f"({replica} left out {answer['left_out']:,} earlier ones; name a Service)"
    for service, until in answer["forgotten_until"].items():
        yield f"({replica} has {service}'s changes until {text.moment(until)} only in its log)"


def _as_json(row: Row) -> dict[str, Any]:
    first = _first(row)
    shared = {name: value for name, value in first.items() if name not in _OWN_FIELDS}
    own = {replica: {name: each[name] for name in _OWN_FIELDS} for replica, each in row.items()}
    return {"time": first["time"], **shared, "replicas": own}


def merge(answers: Answers) -> Merged:
    rows = _rows(answers)
    since = min(answer["since"] for answer in answers.values())
    earliest = next(answer for answer in answers.values() if answer["since"] == since)
    where = f"{period(earliest)} on {who(list(answers), answers)}"
    lines = [f"Changes {where}:" if rows else f"No change was seen {where}."]
    for replica, answer in answers.items():
        lines += _gaps(replica, answer)
    for row in rows:
        lines += _row_lines(row, answers)
    return Merged(lines, fields={"since": since, "changes": [_as_json(row) for row in rows]})
