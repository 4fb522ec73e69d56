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

import math
import time
from collections.abc import Iterable
from typing import Any

from endpointsync.api import diagnosis, health, pace
from endpointsync.api.survey import Survey, differs, survey
from endpointsync.cluster.own_pod import Controller
from endpointsync.model import covers, ejection, peers
from endpointsync.model.objects import Kind
from endpointsync.model.reasons import Reason
from endpointsync.nginx import channel
from endpointsync.nginx.plane import Plane
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support import version
from endpointsync.support.timing import clock_time, paced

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


def _difference(sidecar: Sidecar, plane: Plane, name: str) -> Document | None:
    """Returns a row of /diff, or None if the backend is gone or its lists have come to agree."""
    backend = plane.snapshot.backends.get(name)
    if not (backend and backend.entry and differs(backend)):
        return None
    ours, theirs = set(backend.entry.usable), set(backend.controller_backend.peers.split())
    since = sidecar.timeline.lag(plane.name).since(name)
    return {
        "backend": name,
        "plane": plane.name,
        "service": backend.entry.service,
        "only_ours": sorted(ours - theirs),
        "only_controller": sorted(theirs - ours),
        "ejected": backend.entry.ejected.split(),
        "in_effect": plane.enforces(name),
        "behind_seconds": since and age(since),
        "no_pod_in_common": bool(ours) and not ours & theirs,
        "withheld": withheld(plane, name),
    }


async def diff(sidecar: Sidecar) -> Document:
    surveys = await survey(sidecar)
    comparable = [plane for plane in surveys if is_comparable(sidecar, plane)]
    problem = health.problem(sidecar)
    differing = ((plane, name) for plane, found in surveys.items() for name in found.differing)
    rows = [row async for each in paced(differing) if (row := _difference(sidecar, *each))]
    rows.sort(key=lambda row: str(row["backend"]))
    return {
        "problem": problem,
        "differences": rows,
        "complete": bool(comparable) and comparable == sidecar.planes,
        "compared": sum(surveys[plane].count("held", "observed") for plane in comparable),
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


def _plane_status(sidecar: Sidecar, plane: Plane, found: Survey) -> Document:
    state = plane.nginx_state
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
        "backends": {state: found.count(state) for state in ("held", "observed", "controller")},
        "departed": len(plane.snapshot.index.removed),
        "differing": len(found.differing),
        "controller_behind_seconds": behind_seconds(sidecar, plane),
        "controller_behind_on": len(sidecar.timeline.lag(plane.name).behind),
        "controller_pace": _pace(sidecar, plane),
        "post_age_seconds": _post_age(plane),
        "comparable": is_comparable(sidecar, plane),
        "ejected": ejections(plane),
        "left_to_controller": found.left_to_controller,
        "last_list_kept": dict.fromkeys(found.waiting_for, Reason.WAITING),
        "waiting_for": found.waiting_for,
        "failing_withheld": sorted(
            name for name, cause in found.failing.items() if cause == diagnosis.WITHHELD
        ),
    }


def _idle_namespaces(sidecar: Sidecar, surveys: Iterable[Survey]) -> list[str]:
    """Returns the namespaces in the allow list for which the sidecar has no entry, which may be
    misspelt. The result is empty until the controller's backends have been read."""
    allowed = sidecar.settings.allow_namespaces - {"*"}
    if not (allowed and sidecar.planes and all(each.posts.post_id for each in sidecar.planes)):
        return []
    return sorted(allowed.difference(*(each.namespaces for each in surveys)))


async def status(sidecar: Sidecar) -> Document:
    surveys = await survey(sidecar)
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
        "idle_namespaces": _idle_namespaces(sidecar, surveys.values()),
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
        document["planes"] = {
            plane.name: _plane_status(sidecar, plane, found) for plane, found in surveys.items()
        }
    return document
