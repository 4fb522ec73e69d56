"""Decides which pod lists go to nginx next, and records which ones nginx has acknowledged.

An *entry* is the sidecar's pod list for one backend. The *snapshot* has the entries that nginx
should have, and `snapshot.unpushed` names the backends whose entry has changed. A *push* is one
request that sends a batch of entries. nginx may *refuse* an entry, as invalid or for lack of room.
That backend then uses the controller's addresses, and its entry is offered again every 5 s.

Invariants:
 * `acknowledged` is what nginx is known to have. A backend's entry there is UNSURE from when it is
   sent until the reply, so that it is sent again if the reply is lost.
 * While the sidecar has the *lease*, under which nginx uses its entries, a backend leaves
   `snapshot.unpushed` only when nginx has its entry or has refused it.

This file reads no clock: callers pass the time in.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.entry import Entry
from endpointsync.model.reasons import Reason
from endpointsync.model.snapshot import DEBOUNCE_SECONDS_PER_PEER, LARGE_PEERS, Snapshot, Unpushed

UNSURE = Entry("", (), "", "")
# An nginx worker serves no request while it checks a push, so a large change goes in several.
_MAX_ENTRIES = 250
_MAX_BYTES = 128 * 1024
# After a push, each worker rebuilds the backend's balancer, which blocks it for some microseconds
# for each pod, and longer with a hash ring. So pushes of large backends are rate limited. Each has
# a *share* of time in proportion to its pods, and after a push waits for the sum of the shares of
# all large backends that are changing. Small backends never wait.
_SECONDS_PER_HASHED_PEER = 150e-6
# The longest that other backends can make one wait. It is less than the 3.3 s between the updates
# of a busy controller.
_MOST_SHARED_SECONDS = 2
_RETRY_REFUSED_SECONDS = 5
# This marks a backend whose entry must be sent although no event has changed it.
_NO_EVENT = Unpushed(revision=0)


class Batch(NamedTuple):
    """The entries of one push, by backend. None removes an entry. `revision` is the snapshot's
    count of changes when the batch was made."""

    entries: dict[str, Entry | None]
    # The snapshot's entries when the batch was made. They differ from `entries` only where nginx
    # has rejected the wanted entry, and the push removes the old one instead.
    wanted: dict[str, Entry | None]
    revision: int
    sent_at: float


class Outbox:
    """Tracks the difference between the snapshot and nginx, and cuts it into pushes.

    `on_settled` is given the backends whose entries nginx has acknowledged, or which have turned
    out to need no push.
    """

    def __init__(self, snapshot: Snapshot, on_settled: Callable[[Iterable[str]], None]) -> None:
        self.acknowledged: dict[str, Entry] = {}
        self.refused: dict[str, Reason] = {}
        self._snapshot = snapshot
        self._on_settled = on_settled
        # For each backend in the push that has no reply yet, its entry before and after that push.
        self._under_way: dict[str, tuple[Entry | None, Entry | None]] = {}
        self._not_before: dict[str, float] = {}
        # The share, in seconds, of each large backend that is changing.
        self._shares: dict[str, float] = {}
        self._retry_at = -math.inf

    def possible(self, name: str) -> tuple[Entry | None, ...]:
        """Returns the entries that nginx may have for a backend: one, or two during a push. None
        stands for no entry. The result is empty if we cannot tell."""
        entries = self._under_way.get(name) or (self.acknowledged.get(name),)
        return () if any(entry is UNSURE for entry in entries) else entries

    def start_from(self, found: Mapping[str, Entry | None]) -> None:
        """Starts over from the entries that were read from nginx, and queues every difference.

        None stands for an entry from a lapsed lease, which nginx ignores but still stores.
        """
        self.acknowledged = {name: entry or UNSURE for name, entry in found.items()}
        self._under_way = {}
        self.refused.clear()
        # Traffic waits for the backends on which the controller is behind, so those are queued
        # first. The leftovers that must be removed come last.
        for name in (*self._snapshot.index.differing, *self._snapshot.backends, *found):
            entry = self._snapshot.entry(name)
            if entry == self.acknowledged.get(name):
                # The two are equal. Keeping the snapshot's object saves the memory of the other.
                self._acknowledge(name, entry)
            else:
                self._snapshot.unpushed.setdefault(name, _NO_EVENT)

    def discard_unpushed(self, now: float) -> None:
        """Empties the queue, for when we have no lease and push nothing. After the next claim,
        `start_from` finds every difference again."""
        self._on_settled(self._snapshot.unpushed)
        self._snapshot.unpushed.clear()
        self._end_delays(now)

    def delay(self, name: str, until: float) -> None:
        """Keeps a backend's entry from being pushed before `until`."""
        self._not_before[name] = until

    def next_due(self) -> float:
        """Returns when the first change that has been delayed may be pushed."""
        delayed = (at for name, at in self._not_before.items() if name in self._snapshot.unpushed)
        return min(delayed, default=math.inf)

    def heartbeat(self, now: float) -> Batch:
        """Returns a batch without entries, whose push only renews the lease."""
        return Batch({}, {}, self._snapshot.revision, now)

    def take(self, now: float) -> Batch:
        """Returns the entries that are due. The caller must send them, as they are now UNSURE."""
        self._queue_refused(now)
        self._end_delays(now)
        entries, up_to_date = self._collect()
        for name in up_to_date:
            del self._snapshot.unpushed[name]
            self.refused.pop(name, None)
        self._on_settled(up_to_date)
        if not self._snapshot.unpushed:
            # An emptied dict keeps its size. After a start with 50,000 backends, walking it would
            # add 70 microseconds to each push.
            self._snapshot.unpushed.clear()
        self._under_way = {
            name: (self.acknowledged.get(name), entry) for name, entry in entries.items()
        }
        self.acknowledged.update(dict.fromkeys(entries, UNSURE))
        wanted = {name: self._snapshot.entry(name) for name in entries}
        return Batch(entries, wanted, self._snapshot.revision, now)

    def leaves_outdated(self, batch: Batch) -> bool:
        """Whether nginx will still have an outdated entry after this batch, because the batch was
        full. Entries that have been delayed on purpose do not count."""
        return any(
            name in self.acknowledged and name not in batch.entries and name not in self._not_before
            for name in self._snapshot.unpushed
        )

    def accept(self, batch: Batch, no_room: Collection[str], now: float) -> list[Unpushed]:
        """Notes that nginx has accepted a push, apart from the entries in `no_room`. Returns the
        changes that are now in effect."""
        applied = []
        for name, entry in batch.entries.items():
            change = self._snapshot.unpushed.pop(name)
            self._acknowledge(name, None if name in no_room else entry)
            if name not in no_room and entry == batch.wanted[name]:
                self.refused.pop(name, None)
                applied.append(change)
            # The entry has changed again while the push was under way.
            if self._snapshot.entry(name) != batch.wanted[name]:
                self._snapshot.unpushed[name] = Unpushed(batch.revision + 1, batch.sent_at)
            if entry:
                self._rate_limit(name, entry, now)
        self._under_way = {}
        self._on_settled(batch.entries)
        return applied

    def refuse(self, name: str, reason: Reason, now: float) -> bool:
        """Notes that nginx does not take this entry. Returns whether that is new."""
        if self.refused.get(name) is reason:
            return False
        self.refused[name] = reason
        self._retry_at = now + _RETRY_REFUSED_SECONDS
        return True

    def _end_delays(self, now: float) -> None:
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}

    def _queue_refused(self, now: float) -> None:
        if self.refused and now >= self._retry_at:
            self._retry_at = now + _RETRY_REFUSED_SECONDS
            for name in self.refused:
                self._snapshot.unpushed.setdefault(name, _NO_EVENT)

    def _collect(self) -> tuple[dict[str, Entry | None], list[str]]:
        """Returns as many pending entries as fit in a push, and the pending backends for which
        nginx has the right entry already."""
        entries: dict[str, Entry | None] = {}
        up_to_date = []
        size = 0
        for name in self._snapshot.unpushed:
            entry = self._snapshot.entry(name)
            if self.refused.get(name) is Reason.REJECTED and name in self.acknowledged:
                # nginx has rejected the new entry, so its outdated one must be removed.
                entry = None
            if entry == self.acknowledged.get(name):
                up_to_date.append(name)
            elif name not in self._not_before:
                entries[name] = entry
                size += entry.size if entry else 0
                if len(entries) == _MAX_ENTRIES or size >= _MAX_BYTES:
                    break
        return entries, up_to_date

    def _acknowledge(self, name: str, entry: Entry | None) -> None:
        if entry:
            self.acknowledged[name] = entry
        else:
            self.acknowledged.pop(name, None)

    def _rate_limit(self, name: str, entry: Entry, now: float) -> None:
        """Applies the rate limit to a backend that has just been pushed, if it is large."""
        count = peers.size(entry.peers)
        backend = self._snapshot.backends.get(name)
        if backend and count >= LARGE_PEERS:
            each = (
                _SECONDS_PER_HASHED_PEER
                if backend.controller_backend.hashed
                else DEBOUNCE_SECONDS_PER_PEER
            )
            self._shares = {n: s for n, s in self._shares.items() if self._is_busy(n)}
            self._shares[name] = own = count * each
            shared = min(sum(self._shares.values()), _MOST_SHARED_SECONDS)
            self.delay(name, now + max(own, shared))

    def _is_busy(self, name: str) -> bool:
        return name in self._not_before or name in self._snapshot.unpushed
