"""`fleet status`: prints a table with a row for each ingress-nginx pod (each *replica*).

A row counts the backends of both *planes*, nginx's http and stream subsystems. A backend is HELD if
nginx uses the sidecar's list of pods, OBSERVED if that list is only measured, and LEFT if the
sidecar leaves it to the ingress controller. Notes on settings and on *ejected* pods, which accept
no connection, follow the table. The *facts* are what all replicas should say alike, and the caller
reports where they do not.
"""

from collections.abc import Iterator
from typing import Any

from endpointsync.api.pace import SLOW_SECONDS, Pace
from endpointsync.commands import text
from endpointsync.commands.status import (
    comparison,
    health,
    idle_namespaces,
    is_well,
    setting,
    unloaded,
)
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, gather, who

_HEADINGS = ("REPLICA", "VERSION", "MODE", "HELD", "OBSERVED", "LEFT", "HEALTH", "CONTROLLER")
# These settings are not compared between replicas. MODE and EJECT have facts of their own, with the
# value that is in effect. The others are locations, which may rightly differ.
_NOT_COMPARED = {
    f"ENDPOINTSYNC_{name}"
    for name in ("MODE", "EJECT", "ZONE", "HEALTH_ADDR", "NGINX_URL", "LUA_DIR", "CONFIG_DIR")
}


def _controller(status: Any) -> str:
    compared = {name: comparison(each) for name, each in status["planes"].items()}
    if len(set(compared.values())) > 1:
        return "; ".join(f"{name}: {said}" for name, said in compared.items())
    return next(iter(compared.values()), "-")


def _row(replica: str, status: Any) -> list[str]:
    planes = list(status["planes"].values())
    counts = [
        str(sum(plane["backends"][state] for plane in planes)) if planes else "-"
        for state in ("held", "observed", "controller")
    ]
    controller = "; ".join(filter(None, [_controller(status), unloaded(status)]))
    return [replica, status["version"], status["mode"], *counts, health(status), controller]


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
    facts: dict[str, str | None] = {
        "version": status["version"],
        "mode": status["mode"],
        "paused": "yes" if status["paused"] else "no",
        "ejection": "on" if status["eject"] else "off",
    }
    settings = (each for each in status["settings"] if each["name"] not in _NOT_COMPARED)
    facts |= {each["name"]: str(each["value"]) for each in settings}
    paces = [plane.get("controller_pace") for plane in status["planes"].values()]
    facts["controller is stuck"] = "yes" if Pace.STUCK in paces else "no" if any(paces) else None
    # The controllers do not reload at the same moment, so only an edit that has waited for a while
    # is compared.
    if (rule := status["unloaded_rule"]) and rule["age_seconds"] >= SLOW_SECONDS:
        facts["oldest edit since the last reload"] = rule["object"]
    for each in _ejections(status):
        facts[f"ejection of {each['peer']}"] = _ejection_state(each)
    return facts


def merge(answers: Answers) -> Merged:
    lines = list(text.table([_HEADINGS, *(_row(name, each) for name, each in answers.items())]))
    noted = gather({replica: _notes(status) for replica, status in answers.items()})
    lines += [f"{note} ({who(replicas, answers)})" for note, replicas in noted.items()]
    return Merged(
        lines,
        well=all(map(is_well, answers.values())),
        facts={replica: _facts(status) for replica, status in answers.items()},
    )
