"""`fleet doctor`: each check once, and each of its findings with the replicas that have it."""

from collections.abc import Iterator

from endpointsync.commands.fleet.merging import Answers, Merged, group, who


def _check_lines(name: str, answers: Answers) -> Iterator[str]:
    findings = {
        replica: (check["result"], check["detail"], check["fix"])
        for replica, answer in answers.items()
        for check in answer["checks"]
        if check["name"] == name
    }
    for (result, detail, fix), replicas in group(findings).items():
        yield f"{result:<8} {name:<19} {detail}"
        if result != "ok" or len(replicas) < len(answers):
            yield f"{'':<28} on: {who(replicas, answers)}"
        if fix:
            yield f"{'':<28} fix: {fix}"


def merge(answers: Answers) -> Merged:
    results = {
        replica: {check["name"]: check["result"] for check in answer["checks"]}
        for replica, answer in answers.items()
    }
    names = dict.fromkeys(name for each in results.values() for name in each)
    lines = [f"Checked {', '.join(answers)}."]
    for name in names:
        lines += _check_lines(name, answers)
    # A check that only some replicas have, as in an upgrade, is no disagreement.
    shared = [name for name in names if all(name in each for each in results.values())]
    return Merged(
        lines,
        well=all(answer["ok"] for answer in answers.values()),
        facts={
            replica: {f"check {name}": each[name] for name in shared}
            for replica, each in results.items()
        },
    )
