"""Describes a change of a backend for `history` and the log: which pods came or went, and why.

The input is a `Step`, which has the backend's state before and after the sidecar has recomputed it.
A *peer* is a pod's "address:port". `is_enforced` is false in shadow mode, where the sidecar only
watches, so the texts then say what would have happened.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.objects import NO_NAME, Slice, State
from endpointsync.model.reasons import MEANING
from endpointsync.model.steps import BackendSummary, Step

MOST_PODS = 100  # a change names at most this many pods that came, and as many that went
READY, COLD = "ready", "ready, but failed a request in its first seconds"
_NOTHING = BackendSummary()
_EJECTION = "no longer ejected", "ejected"
_EJECTION_IN_SHADOW = "would have been brought back", "would have been ejected"
_WHY_OUT = {
    State.READY: "port or zone changed",
    State.DRAINING: "terminating",
    State.STOPPING: "terminating",
    State.UNREADY: "not ready",
    State.INVALID: "not a pod address",
}
# While a Service is being deleted, its pods stay in use until the ingress controller catches up. If
# one goes although the leftover slices call it ready, another Service's slices are the cause.
_WHY_OUT_OF_KEPT = _WHY_OUT | {State.READY: "reused or not ready elsewhere"}


class Pod(NamedTuple):
    peer: str
    pod: str
    node: str
    reason: str


class _Named(NamedTuple):
    pod: str
    node: str
    state: State | None


_UNKNOWN = _Named(NO_NAME, NO_NAME, None)


@dataclass(slots=True)
class HistoryItem:
    at: float
    backend: str
    size: int | None  # the number of ready pods afterwards; None if it is left to the controller
    note: str  # what has happened to the backend itself
    came: str  # a line for each Pod; one string takes a third of the memory of a list
    went: str
    unnamed: int  # how many pods are left out because of MOST_PODS
    awaited: bool  # the ingress controller has yet to send nginx this change, as far as we know
    caught_up_at: float | None = None  # when the controller did send it
    empty_for: float | None = None  # seconds that the backend had been without a ready pod


def pods(lines: str) -> list[Pod]:
    return [Pod(*line.split(" ", 3)) for line in lines.splitlines()]


def _lines(listed: Iterable[Pod]) -> str:
    return "\n".join(map(" ".join, listed))


def _look_up(
    wanted: list[str], slices: tuple[Slice, ...], others: tuple[Slice, ...]
) -> dict[str, _Named]:
    """Finds the pod name, node and state of each wanted peer in `slices`.

    The slices that are not also in `others` are the ones that have changed, so they are searched
    first.
    """
    if not wanted:
        return {}
    missing: dict[str, list[str]] = {}
    for peer in wanted:
        missing.setdefault(peers.address_of(peer), []).append(peer)
    if len(slices) > 1:
        shared = set(map(id, others))
        slices = tuple(sorted(slices, key=lambda each: id(each) in shared))
    found = {}
    for each in slices:
        if not missing:
            break
        for endpoint, pod, node in each.named():
            if endpoint.address in missing:
                for peer in missing.pop(endpoint.address):
                    found[peer] = _Named(pod, node, endpoint.state)
    return found


def moved(before: str | None, after: str | None) -> tuple[list[str], list[str]]:
    """Compares two lists, and returns the peers that came and those that went."""
    if after is None or before == after:
        return [], []
    old, new = (set(each.split()) for each in peers.without_common_ends(before or "", after))
    return sorted(new - old), sorted(old - new)


def _reason_note(before: BackendSummary, after: BackendSummary, is_enforced: bool) -> str:
    if after.withholding:
        are = "are" if is_enforced else "would be"
        label = after.withholding.label
        return f"{after.reason}: new pods {are} held back until nginx has loaded {label}"
    if after.reason:
        return f"{after.reason}: {MEANING[after.reason]}"
    return "no pod is held back any more" if before.withholding else "we follow its pods again"


def _note(step: Step, is_enforced: bool) -> str:
    if step.after is None:
        return "the controller has removed it"
    notes = [] if step.before else ["the controller has added it"]
    if step.after.reason is not (before := step.before or _NOTHING).reason:
        notes.append(_reason_note(before, step.after, is_enforced))
    return "; ".join(notes)


def describe(step: Step, is_enforced: bool) -> HistoryItem:
    before, after = step.before or _NOTHING, step.after or _NOTHING
    entering, leaving = moved(before.our_peers, after.our_peers)
    came: dict[str, str | None] = dict.fromkeys(entering, READY)
    went: dict[str, str | None] = dict.fromkeys(leaving)  # None: the reason is looked up below
    if after.our_peers is not None and before.ejected != after.ejected:
        ejected, readmitted = moved(before.ejected, after.ejected)
        back, out = _EJECTION if is_enforced else _EJECTION_IN_SHADOW
        came |= {peer: back for peer in readmitted if peer not in went}
        went |= dict.fromkeys(ejected, out)
    shown_came, shown_went = list(came)[:MOST_PODS], list(went)[:MOST_PODS]
    present = _look_up(shown_came + shown_went, after.slices, before.slices)
    earlier = _look_up(shown_went, before.slices, after.slices)
    why_out = _WHY_OUT_OF_KEPT if after.is_kept else _WHY_OUT

    def pod(peer: str, reason: str | None, named: dict[str, _Named]) -> Pod:
        state = present.get(peer, _UNKNOWN).state
        why = reason or (why_out[state] if state else "removed")
        return Pod(peer, named.get(peer, _UNKNOWN).pod, named.get(peer, _UNKNOWN).node, why)

    return HistoryItem(
        step.at,
        step.backend,
        size=None if after.our_peers is None else peers.size(after.our_peers),
        note=_note(step, is_enforced),
        came=_lines([pod(peer, came[peer], present) for peer in shown_came]),
        went=_lines([pod(peer, went[peer], earlier) for peer in shown_went]),
        unnamed=len(came) + len(went) - len(shown_came) - len(shown_went),
        awaited=step.is_change,
    )
