"""Reads the ingress controller's backends out of nginx, and gives them to the snapshot.

The controller decides which backends exist, and sends them all to nginx in a *post*. The *snapshot*
has the sidecar's own list of pods (the *entry*) for each of them.

If a post has another list than ours, the controller is usually behind. But our own watch may have
missed an event. So such a backend is *unverified* until its lists come to agree, or until a read
from the API server has shown that our watches are current. nginx goes back to the controller's
lists if a post leaves a backend unverified for 2 s.
"""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from endpointsync.model import controller_backends
from endpointsync.model.controller_backends import ControllerBackend
from endpointsync.model.snapshot import Snapshot
from endpointsync.nginx.channel import Channel, NginxError, Post, Reply
from endpointsync.nginx.outbox import Outbox
from endpointsync.support import logs
from endpointsync.support.timing import paced

WORKER_POLL_SECONDS = 1.2  # workers take up to a second to notice a post from the controller


class ReadPost(NamedTuple):
    post: Post  # its number, by which the sidecar confirms it to nginx
    # The backends for which the post has another list than we had when we read it. plane.py empties
    # this set once the post is verified.
    to_verify: set[str]


class PostReader:
    """`plane` is "http" or "stream", for the log. `on_recorded` is given the name of each backend
    that a post has added or changed."""

    def __init__(
        self,
        plane: str,
        snapshot: Snapshot,
        channel: Channel,
        outbox: Outbox,
        on_recorded: Callable[[Iterable[str]], None],
    ) -> None:
        self.post_id = ""  # nginx's name for the last post that we have read, if any
        self.last = ReadPost(Post(), set())
        self.different_posts = 0  # how many posts have differed from the post before them
        self.error = ""
        self._plane = plane
        self._snapshot = snapshot
        self._channel = channel
        self._outbox = outbox
        self._on_recorded = on_recorded
        self._backends: dict[str, ControllerBackend] = {}  # those in the last readable post

    @property
    def unverified(self) -> set[str]:
        return self._snapshot.index.differing.keys() & self.last.to_verify

    @property
    def is_verified(self) -> bool:
        return self._snapshot.index.differing.keys().isdisjoint(self.last.to_verify)

    async def read(self, state: Reply) -> None:
        """Reads the post that nginx has named in `state`. A newer one may have come since. That is
        then read under the older name, and read again after nginx's next reply."""
        to_verify = self.last.to_verify
        try:
            if (posted := await self._decode()) is not None:
                await self._record(posted)
                to_verify = set(self._snapshot.index.differing)
            self.error = ""
        except NginxError as error:
            self.error = str(error)
            raise
        except (ValueError, RecursionError) as error:
            self.error = f"the controller's list cannot be read: {error}"
            logs.warning("the last readable post stays", plane=self._plane, error=self.error)
        self.post_id = state.post_id
        self.last = ReadPost(Post(state.instance, state.posts), to_verify)

    async def _decode(self) -> dict[str, ControllerBackend] | None:
        """Returns the last post's backends, or None if nginx has had no post. It decodes the text
        piece by piece, because the whole takes 5 MiB for 5,000 Services. A backend that has not
        changed is the same object as before."""
        posted: dict[str, ControllerBackend] = {}

        async def consume(text: bytearray, is_last: bool = False) -> None:
            async for each in paced(controller_backends.read(text, self._backends, is_last)):
                posted[each.name] = each

        if not (rest := await self._channel.last_post(consume)):
            # A restarted nginx has had no post yet. That does not mean that all backends are gone.
            return None
        await consume(rest, is_last=True)
        return posted

    async def _record(self, posted: dict[str, ControllerBackend]) -> None:
        known = self._backends
        changed = [each for name, each in posted.items() if known.get(name) is not each]
        async for controller_backend in paced(changed):
            self._record_backend(controller_backend)
        for name in known.keys() - posted.keys():
            self._snapshot.record_removed(name, time.monotonic())
        self.different_posts += posted != known
        self._backends = posted
        self._snapshot.end_post()

    def _record_backend(self, controller_backend: ControllerBackend) -> None:
        name, now = controller_backend.name, time.monotonic()
        known = self._snapshot.backends.get(name)
        had_entry = known and known.entry and not known.entry.cutoff
        self._snapshot.record_posted(controller_backend, now)
        if had_entry and self._snapshot.backends[name].entry is None:
            # This post makes us give the backend back to the controller. But a worker reads a post
            # up to a second late, and without our entry would fall back to the post before, with
            # older pods. So the removal waits. But an entry has a `cutoff` if its Service has
            # changed since the last post. It then has pods from before that change, whose addresses
            # nothing watches any more, and so is removed at once.
            self._outbox.delay(name, now + WORKER_POLL_SECONDS)
        self._on_recorded((name,))
