"""`endpointsync diff`: prints where the sidecar's lists of pods differ from the controller's.

The running sidecar computes the answer, and this file turns it into text, also for `fleet`. `fleet`
may pass in the answer of an older replica, so the newer fields are read with `get`.

A *peer* is a pod's "address:port". A ready pod is *withheld* until nginx has loaded a changed
Ingress, ConfigMap or Service, and *ejected* while it accepts no connection.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import text
from endpointsync.commands.client import ask, show
from endpointsync.config.local import LocalSettings


def difference_lines(difference: Any) -> Iterator[str]:
    withheld = difference.get("withheld")
    for peer in difference["only_ours"]:
        yield f"  + {peer}  missing from the controller's list"
    ejected = "ejected, but " if difference["in_effect"] else "would be ejected, but "
    for peer in difference["only_controller"]:
        why = ejected if peer in difference["ejected"] else ""
        yield f"  - {peer}  {why}still in the controller's list"
    for title, detail in text.withheld(withheld, difference["in_effect"]) if withheld else ():
        yield f"  {title}: {detail}"


def _diff_lines(diff: Any) -> Iterator[str]:
    yield from text.unhealthy(diff["problem"])
    for each in diff["differences"]:
        behind = each["behind_seconds"]
        lag = f", the controller is {text.duration(behind)} behind" if behind else ""
        yield f"{each['backend']} ({each['service']}){lag}"
        yield from difference_lines(each)
    if diff["differences"]:
        return
    if not diff["complete"]:
        yield "Whether a list differs from the controller's is not known."
    elif not diff["compared"]:
        yield "There is no list to compare: no backend is ours."
    else:
        yield "No list differs from the controller's."


def diff(settings: LocalSettings, as_json: bool) -> int:
    show(asyncio.run(ask(settings, "diff")), as_json, _diff_lines)
    return 0
