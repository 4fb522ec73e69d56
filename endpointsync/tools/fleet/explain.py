"""`fleet explain`: merges the answers to `explain` from all ingress-nginx pods (*replicas*).

Replicas that give the same answer form a group, and the answer is printed once for each group. An
answer describes one backend (an *explanation*), and has the explanations of further backends under
`also`. Each field of an explanation becomes a *fact*, which all replicas should give alike, and the
caller reports those that differ. Every field is compared unless it is named below, so a new field
needs no edit here.
"""

import json
from typing import Any

from endpointsync.commands.explain import explain_lines
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, group, who

# These fields differ even between replicas that agree, so they are ignored at any depth. So is each
# field whose name ends in _seconds.
_OWN_FIELDS = frozenset({"generations", "since", "last", "tries"})
# These fields only put other fields into words.
_WORDING = frozenset({"meaning", "advice"})
# These fields belong to the whole answer, although they stand beside those of its first
# explanation.
_OF_THE_ANSWER = frozenset({"also", "left_out", "problem"})
_TITLES = {"controller_list": "controller's list"}


def _is_compared(field: str) -> bool:
    return not (field in _OWN_FIELDS or field in _WORDING or field.endswith("_seconds"))


def _said(value: Any) -> str:
    """Turns a field's value into text to compare. Lists are sorted, so their order does not
    count."""
    if isinstance(value, dict):
        parts = (f"{name}={_said(value[name])}" for name in sorted(filter(_is_compared, value)))
        return f"({', '.join(parts)})"
    if isinstance(value, list):
        return " ".join(sorted(map(_said, value))) or "empty"
    if isinstance(value, str):
        return value or "none"
    return "none" if value is None else json.dumps(value)


def _facts(answer: Any, fields: list[str]) -> Facts:
    """Returns one replica's facts. A field that its version lacks is None, which does not count as
    a disagreement."""
    facts: dict[str, str | None] = {name: _said(answer[name]) for name in ("problem", "left_out")}
    for explanation in [answer, *answer["also"]]:
        for field in fields:
            topic = f"{explanation['backend']}: {_TITLES.get(field, field.replace('_', ' '))}"
            facts[topic] = _said(explanation[field]) if field in explanation else None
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
