"""`fleet doctor`: merges the checks of the installation from all ingress-nginx pods (*replicas*).

A *finding* is a check's result, detail and fix. Each is printed once, with the replicas that have
it. The *facts* are what all replicas should say alike, and the caller reports where they do not.
"""

from collections.abc import Iterator
from typing import Any

from endpointsync.tools.fleet.merging import Answers, Facts, Merged, gather, who


def _findings(answer: Any, name: str) -> list[tuple[str, str, str]]:
    """Returns a replica's findings for one name. Several checks may share a name, as those of
    `permissions` do."""
    checks = [check for check in answer["checks"] if check["name"] == name]
    return [(check["result"], check["detail"], check["fix"]) for check in checks]


def _check_lines(name: str, answers: Answers) -> Iterator[str]:
    findings = gather({replica: _findings(answer, name) for replica, answer in answers.items()})
    for (result, detail, fix), replicas in findings.items():
        yield f"{result:<8} {name:<19} {detail}"
        if result != "ok" or len(replicas) < len(answers):
            yield f"{'':<28} on: {who(replicas, answers)}"
        if fix:
            yield f"{'':<28} fix: {fix}"


def _facts(answer: Any, names: list[str]) -> Facts:
    """Returns the worst result under each name. Details are not compared, because they may rightly
    differ between replicas."""
    facts = {}
    for name in names:
        results = [result for result, _, _ in _findings(answer, name)]
        facts[f"check {name}"] = min(results, key=["failed", "warning", "skipped", "ok"].index)
    return facts


def merge(answers: Answers) -> Merged:
    names = gather(
        {replica: [check["name"] for check in each["checks"]] for replica, each in answers.items()}
    )
    lines = [f"Checked {', '.join(answers)}."]
    for name in names:
        lines += _check_lines(name, answers)
    # A check that only some replicas have, as in an upgrade, is no disagreement.
    shared = [name for name, replicas in names.items() if len(replicas) == len(answers)]
    return Merged(
        lines,
        well=all(answer["ok"] for answer in answers.values()),
        facts={replica: _facts(answer, shared) for replica, answer in answers.items()},
    )
