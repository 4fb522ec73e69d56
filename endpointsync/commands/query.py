"""`status` and `diff`: ask the running sidecar, and show its answer."""

import asyncio
import collections
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.commands.text import row
from endpointsync.config.local import ALL_IS_A_NAME, Local
from endpointsync.model.reasons import NO_ACTION

_MOST_LISTED = 20
_NO_LEASE = "not held, so nginx uses the controller's lists"


def _named(title: str, reasons: dict[str, str]) -> Iterator[str]:
    if reasons:
        yield title
        yield from (f"    {name}: {why}" for name, why in sorted(reasons.items())[:_MOST_LISTED])
    if len(reasons) > _MOST_LISTED:
        yield f"    and {len(reasons) - _MOST_LISTED} more; --json lists all"


def comparison(plane: Any, unloaded_rule: Any) -> str:
    """What we know of the controller's lists and rules."""
    counts = plane["backends"]
    if not plane["comparable"]:
        return "unknown: we cannot see both nginx and the cluster"
    lags = [text.unloaded(unloaded_rule)] if unloaded_rule else []
    if behind := plane["controller_behind_on"]:
        seconds = text.duration(plane["controller_behind_seconds"])
        lags.insert(0, f"behind on {behind}, by up to {seconds}")
    if lags:
        return "; ".join(lags)
    if not counts["held"] + counts["observed"]:
        return "no backend to compare"
    if plane["differing"]:
        return f"up to date; {text.count(plane['differing'], 'list')} of ours differ on purpose"
    return "agrees with us"


def setting(each: Any) -> str:
    hidden = "" if each["overrides"] is None else f", over the pod spec's {each['overrides']}"
    has_all = each["name"].endswith("NAMESPACES") and "all" in each["value"].split(",")
    hint = f"; {ALL_IS_A_NAME}" * has_all
    return f"{each['name']}={each['value']}, from the {each['source']}{hidden}{hint}"


def idle_namespaces(status: Any) -> str:
    idle = status["idle_namespaces"]
    return f"no backend in {', '.join(idle)}" + f"; {ALL_IS_A_NAME}" * ("all" in idle)


def only_theirs(difference: Any) -> Iterator[str]:
    ejected = "ejected, but " if difference["in_effect"] else "would be ejected, but "
    for peer in difference["only_controller"]:
        why = ejected if peer in difference["ejected"] else ""
        yield f"  - {peer}  {why}still in the controller's list"


def _left_to_controller(left: dict[str, str]) -> Iterator[str]:
    expected = collections.Counter(why for why in left.values() if why in NO_ACTION)
    if expected:
        yield row("  needs no action", ", ".join(f"{n} {why}" for why, n in expected.most_common()))
    others = {name: why for name, why in left.items() if why not in NO_ACTION}
    yield from _named("  left to the controller", others)


def _plane_lines(name: str, plane: Any, unloaded_rule: Any) -> Iterator[str]:
    counts = plane["backends"]
    ours = f"{counts['held']} held" if plane["holding"] else f"{counts['observed']} observed"
    ours += f", {counts['observed']} observed" * bool(plane["holding"] and counts["observed"])
    yield row(f"{name} backends", f"{ours}, {counts['controller']} left to the controller")
    yield row("  controller", comparison(plane, unloaded_rule if name == "http" else None))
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
    yield row("health", status["problem"] or "ok")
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
    yield from _named("bad objects", status["bad_objects"])
    for name, plane in status["planes"].items():
        yield ""
        yield from _plane_lines(name, plane, status["unloaded_rule"])


def _diff_lines(diff: Any) -> Iterator[str]:
    yield from text.unhealthy(diff["problem"])
    for each in diff["differences"]:
        behind = each["behind_seconds"]
        lag = f", the controller is {text.duration(behind)} behind" if behind else ""
        yield f"{each['backend']} ({each['service']}){lag}"
        yield from (f"  + {peer}  missing from the controller's list" for peer in each["only_ours"])
        yield from only_theirs(each)
        if withheld := each.get("withheld"):
            yield from (f"  {title}: {detail}" for title, detail in text.withheld(withheld))
    if diff["differences"]:
        return
    if not diff["complete"]:
        yield "Whether a list differs from the controller's is not known."
    elif not diff["compared"]:
        yield "There is no list to compare: no backend is ours."
    else:
        yield "No list differs from the controller's."


def status(settings: Local, as_json: bool) -> int:
    document = asyncio.run(ask(settings, "status"))
    show(document, as_json, _status_lines)
    return 0 if document["healthy"] else 1


def diff(settings: Local, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "diff")), as_json, _diff_lines)
    return 0
