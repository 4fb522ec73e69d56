"""What the commands' merges have in common."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Answers = dict[str, Any]  # by the replica's name; never empty
# What all replicas should say alike, by topic. None is for a replica that is too old to know.
Facts = Mapping[str, str | None]
_Value = TypeVar("_Value", bound=Hashable)


@dataclass(frozen=True)
class Merged:
    """One command's answers, put together."""

    lines: list[str]
    well: bool = True  # false if an answer is itself bad news
    facts: Mapping[str, Facts] = field(default_factory=dict)  # by replica
    fields: dict[str, Any] = field(default_factory=dict)  # for the top level of the JSON


def gather(values: Mapping[str, Iterable[_Value]]) -> dict[_Value, list[str]]:
    """The replicas that have each value, where a replica has any number of them."""
    groups: dict[_Value, list[str]] = {}
    for replica, own in values.items():
        for value in dict.fromkeys(own):
            groups.setdefault(value, []).append(replica)
    return groups


def group(values: Mapping[str, _Value]) -> dict[_Value, list[str]]:
    """The replicas that have each value, where a replica has one."""
    return gather({replica: [value] for replica, value in values.items()})


def who(replicas: list[str], answers: Answers) -> str:
    if len(replicas) == len(answers) > 1:
        return f"all {len(replicas)} that answered"
    return ", ".join(replicas)


def disagreements(facts: Mapping[str, Facts]) -> dict[str, dict[str, list[str]]]:
    """For each topic that has several values, the replicas with each value."""
    found = {}
    for topic in dict.fromkeys(topic for each in facts.values() for topic in each):
        said = {replica: each.get(topic, "none") for replica, each in facts.items()}
        groups = group({replica: value for replica, value in said.items() if value is not None})
        if len(groups) > 1:
            found[topic] = groups
    return found
