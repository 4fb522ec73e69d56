"""Builds the answers to /status and /diff, and the parts that other routes and the metrics share.

/status has the state of the whole sidecar. /diff has the backends for which the sidecar's list of
pods differs from the ingress controller's. The JSON fields are public.

 * A *plane* is nginx's http or stream subsystem. Its *snapshot* has its backends, each of which is
   one port of one Service. A *peer* is a pod's "address:port".
 * A *post* is an update from the controller to nginx. The field "catalog" has nginx's id for the
   last post.
 * A backend's `controller_backend` has the controller's list, and its `entry` has the sidecar's. A
   backend that the controller has removed ("departed" in the JSON) is kept for a while, for nginx
   workers from before a reload.
 * A plane is *holding* while it has the *lease*, the time for which nginx trusts the entries.
 * An edit of a *rule*, such as an Ingress, is a *pending change* until nginx has loaded it. The
   requests that it affects (*covers*) may not use pods that became ready after it. Those pods are
   *withheld*, and a `Withholding` describes them.
 * An *ejected* pod is ready, but left out because it accepts no connection.
"""

import collections
import math
import time
from collections.abc import Iterator
from typing import Any

from endpointsync.api import diagnosis, health, pace
from endpointsync.cluster.own_pod import Controller
from endpointsync.model import covers, ejection, peers
from endpointsync.model.backend import Backend, ControllerOwned
from endpointsync.model.objects import Kind
from endpointsync.model.reasons import Reason
from endpointsync.nginx import channel
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support import version
from endpointsync.support.timing import clock_time

VERSION = version.full()
Document = dict[str, Any]
# The most hosts and paths that are named for one pending change.
_MOST_COVERED = 20
_MOST_UNLOADED = 20


def rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def age(since: float) -> float | None:
    """Returns the seconds since a time on the monotonic clock, or None if that time is infinite,
    which stands for "never"."""
    return round(time.monotonic() - since, 3) if math.isfinite(since) else None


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


def states(plane: Plane) -> Iterator[tuple[str, tuple[str, Reason | None]]]:
    holding = plane.holding
    for name in plane.snapshot.backends:
        if name not in plane.snapshot.index.removed:
            yield name, state_of(plane, name, holding)


def waiting_for(plane: Plane) -> dict[str, str]:
    """Maps each backend with withheld pods to the object whose change holds them back. If there are
    several changes, it names the oldest."""
    found = ((name, plane.snapshot.withholding_of(name)) for name in plane.snapshot.index.differing)
    return {
        name: withholding.label
        for name, withholding in found
        if withholding and withholding.withheld
    }


def withheld(plane: Plane, name: str) -> Document | None:
    """Describes which pods of a backend a pending change withholds or keeps in use, and for which
    requests. Returns None if no change does either."""
    withholding, entry = plane.snapshot.withholding_of(name), plane.snapshot.backends[name].entry
    if not (withholding and entry):
        return None
    requests = ["every request"] if withholding.is_total else covers.describe(withholding.cover)
    return {
        "pods": withholding.withheld,
        "still_in_use": [peer for peer in withholding.in_use if not peers.has(entry.peers, peer)],
        "change": withholding.label,
        "since": clock_time(withholding.seen_at, "seconds"),
        "age_seconds": age(withholding.seen_at),
        "requests": requests[:_MOST_COVERED],
        "requests_left_out": len(requests[_MOST_COVERED:]),
    }


def differs(backend: Backend) -> bool:
    """Whether the sidecar has a list that, without its ejected pods, is not the controller's."""
    entry = backend.entry
    listed = entry and (" ".join(entry.usable) if entry.ejected else entry.peers)
    return listed is not None and not peers.are_same(listed, backend.controller_backend.peers)


def differing(plane: Plane) -> list[Backend]:
    removed_backends = plane.snapshot.index.removed
    return [
        b
        for name, b in plane.snapshot.backends.items()
        if differs(b) and name not in removed_backends
    ]


def behind_seconds(sidecar: Sidecar, plane: Plane) -> float:
    """The age of the oldest change that the controller has yet to post."""
    return age(min(sidecar.timeline.lag(plane.name).behind.values(), default=math.inf)) or 0


def unloaded_rule(sidecar: Sidecar) -> Document | None:
    """Returns the oldest edit of a rule since nginx last reloaded, or None."""
    found = sidecar.engine.rules.unloaded if sidecar.engine else None
    return found and {"object": found.label, "age_seconds": max(0, age(found.at) or 0)}


def maybe_unloaded(sidecar: Sidecar) -> Document | None:
    """Lists the edited objects that nginx may not have loaded, the oldest first, or returns None.

    The sidecar cannot tell which edit keeps nginx from reloading, if any does, so it picks none
    out.
    """
    if sidecar.engine is None or not (found := sidecar.engine.rules.maybe_unloaded):
        return None
    loaded_at, _ = sidecar.engine.changes.progress
    changes = [
        {"object": label, "age_seconds": max(0, age(at) or 0), "before_reload": at <= loaded_at}
        for label, at in found[:_MOST_UNLOADED]
    ]
    return {
        "reload_age_seconds": age(loaded_at) if loaded_at else None,
        "changes": changes,
        "left_out": len(found) - len(changes),
    }


def _post_age(plane: Plane) -> float | None:
    state = plane.nginx_state
    return age(state.posted_at) if state and state.posted_at else None


def _pace(sidecar: Sidecar, plane: Plane) -> pace.Pace | None:
    if not is_comparable(sidecar, plane):
        return None
    rule, since_post = None if plane.snapshot.stream else unloaded_rule(sidecar), _post_age(plane)
    return pace.judge(
        behind_seconds(sidecar, plane),
        math.inf if since_post is None else since_post,
        rule["age_seconds"] if rule else 0,
    )


def is_comparable(sidecar: Sidecar, plane: Plane) -> bool:
    """Whether the two lists can be compared: the watches are current, nginx answers, and the
    controller's last post has been read."""
    is_current = sidecar.engine is not None and not sidecar.engine.stale
    return is_current and bool(plane.posts.post_id) and not plane.error


def diff(sidecar: Sidecar) -> Document:
    rows = []
    for plane in sidecar.engine.planes if sidecar.engine else ():
        for backend in differing(plane):
            assert backend.entry
            ours, theirs = set(backend.entry.usable), set(backend.controller_backend.peers.split())
            since = sidecar.timeline.lag(plane.name).since(backend.controller_backend.name)
            rows.append(
                {
                    "backend": backend.controller_backend.name,
                    "plane": plane.name,
                    "service": backend.entry.service,
                    "only_ours": sorted(ours - theirs),
                    "only_controller": sorted(theirs - ours),
                    "ejected": backend.entry.ejected.split(),
                    "in_effect": plane.enforces(backend.controller_backend.name),
                    "behind_seconds": since and age(since),
                    "no_pod_in_common": bool(ours) and not ours & theirs,
                    "withheld": withheld(plane, backend.controller_backend.name),
                }
            )
    rows.sort(key=lambda row: str(row["backend"]))
    comparable = [plane for plane in sidecar.planes if is_comparable(sidecar, plane)]
    return {
        "problem": health.problem(sidecar),
        "differences": rows,
        "complete": bool(comparable) and comparable == sidecar.planes,
        "compared": sum(s != "controller" for p in comparable for _, (s, _) in states(p)),
    }


def ejections(plane: Plane) -> list[Document]:
    """Lists the ejected pods. Where `in_effect` is false, as in shadow mode, nginx still uses the
    pod, and the row only says that it would be ejected."""
    return [
        {
            "peer": peer,
            "backends": sorted(names),
            "in_effect": any(map(plane.enforces, names)),
            "cause": each.cause,
            "meaning": ejection.MEANING[each.cause],
            "since": clock_time(each.at, "seconds"),
            "age_seconds": age(each.at),
        }
        for peer, each in plane.snapshot.ejected.items()
        if (names := plane.snapshot.ejected_from(peer))
    ]


def _nginx_status(state: channel.Reply) -> Document:
    return {
        "instance": state.instance,
        "writer": state.writer,
        "epoch": state.epoch,
        "generation": state.generation,
        "lease_ms": state.lease_ms,
        "catalog": state.post_id,
        "dict_bytes": state.dict_bytes,
        "dict_free_bytes": state.dict_free_bytes,
        "errors": state.errors,
        "workers": state.workers,
        "attached_workers": state.attached_workers,
        "no_room": state.no_room,
        "tallies": state.count_batches,
        "posts": state.posts,
        "configs": state.loads,
        "running_mark": round(state.current_at * 1000),
        "position": state.resource_version,
    }


def _controller_status(controller: Controller) -> Document:
    pod, classes = controller.pod, controller.classes
    return {
        "namespace": controller.namespace,
        "nginx_url": controller.nginx_url,
        "zone": controller.zone,
        "version": controller.version,
        "configmap": controller.configmap,
        "note": controller.note,
        "annotation_prefix": controller.annotation_prefix,
        "pod": pod and {"namespace": pod.namespace, "uid": pod.uid, "addresses": pod.addresses},
        "classes": classes
        and {
            "controller": classes.controller,
            "annotation": classes.annotation,
            "by_name": classes.by_name,
            "without_class": classes.without_class,
        },
        "has_no_configmap": controller.has_no_configmap,
    }


def _plane_status(sidecar: Sidecar, plane: Plane) -> Document:
    listed = dict(states(plane))
    different = differing(plane)
    state = plane.nginx_state
    counts = collections.Counter(state for state, _ in listed.values())
    waiting = waiting_for(plane)
    failing = {name: diagnosis.diagnose(plane, name, sidecar.timeline.failures) for name in waiting}
    return {
        "url": plane.channel.url,
        "error": plane.error,
        "holding": plane.holding,
        "lease_age_seconds": age(plane.pusher.lease.renewed_at),
        "nginx": state and _nginx_status(state),
        "catalog": plane.posts.post_id,
        "generation": plane.snapshot.revision,
        "pending": len(plane.snapshot.unpushed),
        "pushes": plane.pusher.pushes,
        "entries_pushed": plane.pusher.entries_pushed,
        "backends": {state: counts[state] for state in ("held", "observed", "controller")},
        "departed": len(plane.snapshot.index.removed),
        "differing": len(different),
        "controller_behind_seconds": behind_seconds(sidecar, plane),
        "controller_behind_on": len(sidecar.timeline.lag(plane.name).behind),
        "controller_pace": _pace(sidecar, plane),
        "post_age_seconds": _post_age(plane),
        "comparable": is_comparable(sidecar, plane),
        "ejected": ejections(plane),
        "left_to_controller": {
            n: why for n, (state, why) in listed.items() if state == "controller"
        },
        "last_list_kept": dict.fromkeys(waiting, Reason.WAITING),
        "waiting_for": waiting,
        "failing_withheld": sorted(
            name for name, found in failing.items() if found and found.cause == diagnosis.WITHHELD
        ),
    }


def _idle_namespaces(sidecar: Sidecar) -> list[str]:
    """Returns the namespaces in the allow list for which the sidecar has no entry, which may be
    misspelt. The result is empty until the controller's backends have been read."""
    allowed = sidecar.settings.allow_namespaces - {"*"}
    if not (allowed and sidecar.planes and all(each.posts.post_id for each in sidecar.planes)):
        return []
    backends = (each for plane in sidecar.planes for each in plane.snapshot.backends.values())
    used = {each.entry.service.partition("/")[0] for each in backends if each.entry}
    return sorted(allowed - used)


def status(sidecar: Sidecar) -> Document:
    engine, problem = sidecar.engine, health.problem(sidecar)
    document: Document = {
        "version": VERSION,
        "protocol": channel.PROTOCOL,
        "mode": sidecar.settings.mode,
        "paused": sidecar.paused,
        "eject": sidecar.settings.eject,
        "rules_first": sidecar.settings.rules_first,
        "healthy": not problem,
        "problem": problem,
        "setting_problems": sidecar.setting_problems,
        "ignored_variables": sidecar.ignored_variables,
        "settings": [each._asdict() for each in sidecar.changed_settings],
        "unloaded_rule": unloaded_rule(sidecar),
        "maybe_unloaded": maybe_unloaded(sidecar),
        "allowed_namespaces": sorted(sidecar.settings.allow_namespaces),
        "idle_namespaces": _idle_namespaces(sidecar),
        "nginx_url": sidecar.nginx_url,
        "controller": None,
        "watches": {},
        "ingresses": None,
        "bad_objects": {},
        "planes": {},
    }
    if engine:
        document["controller"] = _controller_status(engine.controller)
        for kind, watcher in engine.watchers.items():
            document["watches"][kind.plural] = {
                "objects": len(engine.cache.objects[kind]),
                "age_seconds": age(watcher.fresh_as_of),
                "error": watcher.error,
            }
        document["ingresses"] = {
            "objects": len(engine.cache.objects[Kind.INGRESS]),
            "error": engine.rules.watchers[Kind.INGRESS].error,
        }
        for (kind, key), what in engine.cache.problems.items():
            document["bad_objects"][f"{kind.plural}/{key}"] = what
        document["planes"] = {plane.name: _plane_status(sidecar, plane) for plane in engine.planes}
    return document
