"""`status`, `diff` and `explain`: ask the running sidecar, and show its answer."""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands.client import ask as ask
from endpointsync.commands.client import show as show
from endpointsync.commands.wait import wait as wait
from endpointsync.config.local import Local

_MOST_LISTED = 20


def _row(label: str, value: object) -> str:
    return f"{label:<18} {value}"


def _ago(seconds: float | None) -> str:
    return "never" if seconds is None else f"{seconds:.1f} s ago"


def _peers(listed: list[str] | None, absent: str) -> str:
    return absent if listed is None else " ".join(listed) or "empty"


def _named(title: str, reasons: dict[str, str]) -> Iterator[str]:
    if reasons:
        yield title
        yield from (f"    {name}: {why}" for name, why in sorted(reasons.items())[:_MOST_LISTED])
    if len(reasons) > _MOST_LISTED:
        yield f"    and {len(reasons) - _MOST_LISTED} more; --json lists all"


def _ejection(each: Any) -> str:
    verb = "is out" if each["in_effect"] else "would be out"
    return f"{verb} since {each['since']}: {each['meaning']}"


def _status_lines(status: Any) -> Iterator[str]:
    yield _row("endpointsync", f"{status['version']}, mode {status['mode']}")
    yield _row("health", status["problem"] or "ok")
    yield from (_row("ignored setting", problem) for problem in status["setting_problems"])
    for kind, watch in status["watches"].items():
        yield _row(kind, f"{watch['objects']}, last known current {_ago(watch['age_seconds'])}")
    if ingresses := status["ingresses"]:
        yield _row("ingresses", ingresses["error"] or ingresses["objects"])
    yield from _named("bad objects", status["bad_objects"])
    for name, plane in status["planes"].items():
        counts = plane["backends"]
        ours = f"{counts['held']} held" if plane["holding"] else f"{counts['observed']} observed"
        yield ""
        yield _row(f"{name} backends", f"{ours}, {counts['controller']} left to the controller")
        behind = f"behind on {plane['differing']}, by up to {plane['controller_behind_seconds']} s"
        yield _row("  controller", behind if plane["differing"] else "agrees with us")
        renewed = f"renewed {_ago(plane['lease_age_seconds'])}"
        yield _row("  lease", renewed if plane["holding"] else "not held")
        yield _row("  pushes", f"{plane['pushes']}, with {plane['entries_pushed']} entries")
        if nginx := plane["nginx"]:
            used = 1 - nginx["dict_free_bytes"] / nginx["dict_bytes"]
            yield _row("  nginx", f"dict {used:.0%} full, {nginx['errors']} Lua errors")
        ejected = {f"{e['backends'][0]} {e['peer']}": e for e in plane["ejected"]}
        yield from _named("  ejected", {name: _ejection(each) for name, each in ejected.items()})
        yield from _named("  left to the controller", plane["left_to_controller"])
        yield from _named("  last list kept", plane["last_list_kept"])


def _diff_lines(diff: Any) -> Iterator[str]:
    if diff["problem"]:
        yield f"Not healthy, so this may be incomplete: {diff['problem']}"
    for row in diff["differences"]:
        behind = f", the controller is {row['behind_seconds']:.1f} s behind" * bool(
            row["behind_seconds"]
        )
        yield f"{row['backend']} ({row['service']}){behind}"
        yield from (f"  + {peer}  missing from the controller's list" for peer in row["only_ours"])
        yield from (
            f"  - {peer}  still in the controller's list" for peer in row["only_controller"]
        )
    if not diff["differences"]:
        yield "No list differs from the controller's."


def _explain_lines(story: Any) -> Iterator[str]:
    yield _row("backend", f"{story['backend']} ({story['plane']})")
    why = f" ({story['reason']}: {story['meaning']})" if story["reason"] else ""
    yield _row("state", story["state"] + why + ", only for old workers" * story["departed"])
    yield _row("service", story["service"] or "none confirmed")
    yield _row("in use", _peers(story["in_use"], "changing"))
    yield _row("our list", _peers(story["our_list"], "none"))
    if story["draining"]:
        yield _row("draining", " ".join(story["draining"]))
    if story["last_resort"]:
        yield _row("last resort", " ".join(story["last_resort"]))
    yield from (_row("ejected", f"{each['peer']} {_ejection(each)}") for each in story["ejected"])
    yield _row("controller's list", _peers(story["controller_list"], ""))
    for each in story["slices"]:
        yield _row("slice", f"{each['name']}  {each['problem']}")
        yield from (f"  + {address}" for address in each["used"])
        yield from (f"  - {address}  {why}" for address, why in each["left_out"].items())
    for past in story["generations"][:10]:
        yield _row(f"generation {past['generation']}", "") + (
            f"{past['peers']} in the list, {_ago(past['age_seconds'])}"
        )


def status(settings: Local, as_json: bool) -> int:
    document = asyncio.run(ask(settings, "status"))
    show(document, as_json, _status_lines)
    return 0 if document["healthy"] else 1


def diff(settings: Local, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "diff")), as_json, _diff_lines)
    return 0


def explain(settings: Local, backend: str, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "explain", backend=backend)), as_json, _explain_lines)
    return 0
