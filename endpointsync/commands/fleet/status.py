"""`fleet status`: a row for each replica."""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands.fleet.merging import Answers, Facts, Merged, table, who

_HEADINGS = ("REPLICA", "VERSION", "MODE", "HELD", "OBSERVED", "LEFT", "CONTROLLER", "HEALTH")


def _controller(planes: list[Any]) -> str:
    if differing := sum(plane["differing"] for plane in planes):
        seconds = max(plane["controller_behind_seconds"] for plane in planes)
        return f"{seconds:.0f} s behind on {differing}"
    compared = sum(plane["backends"]["held"] + plane["backends"]["observed"] for plane in planes)
    return "same lists" if compared else "-"


def _row(replica: str, status: Any) -> list[str]:
    planes = list(status["planes"].values())
    counts = [
        str(sum(plane["backends"][state] for plane in planes)) if planes else "-"
        for state in ("held", "observed", "controller")
    ]
    health = status["problem"] or "ok"
    return [replica, status["version"], status["mode"], *counts, _controller(planes), health]


def _ejections(status: Any) -> list[Any]:
    """Release 0.1.0 has none."""
    return [each for plane in status["planes"].values() for each in plane.get("ejected", ())]


def _ejection_state(each: Any) -> str:
    return "is out" if each["in_effect"] else "would be out"


def _notes(status: Any) -> Iterator[str]:
    for problem in status["setting_problems"]:
        yield f"Ignored setting: {problem}"
    for each in _ejections(status):
        where = ", ".join(each["backends"])
        yield f"{each['peer']} of {where} {_ejection_state(each)}: {each['meaning']}"


def _facts(status: Any) -> Facts:
    facts = {
        "version": status["version"],
        "mode": status["mode"],
        "paused": "yes" if status["paused"] else "no",
        "ejection": "on" if status.get("eject") else "off",
    }
    for each in _ejections(status):
        facts[f"ejection of {each['peer']}"] = _ejection_state(each)
    return facts


def merge(answers: Answers) -> Merged:
    lines = list(table([_HEADINGS, *(_row(name, each) for name, each in answers.items())]))
    noted: dict[str, list[str]] = {}
    for replica, status in answers.items():
        for note in dict.fromkeys(_notes(status)):
            noted.setdefault(note, []).append(replica)
    lines += [f"{note} ({who(replicas, answers)})" for note, replicas in noted.items()]
    return Merged(
        lines,
        well=all(status["healthy"] for status in answers.values()),
        facts={replica: _facts(status) for replica, status in answers.items()},
    )
