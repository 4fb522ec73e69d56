"""Finds out whether a pod that nginx has reported is dead, and if so ejects it from its backends.

A *peer* is a pod's address and port. A worker reports one as a *suspect* when a request to it has
failed or is still waiting. The work on one suspect is a *case*, and has these steps:

 * The sidecar connects to the suspect. If it accepts, it is alive.
 * The sidecar connects to *control pods*: other pods of the same backend, and pods of other
   backends. If too few answer, the fault may be ours, and nothing is ejected.
 * The sidecar connects to the suspect again, and ejects it if that fails too.

A pod that neither accepts nor refuses a connect may only be overloaded, so it is not ejected if
workers report that it still answers requests.
"""

import asyncio
import contextlib
import math
import random
import time
from dataclasses import dataclass, field

from endpointsync.eject.connect import connecting_to, control_pods_are_alive
from endpointsync.eject.recovery import Recovery
from endpointsync.eject.suspects import Suspect
from endpointsync.model import peers
from endpointsync.model.ejection import DEAD, MEANING, ConnectResult
from endpointsync.nginx.channel import NginxError
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm

# The most suspects that are checked at a time.
MOST_CASES = 64
MOST_OUT = 128  # The most pods that are ejected at a time. A full node has 110.
# The most control pods from the suspect's backend, and the most from other backends.
_CONTROL_PODS = 4
# A pod that was found alive is not checked again for this long. Its case counts towards MOST_CASES
# meanwhile, and that bounds the rate of connects.
_RECHECK_SECONDS = 0.5
# A pod is not checked again for this long if it looked dead at first, but that was not confirmed.
_INCONCLUSIVE_SECONDS = 2
# A pod that drops connects is not ejected until this long after it last answered a request.
_QUIET_SECONDS = 1.5
# A pod that answers requests while it drops connects has a full listen queue. It may then answer
# nothing for many seconds, while TCP waits to send the requests again. So for this long after such
# an answer, it is not ejected for dropping connects.
_OVERLOAD_SECONDS = 60
# How often, and how many times, to check whether an ejection has reached nginx.
_PUSH_SECONDS, _PUSH_LOOKS = 0.01, 50
# The most peers that are remembered as having been found alive.
_REMEMBERED = 4096
_NO_REPLY = DEAD - {ConnectResult.REFUSED}


@dataclass
class _Case:
    report: Suspect | None  # The newest report that has not been checked yet.
    # A report of a failed request sets this, which can cut short the pause before the next check.
    failure: Alarm = field(default_factory=Alarm)
    heard_at: float = -math.inf  # when its pod last answered a request
    drops_connects: bool = False  # Whether the pod dropped our connects in the last check.


class HealthChecker:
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
        """Whether the suspect could be ejected: it is in the sidecar's list for that backend, is
        not the only peer there, and is not ejected already. A list has spaces between its peers."""
        listed = self._list_of(report.backend)
        is_out = report.peer in self._snapshot.ejected
        return " " in listed and peers.has(listed, report.peer) and not is_out

    def take(self, report: Suspect) -> None:
        """Adds a report to its peer's case, or opens a case if there is room for one."""
        if case := self._cases.get(report.peer):
            case.report = report
            if report.failed:
                case.failure.set()
        elif self._has_room(report):
            self._cases[report.peer] = _Case(report)
            self._opened.put_nowait(report.peer)

    def note_answer(self, peer: str, is_back: bool) -> None:
        """Notes that a peer has answered a request. `is_back` means that nginx sent that request
        although the peer was ejected, because no other pod was left."""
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
        """Whether a case may be opened. A pod that was found alive before, and is again only slow,
        gets one only while half the places are free. Otherwise slow pods could crowd out dead
        ones."""
        known_slow = not report.failed and report.peer in self._found_alive
        return len(self._cases) < (MOST_CASES // 2 if known_slow else MOST_CASES)

    def _list_of(self, name: str) -> str:
        """Returns the sidecar's peers for a backend. Returns "" if it has none, if the backend is
        not TCP, or if nginx has refused the list."""
        backend = self._snapshot.backends.get(name)
        is_refused = name in self._plane.pusher.outbox.refused
        if backend and backend.entry and backend.takes_tcp and not is_refused:
            return backend.entry.peers
        return ""

    async def _follow(self, peer: str) -> None:
        """Checks a peer for as long as new reports about it come, and then closes its case."""
        case = self._cases[peer]
        while report := case.report:
            case.report = None
            case.failure.clear()
            if not self.concerns_us(report) or len(self._snapshot.ejected) >= MOST_OUT:
                break
            await self._check(report, case)
            if case.report and len(self._cases) > MOST_CASES // 2:
                break  # Places are scarce, so the peer must compete for one with its next report.
        del self._cases[peer]

    async def _check(self, report: Suspect, case: _Case) -> None:
        with connecting_to(report.peer) as connects:
            first = answer = await connects.with_retry()
            case.drops_connects = first in _NO_REPLY
            if case.drops_connects:
                self._forget_old_overloads()
            if first in DEAD:
                controls_answer = await self._control_pods_answer(report, first)
                answer = await connects.with_retry() if controls_answer else ConnectResult.UNKNOWN
        if answer in _NO_REPLY:
            # If the pod answers a request during this wait, `note_answer` marks it as overloaded.
            await asyncio.sleep(case.heard_at + _QUIET_SECONDS - time.monotonic())
            if case.drops_connects and report.peer in self._overloaded_at:
                first = answer = ConnectResult.ACCEPTED
        if answer in DEAD:
            names = self._eject(report, answer)
            if answer in _NO_REPLY and any(map(self._plane.enforces, names)):
                await self._release_tries(report.peer, names)
        elif first in DEAD:
            await asyncio.sleep(_INCONCLUSIVE_SECONDS)
        else:
            if len(self._found_alive) >= _REMEMBERED:
                self._found_alive.clear()
            self._found_alive.add(report.peer)
            # If the pod was reported only as slow, a failed request is a new fact, and ends the
            # pause at once.
            await (asyncio.sleep if report.failed else case.failure.sleep)(_RECHECK_SECONDS)

    def _forget_old_overloads(self) -> None:
        since = time.monotonic() - _OVERLOAD_SECONDS
        self._overloaded_at = {p: at for p, at in self._overloaded_at.items() if at > since}

    async def _control_pods_answer(self, report: Suspect, answer: ConnectResult) -> bool:
        same_backend_pods = self._draw(report.backend, _CONTROL_PODS, report.peer)
        other_backends_pods: list[str] = []
        # A refusal shows that our network works, so it needs no pods of other backends.
        if answer is not ConnectResult.REFUSED:
            names = self._snapshot.index.names
            for name in set(random.sample(names, min(len(names), 4 * _CONTROL_PODS))) - {
                report.backend
            }:
                other_backends_pods += self._draw(
                    name, 1, report.peer, *same_backend_pods, *other_backends_pods
                )
        if same_backend_pods and await control_pods_are_alive(
            same_backend_pods, other_backends_pods[:_CONTROL_PODS]
        ):
            return True
        self._recovery.end_delays(report.backend)
        logs.info("not ejected, as too few other pods answer", peer=report.peer, cause=answer)
        return False

    def _draw(self, name: str, count: int, *but: str) -> list[str]:
        """Picks up to `count` random peers of a backend, leaving out `but` and the ejected ones."""
        usable = list(set(self._list_of(name).split()) - {*but, *self._snapshot.ejected})
        return random.sample(usable, min(count, len(usable)))

    async def _release_tries(self, peer: str, names: list[str]) -> None:
        """Has nginx give up the requests that still wait on a silent pod, so that it can retry
        them.

        It first waits for the ejection to reach nginx. Otherwise new requests could go to the pod
        just after the old ones were released.
        """
        for _ in range(_PUSH_LOOKS):
            if self._snapshot.unpushed.keys().isdisjoint(names):
                break
            await asyncio.sleep(_PUSH_SECONDS)
        async with self._announcing:
            # If this fails, the requests wait for nginx's own time-outs.
            with contextlib.suppress(NginxError):
                await self._plane.channel.announce_dead_pod(peer)

    def _eject(self, report: Suspect, cause: ConnectResult) -> list[str]:
        """Ejects the suspect. Returns the backends that it was taken out of, which may be none."""
        if not self.concerns_us(report) or len(self._snapshot.ejected) >= MOST_OUT:
            return []
        if names := self._snapshot.eject(report.peer, cause, time.monotonic()):
            out_for = self._recovery.note_ejection(report.peer, time.monotonic())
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
