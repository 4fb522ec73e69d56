"""`fleet pause` and `fleet resume`: prints what the command has said in each ingress-nginx pod.
Pods that have said the same are listed together."""

from endpointsync.tools.fleet.merging import Answers, Merged, group


def merge(answers: Answers) -> Merged:
    lines = []
    for text, replicas in group(answers).items():
        lines.append(f"{', '.join(replicas)}:")
        lines += [f"  {line}" for line in text.splitlines()]
    return Merged(lines)
