"""`fleet diff`: each difference once, with the replicas that have it."""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands.fleet.merging import Answers, Merged, group, who


def _difference(row: Any) -> str:
    return " ".join(
        [*(f"+{p}" for p in row["only_ours"]), *(f"-{p}" for p in row["only_controller"])]
    )


def _backend_lines(rows: dict[str, Any], answers: Answers) -> Iterator[str]:
    """`rows` has one backend's difference on each replica that has one."""
    for replicas in group({name: _difference(row) for name, row in rows.items()}).values():
        row = rows[replicas[0]]
        seconds = max(rows[name]["behind_seconds"] or 0 for name in replicas)
        behind = f", up to {seconds:.1f} s behind" if seconds else ""
        yield f"{row['backend']} ({row['service']}) on {who(replicas, answers)}{behind}"
        for peer in row["only_ours"]:
            yield f"  + {peer}  missing from the controller's list"
        for peer in row["only_controller"]:
            yield f"  - {peer}  still in the controller's list"


def merge(answers: Answers) -> Merged:
    lines = []
    by_backend: dict[str, dict[str, Any]] = {}
    for replica, answer in answers.items():
        if answer["problem"]:
            lines.append(f"{replica} is not healthy, so may show too little: {answer['problem']}")
        for row in answer["differences"]:
            by_backend.setdefault(row["backend"], {})[replica] = row
    for backend in sorted(by_backend):
        lines += _backend_lines(by_backend[backend], answers)
    if not by_backend:
        lines.append(f"No list differs from the controller's on {who(list(answers), answers)}.")
    facts = {
        replica: {
            f"difference in {row['backend']}": _difference(row) for row in answer["differences"]
        }
        for replica, answer in answers.items()
    }
    return Merged(lines, facts=facts)
