"""Running one command in every sidecar's container."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.commands.fleet.kubectl import Kubectl, complaint
from endpointsync.commands.fleet.replicas import SIDECAR, Replica

_AT_ONCE = 32  # each is a kubectl process on the operator's machine


@dataclass(frozen=True)
class Reply:
    """Has either an answer or a failure."""

    replica: Replica
    answer: Any = None  # a JSON object, or the text of `pause` and `resume`
    failure: str = ""


def _answer(kubectl: Kubectl, replica: Replica, words: list[str], seconds: float) -> Any:
    where = ["-n", replica.namespace, replica.name, "-c", SIDECAR]
    done = kubectl.run(["exec", *where, "--", "endpointsync", *words], seconds)
    if "--json" in words:
        with contextlib.suppress(ValueError):
            # Whatever the exit status: `status` and `doctor` exit 1 to say what their JSON says.
            return json.loads(done.stdout)
    elif done.returncode == 0 and done.stdout.strip():
        return done.stdout.strip()
    if f"invalid choice: '{words[0]}'" in done.stderr:
        raise CommandError(f"its release has no `{words[0]}`; upgrade {replica.image}")
    if "unrecognized arguments: --dry-run" in done.stderr:
        raise CommandError(f"its release has no `pause --dry-run`; upgrade {replica.image}")
    if done.returncode == 0:
        raise CommandError("its answer cannot be read")
    raise CommandError(complaint(done))


def ask_all(
    kubectl: Kubectl, replicas: list[Replica], words: list[str], seconds: float
) -> list[Reply]:
    def ask(replica: Replica) -> Reply:
        if replica.obstacle:
            return Reply(replica, failure=replica.obstacle)
        try:
            return Reply(replica, answer=_answer(kubectl, replica, words, seconds))
        except CommandError as error:
            return Reply(replica, failure=str(error))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(ask, replicas))
