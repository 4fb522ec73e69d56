"""`endpointsync status`: asks the running sidecar for its health and settings, and prints them.

It also says how the sidecar's lists of pods ("ours") compare with the ingress controller's.
`doctor` and `fleet` reuse the wording here. `fleet` may pass in the answer of an older replica, so
the newer fields are read with `get`.

 * A *plane* is nginx's http or stream subsystem, and a *peer* is a pod's "address:port".
 * A plane is *holding* while it has the *lease*, the time for which nginx trusts our lists.
 * A backend is *held* if nginx uses our list, and *observed* if that list is only measured.
 * The controller's *pace* says whether it is keeping up, slow, stuck or idle.
 * A ready pod is *withheld* until nginx has loaded a changed *rule*, such as an Ingress.
 * An *ejected* pod is ready, but left out because it accepts no connection.
"""

import asyncio
import collections
from collections.abc import Iterator
from typing import Any

from endpointsync.api.pace import Pace
from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.commands.text import row
from endpointsync.config.local import ALL_IS_A_NAME, LocalSettings
from endpointsync.model.reasons import NO_ACTION

_MOST_LISTED = 20
_NO_LEASE = "not held, so nginx uses the controller's lists"


def _named(title: str, reasons: dict[str, str]) -> Iterator[str]:
    if reasons:
        yield title
        yield from (f"    {name}: {why}" for name, why in sorted(reasons.items())[:_MOST_LISTED])
    if len(reasons) > _MOST_LISTED:
        yield f"    and {len(reasons) - _MOST_LISTED} more; --json lists all"


def comparison(plane: Any) -> str:
    """Says in one line whether the controller's lists agree with ours, or how far behind they
    are."""
    counts, pace = plane["backends"], plane.get("controller_pace")
    if not plane["comparable"]:
        return "unknown: we cannot see both nginx and the cluster"
    ours = text.count(counts["held"] + counts["observed"], "backend")
    if behind := plane["controller_behind_on"]:
        lag = f"behind on {behind} of {ours}, by up to"
        lag += f" {text.duration(plane['controller_behind_seconds'])}"
        if pace in (Pace.SLOW, Pace.STUCK):
            return (
                f"{pace}: {lag}; its last update of nginx was {text.ago(plane['post_age_seconds'])}"
            )
        return lag
    idle = "idle: " * (pace == Pace.IDLE)
    if not counts["held"] + counts["observed"]:
        return f"{idle}no backend to compare"
    # The controller is not behind, so these lists differ because of an option such as ejection.
    if plane["differing"]:
        return (
            f"{idle}up to date; {text.count(plane['differing'], 'list')} of ours differ on purpose"
        )
    return f"{idle}agrees with us"


def unloaded(status: Any) -> str:
    """Names the edited objects that nginx may not have loaded, in one line.

    The line is empty unless one of the edits has come since the last reload, or the controller is
    slow or stuck. Otherwise nginx very probably has them all.
    """
    found = status.get("maybe_unloaded")
    is_late = {Pace.SLOW, Pace.STUCK} & {
        e.get("controller_pace") for e in status["planes"].values()
    }
    if not found:
        # An older replica gives only the oldest edit since the last reload.
        rule = status["unloaded_rule"]
        return f"nginx may not have loaded {rule['object']} or later changes" if rule else ""
    if not (status["unloaded_rule"] or is_late):
        return ""
    names = text.some([each["object"] for each in found["changes"]], 5, found["left_out"])
    reloaded = text.ago(found["reload_age_seconds"])
    return f"nginx last reloaded {reloaded}, and may not have loaded {names}"


def failing_withheld(status: Any) -> str:
    """Names the backends whose requests fail while their ready pods are withheld, or returns ""."""
    names = [n for plane in status["planes"].values() for n in plane.get("failing_withheld", ())]
    return f"requests fail while ready pods are held back: {text.some(names, 5)}" if names else ""


def health(status: Any) -> str:
    return "; ".join(filter(None, [status["problem"], failing_withheld(status)])) or "ok"


def is_well(status: Any) -> bool:
    """Whether `status` exits 0. This is stricter than /healthz, which ignores withheld pods."""
    return status["healthy"] and not failing_withheld(status)


def setting(each: Any) -> str:
    """Describes a setting, where it comes from, and the value in the pod spec that it overrides."""
    hidden = "" if each["overrides"] is None else f", over the pod spec's {each['overrides']}"
    has_all = each["name"].endswith("NAMESPACES") and "all" in each["value"].split(",")
    hint = f"; {ALL_IS_A_NAME}" * has_all
    return f"{each['name']}={each['value']}, from the {each['source']}{hidden}{hint}"


def idle_namespaces(status: Any) -> str:
    idle = status["idle_namespaces"]
    return f"no backend in {', '.join(idle)}" + f"; {ALL_IS_A_NAME}" * ("all" in idle)


def _left_to_controller(left: dict[str, str]) -> Iterator[str]:
    expected = collections.Counter(why for why in left.values() if why in NO_ACTION)
    if expected:
        yield row("  needs no action", ", ".join(f"{n} {why}" for why, n in expected.most_common()))
    others = {name: why for name, why in left.items() if why not in NO_ACTION}
    yield from _named("  left to the controller", others)


def _unloaded_lines(found: Any) -> Iterator[str]:
    yield row("last reload", text.ago(found["reload_age_seconds"]))
    yield "may not be loaded, the oldest first"
    for each in found["changes"]:
        when = text.ago(each["age_seconds"]) + ", before that reload" * each["before_reload"]
        yield f"    {each['object']}: changed {when}"
    if found["left_out"]:
        yield f"    and {found['left_out']:,} more"


def _plane_lines(name: str, plane: Any) -> Iterator[str]:
    counts = plane["backends"]
    ours = f"{counts['held']} held" if plane["holding"] else f"{counts['observed']} observed"
    ours += f", {counts['observed']} observed" * bool(plane["holding"] and counts["observed"])
    yield row(f"{name} backends", f"{ours}, {counts['controller']} left to the controller")
    yield row("  controller", comparison(plane))
    renewed = f"renewed {text.ago(plane['lease_age_seconds'])}"
    yield row("  lease", f"{renewed}, so nginx uses our lists" if plane["holding"] else _NO_LEASE)
    yield row("  pushes", f"{plane['pushes']}, with {plane['entries_pushed']} entries")
    if plane["error"]:
        yield row("  nginx", plane["error"])
    elif nginx := plane["nginx"]:
        used = 1 - nginx["dict_free_bytes"] / nginx["dict_bytes"]
        yield row("  nginx", f"dict {used:.0%} full, {nginx['errors']} Lua errors")
    ejected = {
        f"{e['backends'][0]} {e['peer']}": text.ejection(e["in_effect"], e["since"], e["meaning"])
        for e in plane["ejected"]
    }
    yield from _named("  ejected", ejected)
    yield from _left_to_controller(plane["left_to_controller"])
    yield from _named("  waiting-for-rules", plane["waiting_for"])


def _status_lines(status: Any) -> Iterator[str]:
    yield row("endpointsync", f"{status['version']}, mode {status['mode']}")
    yield row("health", health(status))
    for problem in status["setting_problems"] + status["ignored_variables"]:
        yield row("ignored setting", problem)
    for each in status["settings"]:
        yield row("setting", setting(each))
    if status["idle_namespaces"]:
        yield row("allow list", idle_namespaces(status))
    for kind, watch in status["watches"].items():
        yield row(kind, f"{watch['objects']}, last known current {text.ago(watch['age_seconds'])}")
    if ingresses := status["ingresses"]:
        yield row("ingresses", ingresses["error"] or ingresses["objects"])
    if status["maybe_unloaded"]:
        yield from _unloaded_lines(status["maybe_unloaded"])
    yield from _named("bad objects", status["bad_objects"])
    for name, plane in status["planes"].items():
        yield ""
        yield from _plane_lines(name, plane)


def status(settings: LocalSettings, as_json: bool) -> int:
    document = asyncio.run(ask(settings, "status"))
    show(document, as_json, _status_lines)
    return 0 if is_well(document) else 1
