"""The documents behind /status and /diff."""

import collections
import importlib.metadata
import math
import time
from collections.abc import Iterator
from typing import Any

from endpointsync.compute import peers
from endpointsync.compute.backend import Backend
from endpointsync.compute.reasons import Reason
from endpointsync.dataplane import nginx
from endpointsync.dataplane.plane import Plane
from endpointsync.dataplane.push import UNSURE
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.status import health

VERSION = importlib.metadata.version("endpointsync")
Document = dict[str, Any]


def age(since: float) -> float | None:
    return round(time.monotonic() - since, 3) if math.isfinite(since) else None


def state_of(plane: Plane, name: str, holding: bool) -> tuple[str, Reason | None]:
    """held: on our list. observed: it would be, if we had the lease. controller: left to it."""
    backend = plane.snapshot.backends[name]
    if backend.entry is None:
        return "controller", backend.reason
    if holding and name in plane.pusher.refused:
        return "controller", plane.pusher.refused[name]
    return "held" if holding else "observed", backend.reason


def states(plane: Plane) -> Iterator[tuple[str, tuple[str, Reason | None]]]:
    holding = plane.pusher.holding
    for name in plane.snapshot.backends:
        if name not in plane.snapshot.departed:
            yield name, state_of(plane, name, holding)


def in_use(plane: Plane, name: str) -> list[str] | None:
    """The peers that nginx may pick for a backend, or None while a push leaves that open."""
    entry = plane.pusher.held.get(name) if plane.pusher.holding else None
    if entry is None:
        return plane.snapshot.backends[name].definition.peers.split()
    return None if entry is UNSURE else f"{entry.peers} {entry.draining}".split()


def differing(plane: Plane) -> list[Backend]:
    return [
        backend
        for name, backend in plane.snapshot.backends.items()
        if backend.entry
        and backend.entry.peers != backend.definition.peers
        and name not in plane.snapshot.departed
        and peers.digest(backend.entry.peers) != peers.digest(backend.definition.peers)
    ]


def _behind_seconds(backend: Backend) -> float | None:
    """How long ago we left the controller's list behind, as far back as we remember."""
    shared = backend.held(backend.definition.peers)
    later = backend.history[backend.history.index(shared) + 1 :] if shared else backend.history
    return age(later[0].at) if later else None


def diff(sidecar: Sidecar) -> Document:
    rows = []
    for plane in sidecar.engine.planes if sidecar.engine else ():
        for backend in differing(plane):
            assert backend.entry
            ours, theirs = set(backend.entry.peers.split()), set(backend.definition.peers.split())
            rows.append(
                {
                    "backend": backend.definition.name,
                    "plane": plane.name,
                    "service": backend.entry.service,
                    "only_ours": sorted(ours - theirs),
                    "only_controller": sorted(theirs - ours),
                    "behind_seconds": _behind_seconds(backend),
                }
            )
    rows.sort(key=lambda row: str(row["backend"]))
    return {"problem": health.problem(sidecar), "differences": rows}


def _plane_status(plane: Plane) -> Document:
    pusher, listed, different = plane.pusher, dict(states(plane)), differing(plane)
    counts = collections.Counter(state for state, _ in listed.values())
    return {
        "url": plane.channel.url,
        "error": pusher.error or plane.error,
        "holding": pusher.holding,
        "lease_age_seconds": age(pusher.renewed_at),
        "nginx": pusher.reply and {k: v for k, v in vars(pusher.reply).items() if k != "accepted"},
        "catalog": plane.version,
        "generation": plane.snapshot.generation,
        "pending": len(plane.snapshot.pending),
        "pushes": pusher.pushes,
        "entries_pushed": pusher.entries_pushed,
        "backends": {state: counts[state] for state in ("held", "observed", "controller")},
        "departed": len(plane.snapshot.departed),
        "differing": len(different),
        "controller_behind_seconds": max(filter(None, map(_behind_seconds, different)), default=0),
        "left_to_controller": {
            n: why for n, (state, why) in listed.items() if state == "controller"
        },
        "last_list_kept": {
            n: why for n, (state, why) in listed.items() if why and state != "controller"
        },
    }


def status(sidecar: Sidecar) -> Document:
    engine, problem = sidecar.engine, health.problem(sidecar)
    document: Document = {
        "version": VERSION,
        "protocol": nginx.PROTOCOL,
        "mode": sidecar.settings.mode,
        "paused": sidecar.paused,
        "healthy": not problem,
        "problem": problem,
        "setting_problems": sidecar.setting_problems,
        "nginx_url": sidecar.nginx_url,
        "controller": None,
        "watches": {},
        "bad_objects": {},
        "planes": {},
    }
    if engine:
        document["controller"] = vars(engine.controller)
        for kind, watcher in engine.watchers.items():
            document["watches"][kind.plural] = {
                "objects": len(engine.store.objects[kind]),
                "age_seconds": age(watcher.proven_at),
                "error": watcher.error,
            }
        for (kind, key), what in engine.store.problems.items():
            document["bad_objects"][f"{kind.plural}/{key}"] = what
        document["planes"] = {plane.name: _plane_status(plane) for plane in engine.planes}
    return document
