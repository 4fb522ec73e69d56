"""`fleet status`: a row for each replica."""

from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.query import comparison, idle_namespaces, setting
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, gather, who

_HEADINGS = ("REPLICA", "VERSION", "MODE", "HELD", "OBSERVED", "LEFT", "HEALTH", "CONTROLLER")


def _controller(status: Any) -> str:
    rules = {"http": status["unloaded_rule"]}
    compared = {name: comparison(each, rules.get(name)) for name, each in status["planes"].items()}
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
    controller = _controller(status)
    return [replica, status["version"], status["mode"], *counts, health, controller]


def _ejections(status: Any) -> list[Any]:
    return [each for plane in status["planes"].values() for each in plane["ejected"]]


def _ejection_state(each: Any) -> str:
    return "is out" if each["in_effect"] else "would be out"


def _notes(status: Any) -> Iterator[str]:
    for problem in status["setting_problems"] + status["ignored_variables"]:
        yield f"Ignored setting: {problem}"
    for each in status["settings"]:
        if each["source"] == "ConfigMap":
            yield setting(each)
    if status["idle_namespaces"]:
        yield f"The allow list has {idle_namespaces(status)}"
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
    if (rule := status["unloaded_rule"]) and rule["age_seconds"] >= text.STUCK_SECONDS:
        facts["oldest rule that nginx has not loaded"] = rule["object"]
    for each in _ejections(status):
        facts[f"ejection of {each['peer']}"] = _ejection_state(each)
    return facts


def merge(answers: Answers) -> Merged:
    lines = list(text.table([_HEADINGS, *(_row(name, each) for name, each in answers.items())]))
    noted = gather({replica: _notes(status) for replica, status in answers.items()})
    lines += [f"{note} ({who(replicas, answers)})" for note, replicas in noted.items()]
    return Merged(
        lines,
        well=all(status["healthy"] for status in answers.values()),
        facts={replica: _facts(status) for replica, status in answers.items()},
    )
