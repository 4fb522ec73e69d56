"""Starts and stops ejection for one *plane*: nginx's HTTP subsystem, or its stream subsystem.

To eject a pod is to take it out of nginx's backends because it accepts no TCP connection, although
Kubernetes still calls it ready. nginx's workers report suspect pods to a Unix socket. The
HealthChecker connects to each and ejects the dead ones, and Recovery brings them back.

Invariants:
 * The sidecar connects only to pods in its own address lists, and only after a report or while a
   pod is ejected.
 * A pod is ejected only if it has failed both before and after other pods were seen alive.
 * `snapshot.ejected` is the only record of which pods are ejected. Any change of role empties it,
   so that a decision from shadow mode, for example, never reaches nginx.
"""

import asyncio
import enum
import time
from collections.abc import Callable
from pathlib import Path

from endpointsync.eject import suspects
from endpointsync.eject.health_checker import HealthChecker
from endpointsync.eject.recovery import Recovery
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs
from endpointsync.support.timing import Alarm

_RETRY_SECONDS = 10


class Role(enum.Enum):
    """What the ejector should be doing. An *entry* is the sidecar's pod list for one backend."""

    OFF = "nothing is watched"
    SHADOW = "all is done as usual, but nginx does not use our entries"
    ENFORCE = "ejections reach nginx"


class Ejector:
    def __init__(self, plane: Plane, lua_dir: Path, role: Callable[[], Role]) -> None:
        self.error = ""
        self._plane = plane
        self._socket_path = lua_dir / f"suspects-{plane.name}"
        self._wanted_role = role
        self._role = Role.OFF
        self._role_changed = Alarm()

    def review(self) -> None:
        """Asks which role is wanted, and switches to it. Call it whenever that may have changed."""
        role = self._wanted_role()
        if role is not self._role:
            self._role = role
            self._end_ejections()
            self._role_changed.set()

    async def run(self) -> None:
        while True:
            self.error = ""
            self._role_changed.clear()
            if self._role is Role.OFF:
                await self._role_changed.wait()
                continue
            try:
                await self._work_until_the_role_changes()
            except* OSError as errors:
                self.error = f"cannot watch for dead pods: {errors.exceptions[0]}"
                logs.warning("nothing is ejected", plane=self._plane.name, error=self.error)
            finally:
                if not self._role_changed.is_set():
                    # Recovery has stopped too, so nothing would bring the ejected pods back.
                    self._end_ejections()
            if self.error:
                await self._role_changed.sleep(_RETRY_SECONDS)

    def _end_ejections(self) -> None:
        if out := list(self._plane.snapshot.ejected):
            logs.info("every ejection has ended", plane=self._plane.name, peers=out)
        self._plane.snapshot.allow_ejections(self._role is not Role.OFF, time.monotonic())

    async def _work_until_the_role_changes(self) -> None:
        recovery = Recovery(self._plane)
        health_checker = HealthChecker(self._plane, recovery)
        stream_filter = suspects.StreamFilter(health_checker.take)

        def take(report: suspects.Suspect) -> None:
            if not health_checker.concerns_us(report):
                return
            # For TCP, workers report every pod that they try. The filter passes on only those to
            # which a connect hangs.
            if self._plane.snapshot.stream and not report.failed:
                stream_filter.take(report)
            else:
                health_checker.take(report)

        with suspects.listen(self._socket_path, take, health_checker.note_answer):
            async with asyncio.TaskGroup() as group:
                jobs = [
                    group.create_task(each.run())
                    for each in (recovery, health_checker, stream_filter)
                ]
                await self._role_changed.wait()
                for job in jobs:
                    job.cancel()
