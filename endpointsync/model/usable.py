"""From a backend's fresh list to the pods that nginx may use.

Outside a wait those are the fresh ones. While a backend waits for its rules:
 * it gains no address or port that the controller does not list;
 * it keeps the pods that it has and that still serve, terminating ones included;
 * it loses a pod that stops serving, or whose address and port turn up as another pod's.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.dropped import Dropped, Fate
from endpointsync.model.objects import State
from endpointsync.model.resolve import Lists


class Usable(NamedTuple):
    """The lists of an entry. entry.py says what each is."""

    peers: str
    draining: str
    last_resort: str = ""
    unready: str = ""
    gated: str = ""


def _addresses(found: list[str]) -> str:
    return " ".join(sorted(filter(peers.is_pod_address, set(found))))


def _while_waiting(fresh: Lists, had: str, listed: str, dropped: Mapping[str, Dropped]) -> Usable:
    ready = fresh.peers.split()
    kept = dict.fromkeys(p for p in had.split() if p not in dropped or dropped[p].serves)
    used = set(map(peers.address_of, kept))
    for peer in listed.split():
        pod = dropped.get(peer)
        if pod is None or (pod.state is State.READY and pod.address not in used):
            kept[peer] = None
    gated = {peers.address_of(peer) for peer in ready if peer not in kept}
    return Usable(
        " ".join(filter(peers.is_pod_peer, kept)),
        " ".join(p for p in fresh.draining.split() if p in dropped and p not in kept),
        gated=" ".join(sorted(gated)),
    )


def usable(
    fresh: Lists,
    had: str,
    listed: str,
    dropped: Mapping[str, Dropped],
    terminating: Set[str],
    *,
    waiting: bool,
    blind: bool,
    sticky: bool,
) -> Usable:
    """`had` is our last list, and `listed` the controller's. `dropped` has every peer of those that
    is not a fresh one. A post that we have yet to read may list any `terminating` address."""
    found = _while_waiting(fresh, had, listed, dropped) if waiting else Usable(*fresh)
    if not (dropped or terminating):
        return found
    in_use = set(found.peers.split()) if waiting else ()
    # A blind sidecar may have missed that a pod is back, as when a new selector is undone.
    spare = [
        pod
        for peer, pod in dropped.items()
        if peer not in in_use
        and pod.state is not Fate.TAKEN
        and (pod.in_slices or (pod.is_listed and (waiting or blind)))
    ]
    others = terminating - {pod.address for pod in dropped.values()}
    last_resort = _addresses([*others, *[pod.address for pod in spare]])
    unready = _addresses([p.address for p in spare if p.state is State.UNREADY]) if sticky else ""
    return Usable(found.peers, found.draining, last_resort, unready, found.gated)
