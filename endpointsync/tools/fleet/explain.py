"""`fleet explain`: the answer once for each set of replicas that have the same lists."""

from typing import Any

from endpointsync.commands.explain import explain_lines
from endpointsync.tools.fleet.merging import Answers, Facts, Merged, group, who


def _peers(listed: list[str] | None, absent: str = "none") -> str:
    return absent if listed is None else " ".join(sorted(listed)) or "empty"


def _facts(answer: Any) -> Facts:
    facts = {}
    for story in [answer, *answer["also"]]:
        name = story["backend"]
        facts[f"{name}: state"] = " ".join(filter(None, [story["state"], story["reason"]]))
        facts[f"{name}: in use"] = _peers(story["in_use"], "unknown")
        facts[f"{name}: our list"] = _peers(story["our_list"])
        facts[f"{name}: controller's list"] = _peers(story["controller_list"])
        if ejected := [each["peer"] for each in story["ejected"]]:
            facts[f"{name}: ejected"] = _peers(ejected)
    return facts


def merge(answers: Answers) -> Merged:
    facts = {replica: _facts(answer) for replica, answer in answers.items()}
    likeness = {
        replica: (answer["problem"], answer["diagnosis"], frozenset(facts[replica].items()))
        for replica, answer in answers.items()
    }
    lines: list[str] = []
    for replicas in group(likeness).values():
        if lines:
            lines.append("")
        teller = f", as {replicas[0]} tells it" if len(replicas) > 1 else ""
        lines.append(f"On {who(replicas, answers)}{teller}:")
        lines += [f"  {line}" for line in explain_lines(answers[replicas[0]])]
    return Merged(lines, facts=facts)
