"""Which entries go to nginx next, and which it has acknowledged.

Invariants:
 * `acknowledged` is what nginx is known to have. A name is UNSURE from when it is sent until the
   reply.
 * A name leaves `snapshot.pending` only when nginx has its entry, or has refused it.
Times are arguments: there is no clock here.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.entry import Entry
from endpointsync.model.reasons import Reason
from endpointsync.model.snapshot import LARGE_PEERS, REST_SECONDS_PER_PEER, Pending, Snapshot

UNSURE = Entry("", (), "", "")
# A push blocks a worker while it is checked, so a large change goes in pieces.
_MAX_ENTRIES = 250
_MAX_BYTES = 128 * 1024
# A rebuild blocks a worker for some microseconds a pod, so large backends share a budget: after a
# push, each waits for the sum of these times over all that are waiting. Small ones never wait.
_SECONDS_PER_HASHED_PEER = 150e-6
_MOST_SHARED_SECONDS = 2  # that others can make it wait; a busy controller posts every 3.3 s
_RETRY_REFUSED_SECONDS = 5
_NO_EVENT = Pending(revision=0)  # for a name that must be sent although it has not changed


class Batch(NamedTuple):
    """The entries of one push. None removes an entry."""

    entries: dict[str, Entry | None]
    wanted: dict[str, Entry | None]  # the snapshot's at that time, which a rejected one is not
    revision: int
    sent_at: float


class Outbox:
    """The difference between the snapshot and nginx, cut into pushes.

    `on_settled` is given the names that have been acknowledged, or have turned out to need no push.
    """

    def __init__(self, snapshot: Snapshot, on_settled: Callable[[Iterable[str]], None]) -> None:
        self.acknowledged: dict[str, Entry] = {}
        self.refused: dict[str, Reason] = {}
        self._snapshot = snapshot
        self._on_settled = on_settled
        self._under_way: dict[str, tuple[Entry | None, Entry | None]] = {}  # before and after
        self._not_before: dict[str, float] = {}
        self._shares: dict[str, float] = {}  # of the budget, for each large backend that is busy
        self._retry_at = -math.inf

    def possible(self, name: str) -> tuple[Entry | None, ...]:
        """The entries of which nginx has one, with None for no entry. Empty if we cannot tell."""
        entries = self._under_way.get(name) or (self.acknowledged.get(name),)
        return () if any(entry is UNSURE for entry in entries) else entries

    def start_from(self, found: Mapping[str, Entry | None]) -> None:
        """Takes all that nginx has. None stands for an entry that is dead but takes up room."""
        self.acknowledged = {name: entry or UNSURE for name, entry in found.items()}
        self._under_way = {}
        self.refused.clear()
        for name in (*self._snapshot.backends, *found):  # our own go first, then the leftovers
            entry = self._snapshot.entry(name)
            if entry == self.acknowledged.get(name):
                self._acknowledge(name, entry)  # the snapshot's copy, so that only one is stored
            else:
                self._snapshot.pending.setdefault(name, _NO_EVENT)

    def discard_pending(self, now: float) -> None:
        """For when we have no lease. `start_from` finds every difference again."""
        self._on_settled(self._snapshot.pending)
        self._snapshot.pending.clear()
        self._end_delays(now)

    def put_off(self, name: str, until: float) -> None:
        self._not_before[name] = until

    def next_due(self) -> float:
        """When a change that has been put off may go."""
        waiting = (at for name, at in self._not_before.items() if name in self._snapshot.pending)
        return min(waiting, default=math.inf)

    def heartbeat(self, now: float) -> Batch:
        return Batch({}, {}, self._snapshot.revision, now)

    def take(self, now: float) -> Batch:
        """The entries that are due, which the caller must send."""
        self._queue_refused(now)
        self._end_delays(now)
        entries, in_step = self._collect()
        for name in in_step:
            del self._snapshot.pending[name]
            self.refused.pop(name, None)
        self._on_settled(in_step)
        if not self._snapshot.pending:
            # An emptied dict keeps its size. After a start with 50,000 backends, walking it would
            # add 70 microseconds to each push.
            self._snapshot.pending.clear()
        self._under_way = {
            name: (self.acknowledged.get(name), entry) for name, entry in entries.items()
        }
        self.acknowledged.update(dict.fromkeys(entries, UNSURE))
        wanted = {name: self._snapshot.entry(name) for name in entries}
        return Batch(entries, wanted, self._snapshot.revision, now)

    def leaves_outdated(self, batch: Batch) -> bool:
        """Whether nginx will still have an outdated entry that is only waiting for room."""
        return any(
            name in self.acknowledged and name not in batch.entries and name not in self._not_before
            for name in self._snapshot.pending
        )

    def accept(self, batch: Batch, no_room: Collection[str], now: float) -> list[Pending]:
        """Takes nginx's acknowledgement. Returns the changes that are now in effect."""
        landed = []
        for name, entry in batch.entries.items():
            change = self._snapshot.pending.pop(name)
            self._acknowledge(name, None if name in no_room else entry)
            if name not in no_room and entry == batch.wanted[name]:
                self.refused.pop(name, None)
                landed.append(change)
            if self._snapshot.entry(name) != batch.wanted[name]:  # it has changed on the way
                self._snapshot.pending[name] = Pending(batch.revision + 1, batch.sent_at)
            if entry:
                self._space_out(name, entry, now)
        self._under_way = {}
        self._on_settled(batch.entries)
        return landed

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
                self._snapshot.pending.setdefault(name, _NO_EVENT)

    def _collect(self) -> tuple[dict[str, Entry | None], list[str]]:
        """As many pending entries as fit in a push, and the pending names that need none."""
        entries: dict[str, Entry | None] = {}
        in_step = []
        size = 0
        for name in self._snapshot.pending:
            entry = self._snapshot.entry(name)
            if self.refused.get(name) is Reason.REJECTED and name in self.acknowledged:
                entry = None  # the one that nginx had before must go
            if entry == self.acknowledged.get(name):
                in_step.append(name)
            elif name not in self._not_before:
                entries[name] = entry
                size += entry.size if entry else 0
                if len(entries) == _MAX_ENTRIES or size >= _MAX_BYTES:
                    break
        return entries, in_step

    def _acknowledge(self, name: str, entry: Entry | None) -> None:
        if entry:
            self.acknowledged[name] = entry
        else:
            self.acknowledged.pop(name, None)

    def _space_out(self, name: str, entry: Entry, now: float) -> None:
        count = peers.size(entry.peers)
        backend = self._snapshot.backends.get(name)
        if backend and count >= LARGE_PEERS:
            each = _SECONDS_PER_HASHED_PEER if backend.definition.hashed else REST_SECONDS_PER_PEER
            self._shares = {n: s for n, s in self._shares.items() if self._is_busy(n)}
            self._shares[name] = own = count * each
            shared = min(sum(self._shares.values()), _MOST_SHARED_SECONDS)
            self.put_off(name, now + max(own, shared))

    def _is_busy(self, name: str) -> bool:
        return name in self._not_before or name in self._snapshot.pending
