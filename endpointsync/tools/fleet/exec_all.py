"""Runs one `endpointsync` command in the sidecar of every ingress-nginx pod (every *replica*), with
`kubectl exec` and in parallel. A replica that fails does not keep the others from answering."""

import contextlib
import json
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.support import version
from endpointsync.tools.fleet.kubectl import Kubectl, complaint
from endpointsync.tools.fleet.replicas import SIDECAR, Replica

# How many replicas are asked at a time. Each takes a kubectl process on the operator's machine.
_AT_ONCE = 32


@dataclass(frozen=True)
class Reply:
    """The result from one replica: either its answer, or the reason why there is none."""

    replica: Replica
    answer: Any = None  # a JSON object, or the text of `pause` and `resume`
    failure: str = ""


def _answer(
    done: subprocess.CompletedProcess[str], words: list[str], understands: Callable[[Any], bool]
) -> Any:
    """Returns the answer in a command's output, or None if it has none that can be used."""
    if "--json" in words:
        with contextlib.suppress(ValueError):
            # The exit status is ignored, because `status` and `doctor` exit 1 when their JSON
            # reports a problem, and that is still an answer.
            if understands(answer := json.loads(done.stdout)):
                return answer
    elif done.returncode == 0 and done.stdout.strip():
        return done.stdout.strip()
    return None


def ask_all(
    kubectl: Kubectl,
    replicas: list[Replica],
    words: list[str],
    seconds: float,
    understands: Callable[[Any], bool],
) -> list[Reply]:
    """Returns a reply for each replica, in the same order. `words` are the command's arguments,
    `seconds` is the timeout of each kubectl, and `understands` tests whether JSON has a shape that
    can be merged."""
    ours = version.full()

    def run(replica: Replica, *arguments: str) -> subprocess.CompletedProcess[str]:
        where = ["-n", replica.namespace, replica.name, "-c", SIDECAR]
        return kubectl.run(["exec", *where, "--", "endpointsync", *arguments], seconds)

    def other_version(replica: Replica) -> str:
        """Returns a hint to add to a failure if the replica runs another version, since it may then
        lack the command or answer in another shape."""
        with contextlib.suppress(CommandError):
            theirs = run(replica, "--version").stdout.strip()
            if re.fullmatch(r"\d+\.\d\S*", theirs) and theirs != ours:
                return f" (it runs version {theirs}, and this `fleet` is {ours}; use the same)"
        return ""

    def ask(replica: Replica) -> Reply:
        if replica.obstacle:
            return Reply(replica, failure=replica.obstacle)
        try:
            done = run(replica, *words)
        except CommandError as error:
            return Reply(replica, failure=str(error))
        if answer := _answer(done, words, understands):
            return Reply(replica, answer=answer)
        has_answered = done.returncode == 0 or done.stdout.strip()
        failure = "its answer cannot be read" if has_answered else complaint(done)
        return Reply(replica, failure=failure + other_version(replica))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(ask, replicas))
