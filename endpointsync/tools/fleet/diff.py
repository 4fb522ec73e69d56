"""`fleet diff`: merges the answers to `diff` from all ingress-nginx pods (*replicas*).

Each answer has a row for each backend whose pods in the sidecar's list ("ours") differ from those
in the ingress controller's. This prints each difference once, with the replicas that have it. The
*facts* are what all replicas should say alike, and the caller reports where they do not.

A ready pod is *withheld* until nginx has loaded a changed Ingress, ConfigMap or Service, and
*ejected* while it accepts no connection.
"""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.diff import difference_lines
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, group, who


def _difference(row: Any) -> str:
    return " ".join(
        [*(f"+{p}" for p in row["only_ours"]), *(f"-{p}" for p in row["only_controller"])]
    )


def _withheld(row: Any) -> str | None:
    """Says which pods are withheld for which change. Returns None if the replica's version is too
    old to report that."""
    if "withheld" not in row:
        return None
    found = row["withheld"]
    return f"{' '.join(found['pods']) or 'no pod'} for {found['change']}" if found else "none"


def _facts(answer: Any) -> Facts:
    facts: dict[str, str | None] = {}
    for row in answer["differences"]:
        facts[f"difference in {row['backend']}"] = _difference(row)
        facts[f"withheld in {row['backend']}"] = _withheld(row)
    return facts


def _likeness(row: Any) -> tuple[object, ...]:
    """Returns a key that is equal for rows which can be printed as one. `in_effect` changes the
    text only for ejected or withheld pods, so it counts only then."""
    is_acted_on = row["in_effect"] and bool(row["ejected"] or row.get("withheld"))
    return _difference(row), _withheld(row), frozenset(row["ejected"]), is_acted_on


def _backend_lines(rows: dict[str, Any], answers: Answers) -> Iterator[str]:
    """Prints one backend's differences. `rows` has its row from each replica that has one."""
    for replicas in group({name: _likeness(row) for name, row in rows.items()}).values():
        row = rows[replicas[0]]
        seconds = max(rows[name]["behind_seconds"] or 0 for name in replicas)
        behind = f", up to {text.duration(seconds)} behind" if seconds else ""
        yield f"{row['backend']} ({row['service']}) on {who(replicas, answers)}{behind}"
        yield from difference_lines(row)


def _verdict(answer: Any) -> str:
    """Says what it means that a replica has reported no difference."""
    if not answer["complete"]:
        return "Whether a list differs from the controller's is not known"
    if answer["compared"] == 0:
        return "There is no list to compare"
    return "No list differs from the controller's"


def merge(answers: Answers) -> Merged:
    lines = []
    by_backend: dict[str, dict[str, Any]] = {}
    for replica, answer in answers.items():
        lines += [f"{replica}: {line}" for line in text.unhealthy(answer["problem"])]
        for row in answer["differences"]:
            by_backend.setdefault(row["backend"], {})[replica] = row
    for backend in sorted(by_backend):
        lines += _backend_lines(by_backend[backend], answers)
    verdicts = {name: _verdict(each) for name, each in answers.items() if not each["differences"]}
    for verdict, replicas in group(verdicts).items():
        lines.append(f"{verdict} on {who(replicas, answers)}.")
    facts = {replica: _facts(answer) for replica, answer in answers.items() if answer["complete"]}
    return Merged(lines, facts=facts)
