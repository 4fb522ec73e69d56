"""Brings nginx to the snapshot, one push at a time, and keeps the lease.

Invariants:
 * `held` is what nginx is known to hold. A name is UNSURE from when it is sent until the reply.
 * A name leaves `snapshot.pending` only when its entry is what nginx holds, or nginx refused it.
 * We claim only with a proven view and, once fenced, not while the other writer's lease is alive.
"""

import enum
import math
import secrets
import time
from collections.abc import Callable

from endpointsync.compute import peers
from endpointsync.compute.backend import Entry
from endpointsync.compute.reasons import Reason
from endpointsync.compute.snapshot import Change, Snapshot
from endpointsync.dataplane.nginx import Channel, NginxError, Reply
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, Backoff, paced

UNSURE = Entry("", (), "", "")
# A push blocks a worker while it is checked, so a large change goes in pieces.
_MAX_ENTRIES, _MAX_BYTES = 250, 128 * 1024
# A rebuild blocks a worker for up to 10 microseconds a pod, or 30 if the backend has a hash ring.
# Allow that a fifth of the time. Small backends are not spaced at all.
_SECONDS_PER_PEER, _SECONDS_PER_HASHED_PEER, _LARGE = 50e-6, 150e-6, 200
_RETRY_REFUSED_SECONDS = 5


class Stance(enum.Enum):
    HOLD = enum.auto()  # the view is proven
    KEEP = enum.auto()  # it is not: keep a lease that we have, but make no claim
    WATCH = enum.auto()  # hold nothing


class Pusher:
    def __init__(self, snapshot: Snapshot, channel: Channel, stance: Callable[[], Stance]) -> None:
        self.writer = secrets.token_hex(8)
        self.lease_seconds = 10.0
        self.held: dict[str, Entry] = {}
        self.refused: dict[str, Reason] = {}
        self.reply: Reply | None = None
        self.replied_at = self.renewed_at = -math.inf
        self.error = ""
        self.pushes = self.entries_pushed = 0
        self.alarm = Alarm()
        self.on_reply: Callable[[Reply], None] = lambda reply: None
        self._snapshot, self._channel, self._stance = snapshot, channel, stance
        self._plane = "stream" if snapshot.stream else "http"
        self._has_claimed = self._inventoried = self._reading_entries = False
        self._not_before: dict[str, float] = {}
        self._retry_at = 0.0
        snapshot.on_change = self._on_change

    @property
    def leased(self) -> bool:
        """Whether the last reply showed a live lease of ours."""
        return bool(self.reply and self.reply.writer == self.writer and self.reply.lease_ms)

    @property
    def holding(self) -> bool:
        """Whether `held` is in effect, as far as we can know."""
        lease_end = self.replied_at + self.reply.lease_ms / 1000 if self.reply else 0
        return self.leased and self._inventoried and time.monotonic() < lease_end

    def resynchronise(self) -> None:
        """Has nginx's entries read again, and every difference pushed."""
        self._inventoried = False
        self.alarm.set()

    def _on_change(self) -> None:
        if self.leased:  # without a lease there is nothing to push, and no need to ask nginx
            self.alarm.set()

    async def run(self) -> None:
        backoff = Backoff(0.02, 0.5)
        while True:
            try:
                wait = await self.step()
                self.error = ""
                backoff.reset()
            except NginxError as error:
                if str(error) != self.error:
                    logs.warning("nginx is out of step", plane=self._plane, error=str(error))
                self.error = str(error)
                await Alarm().sleep(backoff.delay())
            else:
                if wait > 0:
                    await self.alarm.sleep(wait)

    async def step(self) -> float:
        """Does the next thing that is due. Returns how long nothing more will be."""
        # Replies are also how we learn of the controller's posts, so one is due every second.
        beat = min(1.0, self.lease_seconds / 4)
        if not self.leased:
            return beat if await self._claim() else 0
        if self._stance() is Stance.WATCH:
            await self.release()
        elif not self._inventoried:
            await self._take_inventory()
        else:
            now = time.monotonic()
            if batch := self._batch(now):
                await self._push(batch)
            elif now < self.renewed_at + beat:
                spaced = [at for n, at in self._not_before.items() if n in self._snapshot.pending]
                return min([self.renewed_at + beat, *spaced]) - now
            else:
                await self._push({})
        return 0

    async def release(self) -> None:
        """Hands everything back to the controller at once, unless another writer has the lease."""
        await self._call("state")
        if self.leased:
            await self._call("release", {})
            logs.info("handed every backend back to the controller", plane=self._plane)

    async def _call(self, route: str, message: object = None) -> Reply:
        sent = time.monotonic()
        self.reply = await self._channel.call(route, message)
        self.replied_at = sent
        self._inventoried &= self.leased
        self.on_reply(self.reply)
        return self.reply

    async def _claim(self) -> bool:
        """Claims the next epoch if we may. Returns whether we must wait."""
        state = await self._call("state")
        if self.leased:  # the reply to our claim was lost
            self._has_claimed = True
            return False
        # The stance is read after the state, so a pause in between either shows or fences us.
        if self._stance() is not Stance.HOLD or (self._has_claimed and state.lease_ms):
            self._snapshot.pending.clear()  # the inventory after a claim finds every difference
            return True
        claim = {"instance": state.instance, "epoch": state.epoch + 1, "writer": self.writer}
        reply = await self._call("claim", claim | {"lease_ms": int(self.lease_seconds * 1000)})
        if reply.accepted:
            self._has_claimed = True
            logs.info("claimed", plane=self._plane, instance=reply.instance, epoch=reply.epoch)
        return False

    async def _take_inventory(self) -> None:
        # An empty push first: it renews an inherited lease, and outdates any push still under way.
        # But only once, or failing to read the entries would keep them in effect for ever.
        if not (self._reading_entries or await self._push({})):
            return
        self._reading_entries = True
        found, snapshot = await self._channel.entries(), self._snapshot
        self._reading_entries = False
        async for name, entry in paced(found.items()):
            if entry and entry != snapshot.entry(name):
                snapshot.inherit(name, entry, time.monotonic())
        self.held = {name: entry or UNSURE for name, entry in found.items()}
        self.refused.clear()
        # Our own lists go first, and the leftovers after them.
        for name in (*snapshot.backends, *found):
            if self.held.get(name) == (entry := snapshot.entry(name)):
                self._settle(name, entry)
            else:
                snapshot.pending.setdefault(name, Change(0))
        self._inventoried = True

    def _settle(self, name: str, entry: Entry | None) -> None:
        if entry:
            self.held[name] = entry
        else:
            self.held.pop(name, None)

    def _batch(self, now: float) -> dict[str, Entry | None]:
        pending = self._snapshot.pending
        if not pending:
            pending.clear()  # an emptied dict keeps its size, and a loop would walk all of it
        if self.refused and now >= self._retry_at:
            self._retry_at = now + _RETRY_REFUSED_SECONDS
            for name in self.refused:
                pending.setdefault(name, Change(0))
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}
        batch: dict[str, Entry | None] = {}
        size, settled = 0, []
        for name in pending:
            entry = self._snapshot.entry(name)
            if entry and self.refused.get(name) is Reason.REJECTED and name in self.held:
                entry = None  # what it held before must go
            if entry == self.held.get(name):
                settled.append(name)
            elif name not in self._not_before:
                batch[name] = entry
                size += len(entry.peers) + len(entry.draining) if entry else 0
                if len(batch) == _MAX_ENTRIES or size >= _MAX_BYTES:
                    break
        for name in settled:
            del pending[name]
            self.refused.pop(name, None)
        return batch

    async def _push(self, batch: dict[str, Entry | None]) -> bool:
        assert self.reply
        wanted = {name: self._snapshot.entry(name) for name in batch}
        sent_generation, sent_at = self._snapshot.generation, time.monotonic()
        self.held.update(dict.fromkeys(batch, UNSURE))
        message = {
            "instance": self.reply.instance,
            "epoch": self.reply.epoch,
            "base": self.reply.generation,
            "generation": self.reply.generation + 1,
            "lease_ms": int(self.lease_seconds * 1000),
            "entries": {name: entry and entry._asdict() for name, entry in batch.items()},
        }
        try:
            reply = await self._call("push", message)
        except NginxError as error:
            metrics.PUSH_RESULTS[self._plane, "error"].inc()
            if error.backend not in batch:
                raise
            self._refuse(error.backend, Reason.REJECTED, str(error))
            return False
        result = "conflict" if not reply.accepted else "applied" if batch else "heartbeat"
        metrics.PUSH_RESULTS[self._plane, result].inc()
        if not reply.accepted:
            return False
        self.renewed_at, now = sent_at, time.monotonic()
        self.pushes += bool(batch)
        self.entries_pushed += len(batch)
        for name, entry in batch.items():
            self._settle(name, None if name in reply.no_room else entry)
            change = self._snapshot.pending.pop(name)
            if name in reply.no_room:
                self._refuse(name, Reason.NO_ROOM, "raise ENDPOINTSYNC_DICT_SIZE")
            elif entry == wanted[name]:
                self.refused.pop(name, None)
                metrics.observe_change(change, now)
            if self._snapshot.entry(name) != wanted[name]:
                self._snapshot.pending[name] = Change(sent_generation + 1, sent_at)
            if entry and (size := peers.size(entry.peers)) >= _LARGE:
                self._not_before[name] = now + size * self._seconds_per_peer(name)
        if batch:
            logs.debug("pushed", plane=self._plane, generation=reply.generation, names=list(batch))
        return True

    def _seconds_per_peer(self, name: str) -> float:
        backend = self._snapshot.backends.get(name)
        hashed = backend and backend.definition.hashed
        return _SECONDS_PER_HASHED_PEER if hashed else _SECONDS_PER_PEER

    def _refuse(self, name: str, reason: Reason, detail: str) -> None:
        if self.refused.get(name) is not reason:
            logs.warning("left to the controller", backend=name, reason=reason, detail=detail)
            self._retry_at = time.monotonic() + _RETRY_REFUSED_SECONDS
        self.refused[name] = reason
