"""Types and helpers for merging the answers that `fleet` gets from the ingress-nginx pods (the
*replicas*). Each command has a `merge` function, which takes `Answers` and returns `Merged`."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

# Each replica's answer, by the name of its pod. There is always at least one.
Answers = dict[str, Any]
# What one replica says on each topic on which all should agree, such as the mode. A value is None
# if the replica's version is too old to report it.
Facts = Mapping[str, str | None]
_Value = TypeVar("_Value", bound=Hashable)


@dataclass(frozen=True)
class Merged:
    """One command's answers, put together."""

    lines: list[str]
    # False if an answer reports a problem, such as a failed check. `fleet` then exits 1.
    well: bool = True
    facts: Mapping[str, Facts] = field(default_factory=dict)  # by replica
    fields: dict[str, Any] = field(default_factory=dict)  # for the top level of the JSON


def gather(values: Mapping[str, Iterable[_Value]]) -> dict[_Value, list[str]]:
    """Takes the values of each replica, and returns the replicas that have each value."""
    groups: dict[_Value, list[str]] = {}
    for replica, own in values.items():
        for value in dict.fromkeys(own):
            groups.setdefault(value, []).append(replica)
    return groups


def group(values: Mapping[str, _Value]) -> dict[_Value, list[str]]:
    """Like `gather`, where each replica has exactly one value."""
    return gather({replica: [value] for replica, value in values.items()})


def who(replicas: list[str], answers: Answers) -> str:
    if len(replicas) == len(answers) > 1:
        return f"all {len(replicas)} that answered"
    return ", ".join(replicas)


def disagreements(facts: Mapping[str, Facts]) -> dict[str, dict[str, list[str]]]:
    """Returns each topic on which the replicas differ, with the replicas that give each value.

    A replica that lacks the topic counts as saying "none". One whose value is None is left out.
    """
    found = {}
    for topic in dict.fromkeys(topic for each in facts.values() for topic in each):
        said = {replica: each.get(topic, "none") for replica, each in facts.items()}
        groups = group({replica: value for replica, value in said.items() if value is not None})
        if len(groups) > 1:
            found[topic] = groups
    return found
