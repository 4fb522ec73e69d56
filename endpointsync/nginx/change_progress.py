"""Tells from nginx's replies how far each pending change has got.

A *change* is an edit of an Ingress, a Secret or a ConfigMap. It is *pending*, and new pods are
withheld from the requests that it affects, until two things have happened. The ingress controller
has *applied* it, which shows in its updates to nginx (*posts*). And nginx's workers run the result.
"""

import time

from endpointsync.model.evidence import SyncTracker
from endpointsync.model.snapshot import Snapshot
from endpointsync.nginx.channel import Reply
from endpointsync.nginx.posts import PostReader
from endpointsync.nginx.push import Pusher


class ChangeProgress:
    def __init__(self, snapshot: Snapshot, posts: PostReader, pusher: Pusher) -> None:
        self._changes = snapshot.changes
        self._posts = posts
        self._pusher = pusher
        # The same workers serve HTTP and stream, so only the HTTP side follows them.
        self._follows_workers = not snapshot.stream
        self._sync_tracker = SyncTracker()
        self._instance = ""  # of nginx, in the last reply
        self._pending_revision = 0  # the table's, when `follow` last returned True

    def follow(self, reply: Reply) -> bool:
        """Updates the table of changes. Returns whether a change may have ended in nginx."""
        changes, now = self._changes, time.monotonic()
        if self._follows_workers and self._instance not in ("", reply.instance):
            changes.note_restart(now)
        self._instance = reply.instance
        # Equal names mean that we have read the post to which `posted_at` belongs.
        if reply.posted_at and reply.post_id == self._posts.post_id:
            content = reply.instance, reply.posted_config, self._posts.different_posts
            if applied := self._sync_tracker.observe(reply.posted_at, content):
                changes.apply(applied)
        # A change ends in the workers only once nginx has the table which says that it is applied.
        if self._follows_workers:
            current_at = 0 if self._pusher.owes_changes else reply.current_at
            changes.follow_workers(reply.loaded_at, current_at, now)
        if self._pending_revision == changes.pending_revision or self._pusher.owes_changes:
            return False
        self._pending_revision = changes.pending_revision
        return True
