"""Asks the sidecars of the other ingress-nginx replicas to confirm a call of /wait?replicas=all.

This runs once the pod's address is in or out on this replica. It calls /wait on each other replica
without `replicas=all`, so that replica answers only for itself and passes the call on to nobody.
"""

import asyncio
import os
import time
from typing import NamedTuple

import aiohttp
import orjson

from endpointsync.api.wait.query import Query, WaitError
from endpointsync.api.wait.replicas import ReplicaFinder, Replicas
from endpointsync.config.local import Address
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support import logs

# The limit for all callers together. Further calls to replicas wait for a free connection.
_MOST_CONNECTIONS = 512
_MOST_BYTES = 16 * 1024
# How long after the caller's timeout a replica's answer may still arrive.
_GRACE_SECONDS = 2
_RETRY_SECONDS = 0.5
# The kinds of traffic that a pod may still get although it is out: requests that have no ready pod
# left to try, and its sticky sessions.
_KINDS = ("last-resort", "sticky")
_PROBLEMS = {
    404: "does not know the backend",
    429: "has too many callers",
    503: "knows no backends; its mode may be off",
    504: "has not confirmed it in time",
}


class ReplicaReply(NamedTuple):
    """What one replica has answered. If `problem` is empty, it has confirmed."""

    # Any caller sees this, so it is a fixed text. The replica's own may name pods and backends.
    problem: str = ""
    # Only callers on loopback and the log get this.
    detail: str = ""
    remaining: frozenset[str] = frozenset()
    is_final: bool = True  # asking again would not help


_NOT_ASKED = ReplicaReply("has not been asked", "it has only just appeared", is_final=False)


class Confirmed(NamedTuple):
    replicas: Replicas
    remaining: frozenset[str]


async def _get(replica: Address, parameters: dict[str, str]) -> tuple[int, bytes]:
    """Calls /wait on a replica, and reads at most _MOST_BYTES of its answer. It uses no proxy and
    follows no redirect, so the call goes to that replica and nowhere else."""
    async with (
        aiohttp.ClientSession(auto_decompress=False, timeout=aiohttp.ClientTimeout()) as session,
        session.get(f"http://{replica}/wait", params=parameters, allow_redirects=False) as response,
    ):
        body = b""
        while chunk := await response.content.read(_MOST_BYTES - len(body)):
            body += chunk
        return response.status, body


def _understand(query: Query, status: int, body: bytes) -> ReplicaReply:
    """Interprets a replica's answer. A 200 counts only if it repeats the address and the state,
    because another program may be listening on that port."""
    try:
        document = orjson.loads(body)
        if status != 200:
            problem = _PROBLEMS.get(status, f"has answered with status {status}")
            return ReplicaReply(problem, str(document["error"])[:300], is_final=status != 429)
        if (document["address"], document["state"]) == (query.address, query.state):
            said = document.get("remaining_traffic", ())
            return ReplicaReply(remaining=frozenset(kind for kind in _KINDS if kind in said))
    except (ValueError, KeyError, TypeError):
        pass
    return ReplicaReply("does not answer as a sidecar would", f"status {status}")


def _failure(
    query: Query, names: dict[Address, str], failed: dict[Address, ReplicaReply], is_local: bool
) -> WaitError:
    rows, sentences = [], []
    for replica, answer in failed.items():
        public = {"replica": names[replica], "problem": answer.problem}
        private = {"at": str(replica), "detail": answer.detail}
        logs.info("a replica has not confirmed a wait", address=query.address, **public, **private)
        rows.append(public | private if is_local else public)
        sentence = f"{names[replica]} {answer.problem}"
        sentences.append(f"{sentence} ({replica}: {answer.detail})" if is_local else sentence)
    total = len(names) + 1
    message = f"{query.address} is {query.state} on {total - len(failed)} of {total} replicas"
    return WaitError(504, f"{message}: {'; '.join(sentences)}", replicas=total, unconfirmed=rows)


class OtherReplicas:
    """Asks again until each replica has confirmed, has refused for good, or has gone."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._finder = ReplicaFinder(sidecar)
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)

    async def wait(self, query: Query, deadline: float, is_local: bool) -> Confirmed:
        """Returns once every other replica has confirmed. Raises WaitError otherwise.

        The replicas are looked up again after each round of calls, so a new one is asked too, and
        one that has gone no longer counts.
        """
        answers: dict[Address, ReplicaReply] = {}
        replicas = self._finder.find()
        while True:
            due = [r for r in replicas.others if r not in answers or not answers[r].is_final]
            asked = await asyncio.gather(*(self._ask(each, query, deadline) for each in due))
            answers.update(zip(due, asked, strict=True))
            replicas = self._finder.find()
            present = {r: answers.get(r, _NOT_ASKED) for r in replicas.others}
            failed = {replica: answer for replica, answer in present.items() if answer.problem}
            if not failed:
                remaining = (kind for answer in present.values() for kind in answer.remaining)
                return Confirmed(replicas, frozenset(remaining))
            left = deadline - time.monotonic()
            if left <= 0 or all(answer.is_final for answer in failed.values()):
                raise _failure(query, replicas.others, failed, is_local)
            await asyncio.sleep(min(left, _RETRY_SECONDS))
            replicas = self._finder.find()

    async def _ask(self, replica: Address, query: Query, deadline: float) -> ReplicaReply:
        # This replica has already accepted the address. By the time another one looks, the pod may
        # be gone from its slices, and without `known` that replica would refuse the address as
        # unknown.
        parameters = {"address": query.address, "state": query.state, "known": "true"}
        if query.backend is not None:
            parameters["backend"] = query.backend
        longest = max(0, deadline - time.monotonic()) + _GRACE_SECONDS
        try:
            async with asyncio.timeout(longest), self._connections:
                parameters["timeout"] = f"{max(0, deadline - time.monotonic()):.3f}"
                status, body = await _get(replica, parameters)
        except OSError as error:
            detail = os.strerror(error.errno) if error.errno else "timed out"
            return ReplicaReply("does not answer", detail, is_final=False)
        except aiohttp.ClientError as error:
            return ReplicaReply("does not answer", type(error).__name__, is_final=False)
        return _understand(query, status, body)
