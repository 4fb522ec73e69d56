"""Sums up the state of all backends in one pass, for /status, /diff and /metrics.

A backend is one port of one Service, and a *plane* is nginx's http or stream subsystem. A backend's
`entry` has the sidecar's list of pods, and its `controller_backend` has the ingress controller's. A
plane is *holding* while it has the *lease*, the time for which nginx trusts the entries. A ready
pod is *withheld* until nginx has loaded a changed Ingress, ConfigMap or Service.

A pass over a large cluster would delay pushes, so it lets other tasks run. It therefore sees each
backend at a slightly different moment, and a backend that it names may be gone when it ends.
"""

import collections
from dataclasses import dataclass, field

from endpointsync.api.diagnosis import diagnose
from endpointsync.model import peers
from endpointsync.model.backend import Backend, ControllerOwned
from endpointsync.model.reasons import Reason
from endpointsync.nginx.plane import Plane
from endpointsync.observe.failures import Failures
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import paced


@dataclass
class Survey:
    """What a pass has found in one plane. The backends that the controller has removed count only
    for `namespaces`."""

    # How many backends have each result of `state_of`.
    states: collections.Counter[tuple[str, Reason | None]] = field(
        default_factory=collections.Counter
    )
    left_to_controller: dict[str, Reason | None] = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    # For each backend with withheld pods, the object with the oldest change that holds them back.
    waiting_for: dict[str, str] = field(default_factory=dict)
    # The cause for each diagnosed backend that has no pod that works.
    failing: dict[str, str] = field(default_factory=dict)
    namespaces: set[str] = field(default_factory=set)  # those in which some backend has an entry

    def count(self, *states: str) -> int:
        return sum(count for (state, _), count in self.states.items() if state in states)


def state_of(plane: Plane, name: str, holding: bool) -> tuple[str, Reason | None]:
    """Returns a backend's state, and the reason if the sidecar's list is not in full use.

    * "held": nginx uses the sidecar's list.
    * "observed": the sidecar has a list, but lacks the lease or may not act in that namespace.
    * "controller": the sidecar has no list, or nginx has refused it.
    """
    backend = plane.snapshot.backends[name]
    if isinstance(backend.state, ControllerOwned):
        return "controller", backend.state.reason
    if holding and name in plane.pusher.outbox.refused:
        return "controller", plane.pusher.outbox.refused[name]
    withholding = plane.snapshot.withholding_of(name)
    reason = Reason.WAITING if withholding and withholding.withheld else None
    return "held" if holding and backend.is_allowed else "observed", reason


def differs(backend: Backend) -> bool:
    """Whether the sidecar has a list that, without its ejected pods, is not the controller's."""
    entry = backend.entry
    listed = entry and (" ".join(entry.usable) if entry.ejected else entry.peers)
    return listed is not None and not peers.are_same(listed, backend.controller_backend.peers)


async def _of_plane(plane: Plane, failures: Failures, diagnose_all: bool) -> Survey:
    found, snapshot, holding = Survey(), plane.snapshot, plane.holding
    async for name in paced(list(snapshot.backends)):
        if (backend := snapshot.backends.get(name)) is None:
            continue
        if entry := backend.entry:
            found.namespaces.add(entry.service.partition("/")[0])
        if name in snapshot.index.removed:
            continue
        state, reason = state_of(plane, name, holding)
        found.states[state, reason] += 1
        if state == "controller":
            found.left_to_controller[name] = reason
        if differs(backend):
            found.differing.append(name)
        withholding = snapshot.withholding_of(name) if name in snapshot.index.differing else None
        if withholding and withholding.withheld:
            found.waiting_for[name] = withholding.label
        if diagnose_all or name in found.waiting_for:
            wrong = diagnose(plane, name, failures)
            if wrong and wrong.is_total:
                found.failing[name] = wrong.cause
    return found


def _preconditions(sidecar: Sidecar) -> list[tuple[Plane, bool, bool]]:
    return [(plane, plane.holding, bool(plane.posts.post_id)) for plane in sidecar.planes]


async def survey(sidecar: Sidecar, diagnose_all: bool = False) -> dict[Plane, Survey]:
    """Returns a survey for each plane that the sidecar has when the call returns. Without
    `diagnose_all`, only the backends with withheld pods are diagnosed.

    It starts again if the planes are replaced, a lease begins or ends, or the controller's backends
    are first read. An answer could otherwise say that nginx uses the sidecar's lists, beside counts
    from before it did.
    """
    while True:
        before, failures = _preconditions(sidecar), sidecar.timeline.failures
        found = {plane: await _of_plane(plane, failures, diagnose_all) for plane, _, _ in before}
        if _preconditions(sidecar) == before:
            return found
