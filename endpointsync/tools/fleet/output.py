"""Turns the replies of the ingress-nginx pods (the *replicas*) into the output of `fleet`.

The output has three parts: the merged answers, the topics on which the replicas disagree, and the
replicas that gave no answer.
"""

from collections.abc import Callable, Iterator
from typing import Any

from endpointsync.tools.fleet import backends, diff, doctor, explain, history, pause, report, status
from endpointsync.tools.fleet.exec_all import Reply
from endpointsync.tools.fleet.merging import Answers, Merged, disagreements

_MERGES: dict[str, Callable[[Answers], Merged]] = {
    "status": status.merge,
    "doctor": doctor.merge,
    "diff": diff.merge,
    "backends": backends.merge,
    "explain": explain.merge,
    "history": history.merge,
    "report": report.merge,
    "pause": pause.merge,
    "resume": pause.merge,
}


def understands(command: str, answer: Any) -> bool:
    """Whether an answer has a shape that the command can merge. It tries to merge the answer alone,
    so that an odd one, as from another version, fails only its own replica."""
    try:
        _MERGES[command]({"": answer})
    except (LookupError, TypeError, ValueError, AttributeError):
        return False
    return True


def _disagreement_lines(found: dict[str, dict[str, list[str]]]) -> Iterator[str]:
    yield "The replicas disagree:"
    for topic, groups in found.items():
        yield f"  {topic}"
        for value, replicas in groups.items():
            yield f"    {value}: {', '.join(replicas)}"


def _failure_lines(failures: dict[str, str], asked: int) -> Iterator[str]:
    yield f"Failed on {len(failures)} of {asked} replicas:"
    for replica, why in failures.items():
        yield f"  {replica}: {why}"


def summarise(command: str, replies: list[Reply]) -> tuple[dict[str, Any], list[str]]:
    """Returns the result as a JSON document, and as lines of text."""
    answers = {reply.replica.name: reply.answer for reply in replies if not reply.failure}
    failures = {reply.replica.name: reply.failure for reply in replies if reply.failure}
    merged = _MERGES[command](answers) if answers else Merged([])

    found = disagreements(merged.facts)
    # Two different builds can report the same version, so the images are compared too.
    if command == "status":
        replicas = [reply.replica for reply in replies if reply.replica.name in answers]
        found |= disagreements({each.name: {"image": each.image} for each in replicas})

    paragraphs = [merged.lines] if answers else []
    if found:
        paragraphs.append(list(_disagreement_lines(found)))
    if failures:
        paragraphs.append(list(_failure_lines(failures, len(replies))))
    lines = paragraphs[0] + [line for each in paragraphs[1:] for line in ("", *each)]
    document = {
        "ok": merged.well and not found and not failures,
        **merged.fields,
        "disagreements": found,
        "failures": failures,
        "replicas": answers,
    }
    return document, lines
