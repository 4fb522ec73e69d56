"""Brings ejected pods back into nginx's backends.

A pod is ejected when it accepts no TCP connection. This file connects to each such *peer* (a pod's
address and port) once a second, and brings it back as soon as it accepts. A pod that keeps failing
soon after its return stays out for longer.
"""

import asyncio
import time
from typing import NamedTuple

from endpointsync.eject.connect import connecting_to
from endpointsync.model.ejection import ConnectResult
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs

_ROUND_SECONDS = 1
# A pod flaps if it is ejected again this soon after its return. It then stays out for twice as long
# each time.
_FLAP_SECONDS = 60
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 2, 60


class _Return(NamedTuple):
    """When a pod came back, and the least time for which it had been kept out."""

    at: float
    out_for: float


class _Delay(NamedTuple):
    """Until when a flapping pod is not checked, and how long that delay is in all."""

    until: float
    seconds: float


_NO_DELAY = _Delay(0, 0)


class Recovery:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane
        self._snapshot = plane.snapshot
        self._delays: dict[str, _Delay] = {}
        self._returns: dict[str, _Return] = {}

    def note_ejection(self, peer: str, now: float) -> float:
        """Takes a pod that has just been ejected. Returns the least time that it stays out."""
        if peer not in self._returns:
            return 0
        doubled = 2 * self._returns.pop(peer).out_for
        seconds = min(max(doubled, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        self._delays[peer] = _Delay(now + seconds, seconds)
        return seconds

    def end_delays(self, backend: str) -> None:
        """Ends the delays of a backend's flapping pods. It is called when the backend's other pods
        seem to fail too, because a pod that flaps is better than none."""
        for peer, delay in self._delays.items():
            if backend in self._snapshot.ejected_from(peer):
                self._delays[peer] = delay._replace(until=0)

    def bring_back(self, peer: str, why: str) -> None:
        if peer in self._snapshot.ejected:
            out_for = self._delays.get(peer, _NO_DELAY).seconds
            self._returns[peer] = _Return(time.monotonic(), out_for)
            self._end(peer, why)

    async def run(self) -> None:
        while True:
            now = time.monotonic()
            self._returns = {p: r for p, r in self._returns.items() if now - r.at < _FLAP_SECONDS}
            self._end_those_without_effect()
            due = [p for p in self._snapshot.ejected if self._delays.get(p, _NO_DELAY).until <= now]
            await asyncio.gather(asyncio.sleep(_ROUND_SECONDS), *map(self._check, due))

    def _end_those_without_effect(self) -> None:
        """Forgets each ejection that keeps its pod out of no list: the pod is gone, its backends
        cannot spare it, or nginx has refused their entries."""
        refused, snapshot = self._plane.pusher.outbox.refused.keys(), self._snapshot
        for peer in [p for p in snapshot.ejected if refused >= set(snapshot.ejected_from(p))]:
            self._end(peer, "it has left our lists, or they cannot spare it")

    async def _check(self, peer: str) -> None:
        with connecting_to(peer) as connects:
            answer = await connects.once(_ROUND_SECONDS)
        if answer is ConnectResult.ACCEPTED:
            self.bring_back(peer, "it accepts connections")

    def _end(self, peer: str, why: str) -> None:
        seconds = round(time.monotonic() - self._snapshot.ejected[peer].at, 1)
        logs.info("no longer ejected", peer=peer, detail=why, after_seconds=seconds)
        self._delays.pop(peer, None)
        self._snapshot.readmit([peer], time.monotonic())
