"""Finds out whether a suspect is dead, and ejects it if so."""

import asyncio
import contextlib
import math
import random
import time
from dataclasses import dataclass, field

from endpointsync.eject.connect import connecting_to, others_are_alive
from endpointsync.eject.recovery import Recovery
from endpointsync.eject.suspects import Suspect
from endpointsync.model import peers
from endpointsync.model.ejection import DEAD, MEANING, ConnectResult
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm

MOST_CASES = 64
MOST_OUT = 128  # more than the 110 pods of a full node
_WITNESSES = 4  # from the suspect's backend, and as many from others
# A case keeps its place while it rests, and that bounds the rate of connects.
_REST_SECONDS = 0.5
_DOUBT_SECONDS = 2
_QUIET_SECONDS = 1.5  # since its last answer, for a pod to count as silent
# A pod that answers while it drops connects has a full listen queue. It can then stall for many
# seconds, on connections whose requests TCP has yet to send again.
_OVERLOAD_SECONDS = 60
_PUSH_SECONDS, _PUSH_LOOKS = 0.01, 50
_REMEMBERED = 4096
_MUTE = DEAD - {ConnectResult.REFUSED}


@dataclass
class _Case:
    report: Suspect | None  # the newest that has not been looked into
    failure: Alarm = field(default_factory=Alarm)
    heard_at: float = -math.inf  # when its pod last answered a request
    drops_connects: bool = False  # in the last examination


class Examiner:
    def __init__(self, plane: Plane, recovery: Recovery) -> None:
        self._plane = plane
        self._snapshot = plane.snapshot
        self._recovery = recovery
        self._cases: dict[str, _Case] = {}
        self._opened = asyncio.Queue[str]()
        self._announcing = asyncio.Lock()
        self._found_alive: set[str] = set()
        self._overloaded_at: dict[str, float] = {}

    def concerns_us(self, report: Suspect) -> bool:
        listed = self._list_of(report.backend)
        is_out = report.peer in self._snapshot.ejected
        return " " in listed and peers.has(listed, report.peer) and not is_out

    def take(self, report: Suspect) -> None:
        if case := self._cases.get(report.peer):
            case.report = report
            if report.failed:
                case.failure.set()
        elif self._has_room(report):
            self._cases[report.peer] = _Case(report)
            self._opened.put_nowait(report.peer)

    def hear(self, peer: str, is_back: bool) -> None:
        if is_back:
            self._recovery.bring_back(peer, "it has answered a request")
        elif case := self._cases.get(peer):
            case.heard_at = time.monotonic()
            if case.drops_connects:
                self._overloaded_at[peer] = case.heard_at

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._follow(await self._opened.get()))

    def _has_room(self, report: Suspect) -> bool:
        """Pods that have only been slow so far must leave room for the others."""
        known_slow = not report.failed and report.peer in self._found_alive
        return len(self._cases) < (MOST_CASES // 2 if known_slow else MOST_CASES)

    def _list_of(self, name: str) -> str:
        backend = self._snapshot.backends.get(name)
        if backend and backend.entry and backend.takes_tcp and name not in self._plane.refused:
            return backend.entry.peers
        return ""

    async def _follow(self, peer: str) -> None:
        case = self._cases[peer]
        while report := case.report:
            case.report = None
            case.failure.clear()
            if not self.concerns_us(report) or len(self._snapshot.ejected) >= MOST_OUT:
                break
            await self._examine(report, case)
            if case.report and len(self._cases) > MOST_CASES // 2:
                break  # it must win its place again, with its next report
        del self._cases[peer]

    async def _examine(self, report: Suspect, case: _Case) -> None:
        with connecting_to(report.peer) as connects:
            first = answer = await connects.insist()
            case.drops_connects = first in _MUTE
            if case.drops_connects:
                self._forget_old_overloads()
            if first in DEAD:
                witnessed = await self._has_witnesses(report, first)
                answer = await connects.insist() if witnessed else ConnectResult.UNKNOWN
        if answer in _MUTE:
            await asyncio.sleep(case.heard_at + _QUIET_SECONDS - time.monotonic())
            if case.drops_connects and report.peer in self._overloaded_at:
                first = answer = ConnectResult.ACCEPTED
        if answer in DEAD:
            names = self._eject(report, answer)
            if answer in _MUTE and any(map(self._plane.enforces, names)):
                await self._release_tries(report.peer, names)
        elif first in DEAD:
            await asyncio.sleep(_DOUBT_SECONDS)
        else:
            if len(self._found_alive) >= _REMEMBERED:
                self._found_alive.clear()
            self._found_alive.add(report.peer)
            # A failure is news about a pod that was only slow, and does not wait.
            await (asyncio.sleep if report.failed else case.failure.sleep)(_REST_SECONDS)

    def _forget_old_overloads(self) -> None:
        since = time.monotonic() - _OVERLOAD_SECONDS
        self._overloaded_at = {p: at for p, at in self._overloaded_at.items() if at > since}

    async def _has_witnesses(self, report: Suspect, answer: ConnectResult) -> bool:
        siblings = self._draw(report.backend, _WITNESSES, report.peer)
        strangers: list[str] = []
        if answer is not ConnectResult.REFUSED:  # a refusal has come through the network
            names = self._snapshot.names
            for name in set(random.sample(names, min(len(names), 4 * _WITNESSES))) - {
                report.backend
            }:
                strangers += self._draw(name, 1, report.peer, *siblings, *strangers)
        if siblings and await others_are_alive(siblings, strangers[:_WITNESSES]):
            return True
        self._recovery.hurry(report.backend)
        logs.info("not ejected, as too few other pods answer", peer=report.peer, cause=answer)
        return False

    def _draw(self, name: str, count: int, *but: str) -> list[str]:
        usable = list(set(self._list_of(name).split()) - {*but, *self._snapshot.ejected})
        return random.sample(usable, min(count, len(usable)))

    async def _release_tries(self, peer: str, names: list[str]) -> None:
        """After the push, or new tries would take their place."""
        for _ in range(_PUSH_LOOKS):
            if self._snapshot.pending.keys().isdisjoint(names):
                break
            await asyncio.sleep(_PUSH_SECONDS)
        async with self._announcing:
            with contextlib.suppress(NginxError):  # they then sit out nginx's time-outs
                await self._plane.channel.announce_lost(peer)

    def _eject(self, report: Suspect, cause: ConnectResult) -> list[str]:
        """Returns the backends that it has left."""
        if not self.concerns_us(report) or len(self._snapshot.ejected) >= MOST_OUT:
            return []
        if names := self._plane.eject(report.peer, cause):
            out_for = self._recovery.admit(report.peer, time.monotonic())
            metrics.EJECTIONS.labels(cause).inc()
            logs.warning(
                "ejected" if any(map(self._plane.enforces, names)) else "would have ejected",
                peer=report.peer,
                backends=names[:10],
                cause=cause,
                detail=MEANING[cause],
                at_least_seconds=out_for,
            )
        return names
