"""Turns each refresh of a backend into steps, and keeps the account of the controller's lag."""

from collections.abc import Callable

from endpointsync.compute.backend import Backend
from endpointsync.compute.lag import Lag
from endpointsync.compute.steps import Happening, Reached, Sighting, Step


def _service(backend: Backend) -> str:
    return backend.binding.service if backend.binding else ""


class Narrator:
    """It is on the path of every change, so it leaves all real work to its listener."""

    def __init__(self) -> None:
        self.lag = Lag()
        self.listener: Callable[[Happening], None] = lambda _: None

    def refreshed(
        self, backend: Backend, before: Sighting | None, wanted: int | None, now: float
    ) -> None:
        """`wanted` is the digest of the list that the controller should have, if we know it."""
        name, after = backend.definition.name, backend.sighting
        step = Step(name, _service(backend), now, before, after)
        if before is None or not before.is_like(after):
            self.listener(step)
        if wanted is None:
            self.lag.end(name)  # we will not learn when the controller catches up
            return
        self._tell(backend, self.lag.note(name, wanted, step.is_change, now), now, given_up=True)
        if wanted == backend.history.theirs:
            self._tell(backend, self.lag.end(name), now)

    def posted(self, backend: Backend, now: float) -> None:
        """Follows a change of the controller's list."""
        self._tell(backend, self.lag.posted(backend.definition.name, backend.history.theirs), now)

    def departed(self, backend: Backend, now: float) -> None:
        name = backend.definition.name
        self._tell(backend, self.lag.end(name), now)
        self.listener(Step(name, _service(backend), now, backend.sighting, None))

    def _tell(
        self, backend: Backend, changes: list[float], now: float, given_up: bool = False
    ) -> None:
        if changes:
            name = backend.definition.name
            self.listener(Reached(name, _service(backend), now, changes, given_up))
