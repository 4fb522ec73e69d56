"""Builds the answer to /backends: a row for each nginx backend that passes the caller's filters.

A backend is one port of one Service. The sidecar ("ours", kept in the backend's `entry`) and the
ingress controller (in its `controller_backend`) each have a list of its pods. The state is `held`
if nginx uses the sidecar's list, `observed` if that list is only measured, and `controller` if the
sidecar leaves the backend alone. A *plane* is nginx's http or stream subsystem.
"""

import heapq
import operator
from collections.abc import Iterable, Mapping
from functools import partial

from pydantic import TypeAdapter, ValidationError

from endpointsync.api import health
from endpointsync.api.diagnosis import diagnose
from endpointsync.api.search import Found
from endpointsync.api.status import Document
from endpointsync.api.survey import differs, state_of
from endpointsync.model import peers
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support.timing import paced

# The limit for one answer. The command that reads it runs under the sidecar's memory limit.
MOST_ROWS = 5000
STATES = ("held", "observed", "controller")
_SWITCHES = ("empty", "failing", "differing")
_SWITCH = TypeAdapter(bool)
_NAME = operator.attrgetter("name")


def read_filters(query: Mapping[str, str]) -> dict[str, str]:
    """Returns the filters in a query string. A true-or-false filter that is false is left out of
    the result. Raises ValueError for an invalid value."""
    filters = {"namespace": query.get("namespace", ""), "state": query.get("state", "")}
    if filters["state"] not in ("", *STATES):
        raise ValueError(f"state must be one of {', '.join(STATES)}")
    for name in _SWITCHES:
        try:
            if _SWITCH.validate_python(query.get(name) or False):
                filters[name] = "true"
        except ValidationError:
            raise ValueError(f"{name} must be true or false") from None
    return filters


def _everything(sidecar: Sidecar) -> Iterable[Found]:
    """Returns all backends in order of name. The names are copied, because other tasks may change
    the index while the caller iterates."""
    planes = [map(partial(Found, each), list(each.snapshot.index.names)) for each in sidecar.planes]
    return heapq.merge(*planes, key=_NAME)


def _row(sidecar: Sidecar, found: Found) -> Document:
    backend = found.backend
    state, reason = state_of(found.plane, found.name, found.plane.holding)
    wrong = diagnose(found.plane, found.name, sidecar.timeline.failures)
    return {
        "backend": found.name,
        "plane": found.plane.name,
        "service": backend.service or None,
        "state": state,
        "reason": reason,
        "canary": backend.controller_backend.canary is not None,
        "ours": len(backend.entry.usable) if backend.entry else None,
        "controller": peers.size(backend.controller_backend.peers),
        "differs": differs(backend),
        "failing": bool(wrong and wrong.is_total),
        "diagnosis": wrong and wrong.sentence,
    }


def _passes(row: Document, filters: Mapping[str, str]) -> bool:
    namespace = filters.get("namespace", "").strip().lower()
    if row["service"]:
        is_inside = row["service"].startswith(f"{namespace}/")
    else:
        # No Service is confirmed, so only the backend's name shows its namespace. A stream
        # backend's name starts with "tcp-" or "udp-".
        is_inside = row["backend"][4 if row["plane"] == "stream" else 0 :].startswith(
            namespace + "-"
        )
    ready = row["controller"] if row["ours"] is None else row["ours"]
    return (
        (is_inside or not namespace)
        and (filters.get("state") or row["state"]) == row["state"]
        and (ready == 0 or not filters.get("empty"))
        and (row["differs"] or not filters.get("differing"))
        and (bool(row["diagnosis"]) or not filters.get("failing"))
    )


async def table(
    sidecar: Sidecar, found: list[Found] | None, filters: Mapping[str, str]
) -> Document:
    """Returns the answer for the backends in `found`, or for all if that is None."""
    rows: list[Document] = []
    matching, total, is_filtered = 0, 0, any(filters.values())
    async for each in paced(_everything(sidecar) if found is None else sorted(found, key=_NAME)):
        snapshot = each.plane.snapshot
        # Other tasks run during this loop, so a backend may be gone by now. One that the controller
        # has removed is kept only for workers from before a reload.
        if each.name in snapshot.backends and each.name not in snapshot.index.removed:
            total += 1
            if matching >= MOST_ROWS and not is_filtered:
                matching += 1  # Its row would be neither shown nor tested.
            elif _passes(row := _row(sidecar, each), filters):
                matching += 1
                if matching <= MOST_ROWS:
                    rows.append(row)
    problem = health.problem(sidecar)
    return {"problem": problem, "backends": rows, "matching": matching, "total": total}
