"""`fleet diff`: each difference once, with the replicas that have it."""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.query import only_theirs
from endpointsync.tools.fleet.merging import Answers, Merged, group, who


def _difference(row: Any) -> str:
    return " ".join(
        [*(f"+{p}" for p in row["only_ours"]), *(f"-{p}" for p in row["only_controller"])]
    )


def _backend_lines(rows: dict[str, Any], answers: Answers) -> Iterator[str]:
    """`rows` has one backend's difference on each replica that has one."""
    for replicas in group({name: _difference(row) for name, row in rows.items()}).values():
        row = rows[replicas[0]]
        seconds = max(rows[name]["behind_seconds"] or 0 for name in replicas)
        behind = f", up to {text.duration(seconds)} behind" if seconds else ""
        yield f"{row['backend']} ({row['service']}) on {who(replicas, answers)}{behind}"
        for peer in row["only_ours"]:
            yield f"  + {peer}  missing from the controller's list"
        yield from only_theirs(row)


def _verdict(answer: Any) -> str:
    """For a replica that gives no difference."""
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
    facts = {
        replica: {
            f"difference in {row['backend']}": _difference(row) for row in answer["differences"]
        }
        for replica, answer in answers.items()
        if answer["complete"]
    }
    return Merged(lines, facts=facts)
