"""Decides whether the sidecar is healthy, and if not, gives the first reason as a sentence.

Healthy means that its watches of the API server are current and, in enforce mode, that nginx uses
its lists of pods. /healthz, the metrics and most commands show the result.

The *engine* is the part of the sidecar that watches and pushes, and it is None while the sidecar is
idle, as in mode off. A *plane* is nginx's http or stream subsystem. A plane has a `post_id` once
it has read the ingress controller's backends from nginx. It is `holding` while it has the *lease*,
the time for which nginx trusts the sidecar's lists. Its backends are `unverified` if the controller
has sent other pods than the sidecar has, until a check shows that the watches are current.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping

from endpointsync.model.reasons import MEANING
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.engine import Engine
from endpointsync.runtime.sidecar import Sidecar

# How long /healthz waits for nginx to acknowledge the changes that are on their way.
_SETTLE_SECONDS = 1.0
# How long the sidecar stays unhealthy after an error in its Lua module.
_LUA_FAULT_SECONDS = 30


def _view_problem(engine: Engine) -> str:
    """Says why the cached Services and EndpointSlices may be out of date, or returns ""."""
    for kind, watcher in engine.watchers.items():
        if watcher.error:
            return watcher.error
        if watcher.freshness.needs_list:
            return f"listing {kind.plural}"
    if engine.is_slow:
        return "the API server answers too slowly for us to stay ahead of the controller"
    if engine.stale:
        age = time.monotonic() - engine.fresh_as_of
        return f"stale: the API server was last heard {age:.0f} s ago"
    return ""


def _plane_problem(plane: Plane, enforcing: bool) -> str:
    if plane.error:
        return plane.error
    if time.monotonic() - plane.lua_failed_at < _LUA_FAULT_SECONDS:
        return "our Lua is failing, and leaves those requests to stock; see nginx's log"
    if not plane.posts.post_id:
        return "reading the controller's backends"
    if not enforcing:
        return ""
    if not plane.holding:
        if plane.pusher.lease.taken_by_other:
            return "another writer holds the lease"
        if plane.posts.unverified:
            return "the controller may have newer lists, and we have yet to prove ours"
        return "taking the lease"
    if plane.nginx_state and not plane.nginx_state.has_changes:
        return "the pending changes do not fit in the shared dict, so every new pod is held back"
    for name, reason in plane.pusher.outbox.refused.items():
        return f"{name}: {MEANING[reason]}"
    return ""


def problem(sidecar: Sidecar) -> str:
    """Returns why the sidecar is unhealthy, or "" if it is healthy. A change that is still on its
    way to nginx does not count as a problem."""
    if sidecar.paused:
        return "paused"
    if sidecar.engine is None:
        return sidecar.idle_because
    if found := _view_problem(sidecar.engine):
        return found
    if sidecar.settings.rules_first and (found := sidecar.engine.rules.error):
        return f"{found}; every backend waits for its rules"
    for plane in sidecar.engine.planes:
        if found := _plane_problem(plane, sidecar.settings.mode == "enforce"):
            return f"{plane.name}: {found}"
    return next((each.error for each in sidecar.engine.ejectors if each.error), "")


def _unacknowledged(goals: Mapping[Plane, int], asked_at: float) -> Iterator[int]:
    """Yields numbers that add up to the changes that `settled_problem` still waits for. `goals` has
    each plane's revision at the time of the call."""
    for plane, goal in goals.items():
        yield len(plane.snapshot.due) + plane.pusher.owes_changes
        yield from (change.revision <= goal for change in plane.snapshot.unpushed.values())
        yield from (at < asked_at for at, _ in plane.snapshot.debounced.values())


async def settled_problem(sidecar: Sidecar) -> str:
    """Like problem(), but also waits for nginx to acknowledge every change made before the call.

    A change can be waiting for its push (`pending`), for its backend to be recomputed (`due`), or
    for a debounce to end (`debounced`). The table of changed Ingresses and ConfigMaps can be
    waiting for a push too (`owes_changes`).
    """
    planes = sidecar.engine.planes if sidecar.engine and sidecar.settings.mode == "enforce" else []
    goals = {plane: plane.snapshot.revision for plane in planes}
    asked_at = time.monotonic()
    while not (found := problem(sidecar)):
        # All backends are queued after a pause, so they are counted only for the message.
        if not any(_unacknowledged(goals, asked_at)):
            return ""
        if time.monotonic() > asked_at + _SETTLE_SECONDS:
            behind = sum(_unacknowledged(goals, asked_at))
            return f"nginx has yet to acknowledge {behind} backends"
        await asyncio.sleep(0.005)
    return found
