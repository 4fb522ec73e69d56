"""`fleet explain`: the answer once for each set of replicas that give the same one.

Every field of an answer is compared, unless it is named here. So a new field needs no edit here.
"""

import json
from typing import Any

from endpointsync.commands.explain import explain_lines
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, group, who

# These differ between replicas that agree, at any depth. So does each field that ends in _seconds.
_OWN_FIELDS = frozenset({"generations", "since", "last", "tries"})
_WORDING = frozenset({"meaning", "advice"})  # these only put other fields into words
_OF_THE_ANSWER = frozenset({"also", "left_out", "problem"})  # and not of its first backend
_TITLES = {"controller_list": "controller's list"}


def _is_compared(field: str) -> bool:
    return not (field in _OWN_FIELDS or field in _WORDING or field.endswith("_seconds"))


def _said(value: Any) -> str:
    """A field's value as a text, in which the order of a list plays no part."""
    if isinstance(value, dict):
        parts = (f"{name}={_said(value[name])}" for name in sorted(filter(_is_compared, value)))
        return f"({', '.join(parts)})"
    if isinstance(value, list):
        return " ".join(sorted(map(_said, value))) or "empty"
    if isinstance(value, str):
        return value or "none"
    return "none" if value is None else json.dumps(value)


def _facts(answer: Any, fields: list[str]) -> Facts:
    facts: dict[str, str | None] = {name: _said(answer[name]) for name in ("problem", "left_out")}
    for story in [answer, *answer["also"]]:
        for field in fields:
            topic = f"{story['backend']}: {_TITLES.get(field, field.replace('_', ' '))}"
            facts[topic] = _said(story[field]) if field in story else None
    return facts


def merge(answers: Answers) -> Merged:
    every_field = dict.fromkeys(field for answer in answers.values() for field in answer)
    fields = [each for each in every_field if _is_compared(each) and each not in _OF_THE_ANSWER]
    facts = {replica: _facts(answer, fields) for replica, answer in answers.items()}
    likeness = {replica: frozenset(each.items()) for replica, each in facts.items()}
    lines: list[str] = []
    for replicas in group(likeness).values():
        if lines:
            lines.append("")
        teller = f", as {replicas[0]} tells it" if len(replicas) > 1 else ""
        lines.append(f"On {who(replicas, answers)}{teller}:")
        lines += [f"  {line}" for line in explain_lines(answers[replicas[0]])]
    return Merged(lines, facts=facts)
