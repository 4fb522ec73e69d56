"""`fleet status`: a row for each replica."""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands.query import comparison
from endpointsync.commands.text import table
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, gather, who

_HEADINGS = ("REPLICA", "VERSION", "MODE", "HELD", "OBSERVED", "LEFT", "HEALTH", "CONTROLLER")


def _controller(planes: dict[str, Any]) -> str:
    compared = {name: comparison(plane) for name, plane in planes.items()}
    if len(set(compared.values())) > 1:
        return "; ".join(f"{name}: {said}" for name, said in compared.items())
    return next(iter(compared.values()), "-")


def _row(replica: str, status: Any) -> list[str]:
    planes = list(status["planes"].values())
    counts = [
        str(sum(plane["backends"][state] for plane in planes)) if planes else "-"
        for state in ("held", "observed", "controller")
    ]
    health = status["problem"] or "ok"
    controller = _controller(status["planes"])
    return [replica, status["version"], status["mode"], *counts, health, controller]


def _ejections(status: Any) -> list[Any]:
    return [each for plane in status["planes"].values() for each in plane["ejected"]]


def _ejection_state(each: Any) -> str:
    return "is out" if each["in_effect"] else "would be out"


def _notes(status: Any) -> Iterator[str]:
    for problem in status["setting_problems"] + status["ignored_variables"]:
        yield f"Ignored setting: {problem}"
    if idle := status["idle_namespaces"]:
        yield f"The allow list has no backend in {', '.join(idle)}"
    for each in _ejections(status):
        where = ", ".join(each["backends"])
        yield f"{each['peer']} of {where} {_ejection_state(each)}: {each['meaning']}"


def _facts(status: Any) -> Facts:
    facts = {
        "version": status["version"],
        "mode": status["mode"],
        "paused": "yes" if status["paused"] else "no",
        "ejection": "on" if status["eject"] else "off",
    }
    for each in _ejections(status):
        facts[f"ejection of {each['peer']}"] = _ejection_state(each)
    return facts


def merge(answers: Answers) -> Merged:
    lines = list(table([_HEADINGS, *(_row(name, each) for name, each in answers.items())]))
    noted = gather({replica: _notes(status) for replica, status in answers.items()})
    lines += [f"{note} ({who(replicas, answers)})" for note, replicas in noted.items()]
    return Merged(
        lines,
        well=all(status["healthy"] for status in answers.values()),
        facts={replica: _facts(status) for replica, status in answers.items()},
    )
