"""Says which pods nginx sends a backend's requests to, for `explain`, `diff` and `/wait`.

nginx decides that by itself, in view.lua and covered_pods.lua, and no request depends on this file.
It repeats their rules because the sidecar must answer for many backends without asking nginx, and
also in shadow mode, when nginx has none of our lists. tests/unit/test_view.py runs both on the same
generated backends.

A *peer* is a pod's "address:port". The *entry* is the sidecar's record of the backend, and `listed`
has the peers that the ingress controller has given nginx.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from endpointsync.model import peers, pods
from endpointsync.model.entry import Entry
from endpointsync.model.pods import Status


class View(NamedTuple):
    in_full_use: list[str]  # the pods over which requests are balanced
    last_resort: list[str]  # those for a request that has none of the others left

    def first_try(self, entry: Entry, is_canary: bool) -> list[str]:
        """The pods to which a request's first try may go. Ejected pods are left out, unless that
        leaves none. A canary without a pod in full use leaves the first try to its primary."""
        ejected = peers.as_set(entry.ejected)
        usable = [peer for peer in self.in_full_use if peer not in ejected] or self.in_full_use
        return usable if usable or is_canary else self.last_resort


def of_uncovered_requests(entry: Entry, listed: str) -> View:
    """The pods for a request that no pending change of an Ingress or a Service can affect."""
    ours = peers.as_set(entry.peers)
    spare = [peer for peer in peers.with_addresses(listed, entry.last_resort) if peer not in ours]
    return View(entry.peers.split(), spare)


def _addresses(found: Iterable[str]) -> set[str]:
    return set(map(peers.address_of, found))


def of_covered_requests(entry: Entry, listed: str, born_before: float, left_from: float) -> View:
    """The pods for a request that a change can affect which nginx has yet to load.

    Pods that the controller does not list count only if they became ready before the resource
    version `born_before`. Pods that have left the sidecar's list, such as terminating ones, stay in
    full use only if they left at the version `left_from` or later.
    """
    ours, is_listed = peers.as_set(entry.peers), peers.as_set(listed)
    removed, listed_addresses = pods.read(entry).removed, _addresses(is_listed)
    full = [
        peer
        for peer, born in pods.versions_of_births(entry)
        if peer in is_listed or born < born_before or born_before == math.inf
    ]
    for peer, pod in removed.items():
        has_served = pod.status is Status.SERVING and 0 < pod.born < born_before
        if has_served and pod.left >= left_from and peers.address_of(peer) not in listed_addresses:
            full.append(peer)

    # Now the pods that only the controller lists.
    on_another_port = _addresses(ours) - _addresses(full)
    fallbacks, spare, gone = set(entry.last_resort.split()), [], []
    for peer in listed.split():
        record, address = removed.get(peer), peers.address_of(peer)
        if peer in ours or (record and record.status is Status.TAKEN):
            continue
        if address in on_another_port or (record and record.in_slices and record.left >= left_from):
            full.append(peer)
        elif record.in_slices if record else address in fallbacks:
            spare.append(peer)
        elif record:
            gone.append(peer)
    if not full:
        return View(full, spare or gone)

    status = {peer: pod.status for peer, pod in removed.items()}
    if any(status.get(peer) not in (Status.STOPPED, Status.KEPT) for peer in full):
        return View(full, spare)
    # No slice shows that any of them still serves, so the terminating pods are at least as good.
    stopped = [peer for peer in spare if status.get(peer) is Status.STOPPED]
    return View(full + [peer for peer in spare if peer not in stopped], stopped)
