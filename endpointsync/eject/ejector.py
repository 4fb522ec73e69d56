"""Runs the ejection of one plane for as long as it is wanted.

Invariants:
 * We connect only to peers in a list of ours, and only after a report or while a pod is out.
 * A pod is ejected only if it has failed both before and after others were seen alive.
 * `snapshot.ejected` is the one record of who is out. Any change of role empties it.
"""

import asyncio
import enum
from collections.abc import Callable
from pathlib import Path

from endpointsync.eject import suspects
from endpointsync.eject.examiner import Examiner
from endpointsync.eject.recovery import Recovery
from endpointsync.nginx.plane import Plane
from endpointsync.support import logs
from endpointsync.support.timing import Alarm

_RETRY_SECONDS = 10


class Role(enum.Enum):
    OFF = "nothing is watched"
    SHADOW = "all is done as usual, but nginx does not use our entries"
    ENFORCE = "ejections reach nginx"


class Ejector:
    def __init__(self, plane: Plane, lua_dir: Path, role: Callable[[], Role]) -> None:
        self.error = ""
        self._plane = plane
        self._mailbox = lua_dir / f"suspects-{plane.name}"
        self._wanted_role = role
        self._role = Role.OFF
        self._role_changed = Alarm()

    def review(self) -> None:
        """Call it whenever the role may have changed."""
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
                    self._end_ejections()  # nothing would bring them back
            if self.error:
                await self._role_changed.sleep(_RETRY_SECONDS)

    def _end_ejections(self) -> None:
        if out := list(self._plane.snapshot.ejected):
            logs.info("every ejection has ended", plane=self._plane.name, peers=out)
        self._plane.allow_ejections(self._role is not Role.OFF)

    async def _work_until_the_role_changes(self) -> None:
        recovery = Recovery(self._plane)
        examiner = Examiner(self._plane, recovery)
        stream_filter = suspects.StreamFilter(examiner.take)

        def take(report: suspects.Suspect) -> None:
            if not examiner.concerns_us(report):
                return
            if self._plane.snapshot.stream and not report.failed:
                stream_filter.take(report)
            else:
                examiner.take(report)

        with suspects.listen(self._mailbox, take, examiner.hear):
            async with asyncio.TaskGroup() as group:
                jobs = [
                    group.create_task(each.run()) for each in (recovery, examiner, stream_filter)
                ]
                await self._role_changed.wait()
                for job in jobs:
                    job.cancel()
