"""Running one command in every sidecar's container."""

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

_AT_ONCE = 32  # each is a kubectl process on the operator's machine


@dataclass(frozen=True)
class Reply:
    """Has either an answer or a failure."""

    replica: Replica
    answer: Any = None  # a JSON object, or the text of `pause` and `resume`
    failure: str = ""


def _answer(
    done: subprocess.CompletedProcess[str], words: list[str], understands: Callable[[Any], bool]
) -> Any:
    if "--json" in words:
        with contextlib.suppress(ValueError):
            # Whatever the exit status: `status` and `doctor` exit 1 to say what their JSON says.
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
    ours = version.full()

    def run(replica: Replica, *arguments: str) -> subprocess.CompletedProcess[str]:
        where = ["-n", replica.namespace, replica.name, "-c", SIDECAR]
        return kubectl.run(["exec", *where, "--", "endpointsync", *arguments], seconds)

    def other_version(replica: Replica) -> str:
        """It may lack a command, or answer in another shape."""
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
