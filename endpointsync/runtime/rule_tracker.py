"""Records each edit of a *rule*, so that no new pod gets a request before nginx has loaded it.

Rules decide how nginx treats a request. They are the Ingresses, the Secrets that those name, and
the controller's ConfigMaps. Suppose that a deploy adds authentication to an Ingress, and starts new
pods. The sidecar could bring those pods into nginx long before the controller reloads it, and they
would be reachable without the authentication.

So each edit becomes a *pending change*, in a table that is pushed to nginx. A change has a *cover*,
which is the requests that it may affect, and a resourceVersion, `since`. Until nginx has loaded the
change, a covered request gets no pod that became ready from that version on, unless the controller
lists the pod. A change is *undone* if the rule is back at what it was, and then matters only to the
nginx workers that may have loaded the state in between.

While a watch of rules is down, and while no sidecar runs, any rule may change unseen. An *open*
change stands for each such time, and covers all that may have changed. It is closed once we know
the rules again. For the time without a sidecar, that takes the *handover*: the table, and a
*digest* (a hash) of the rules, which each sidecar leaves in nginx for the next.
"""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import orjson

from endpointsync.cluster.watch import Watcher
from endpointsync.config.local import LocalSettings
from endpointsync.model import covers
from endpointsync.model.cache import Cache
from endpointsync.model.changes import MOST_SIZE, Change, Edit
from endpointsync.model.covers import EVERYTHING, Cover, Path
from endpointsync.model.objects import Kind
from endpointsync.model.rules import ClassFlags, Ingress, Rule
from endpointsync.model.unloaded import Unloaded, UnloadedEdit
from endpointsync.model.withheld import WithheldPods
from endpointsync.nginx.channel import Handover
from endpointsync.nginx.plane import Plane
from endpointsync.runtime import first_start
from endpointsync.runtime.secrets import SecretWatch

_KINDS = (Kind.INGRESS, Kind.CONFIGMAP, Kind.TCP, Kind.UDP)
_OUR_CONFIGMAP = "endpointsync"
_BEFORE_START = "the rules from before this start"
# The controller has its own watches, and may see an edit this much earlier than we do.
_AHEAD_SECONDS = 1
_BEHIND_SECONDS = 0.25  # It may also see an edit this much later.
# The controller loads its ConfigMap in two steps: it takes the new settings, and then parses every
# Ingress again. A sync in between has only a part of the change.
_CONFIGMAP_SECONDS, _SECONDS_PER_INGRESS = 8, 0.002
# Higher resourceVersions are capped, because orjson writes only 64-bit integers.
_HIGHEST_VERSION = 1 << 62


class _Summary(NamedTuple):
    """Sums up all the rules of one kind, so that the next sidecar can tell whether any has
    changed."""

    digest: int
    resource_version: int  # we have seen every change up to this resource version


def _label(kind: Kind, key: str) -> str:
    return f"{'ingress' if kind is Kind.INGRESS else 'configmap'} {key}"


class RuleTracker:
    """Compares each rule with its last version, and keeps the table of pending changes. `planes`
    are nginx's HTTP subsystem and, if it is synced, its stream subsystem."""

    def __init__(
        self,
        cache: Cache,
        withheld_pods: WithheldPods,
        watchers: Mapping[Kind, Watcher],
        secrets: SecretWatch,
        planes: list[Plane],
        classes: ClassFlags | None,
        settings: LocalSettings,
    ) -> None:
        self.watchers = {kind: each for kind, each in watchers.items() if kind in _KINDS}
        self.secrets = secrets
        self._cache = cache
        self._withheld_pods, self._changes = withheld_pods, withheld_pods.changes
        self._planes = planes
        self._classes, self._class_watcher = classes, watchers.get(Kind.CLASS)
        self._settings = settings
        self._rules: dict[Kind, dict[str, Rule]] = {kind: {} for kind in self.watchers}
        # For each kind, the XOR of the digests of all its rules.
        self._digests = dict.fromkeys(self.watchers, 0)
        # The canary Ingresses, by path and then by namespace/name.
        self._canaries: dict[Path, dict[str, Ingress]] = {}
        # The edits that nginx may not have loaded. They are only reported to operators.
        self._unloaded = Unloaded()
        # The digests when the first lists had finished, or None until then.
        self._found_at_start: dict[Kind, int] | None = None
        self._left_to_us: Handover | None = None
        self._is_first_start = False
        # The open changes: for the time before this start, for a watch of Ingresses or ConfigMaps
        # that is down, and for the watch of Secrets. Each is None while it is not needed.
        self._before_start: Change | None = self._open(_BEFORE_START, EVERYTHING, 0)
        self._watch_down: Change | None = None
        self._secrets_down: Change | None = None
        # Whether a watch of rules has had to list again since `_watch_down` was opened.
        self._has_missed_events = False

    @property
    def is_listed(self) -> bool:
        return self._found_at_start is not None

    @property
    def error(self) -> str:
        return next((each.error for each in self.watchers.values() if each.error), "")

    @property
    def unloaded(self) -> UnloadedEdit | None:
        """The oldest edit since nginx last reloaded."""
        self._unloaded.follow(*self._changes.progress)
        return self._unloaded.oldest

    @property
    def maybe_unloaded(self) -> list[tuple[str, float]]:
        """Each object with an edit that nginx may not have loaded, and the time of that edit, the
        oldest first. Edits that only an earlier sidecar has seen come from the pending changes."""
        self._unloaded.follow(*self._changes.progress)
        found = self._unloaded.candidates(self._changes.progress[1])
        for each in self._changes.pending:
            if each.applied_at is None and not each.is_undone and each.edit.known_at < math.inf:
                found.setdefault(each.edit.label, each.edit.seen_at)
        return sorted(found.items(), key=lambda each: each[1])

    def is_for_another_controller(self, ingress: Ingress) -> bool:
        return self._counted(ingress) is None

    def distrust(self) -> None:
        """Marks every watch of rules as stale, when the watch of EndpointSlices recovers.

        What broke that watch may have silenced these too, and they may not have noticed yet. The
        pods in its backlog would then reach nginx ahead of rules that we have not seen.
        """
        for watcher in filter(None, (*self.watchers.values(), self.secrets.watcher)):
            if not watcher.error:
                watcher.distrust(f"the watch of {watcher.kind.plural} may have failed too")

    def touch(self, kind: Kind, key: str) -> None:
        """Handles a change of an object in the cache. A change of a Secret counts as a change of
        each Ingress that names it."""
        since = self._cache.changed_at(kind)
        if kind is Kind.SECRET:
            for ingress in self.secrets.named_by(key):
                self._compare(Kind.INGRESS, ingress, since)
        elif kind in _KINDS:
            # A watch of all ConfigMaps in the namespace also sees our own settings, which are no
            # rule.
            is_ours = key.endswith(f"/{_OUR_CONFIGMAP}") and not self.watchers[kind].scope.name
            if kind is Kind.INGRESS or not is_ours:
                self._compare(kind, key, since)
        self._publish()

    def review(self) -> None:
        """Opens or closes the changes that stand for watches that are down. Call it at once when a
        watch may have gone down or come back, before the next pod is handled."""
        if not self.is_listed and self._has_first_lists():
            self._found_at_start = dict(self._digests)
            self._is_first_start = first_start.is_now(self._settings)
            first_start.end(self._settings)
            self._close_start()
        if self.is_listed:
            self._review_watches()
            self._review_secrets()
            self._publish()

    def take_over(self, handover: Handover) -> None:
        """Takes over the pending changes that an earlier sidecar has left in nginx.

        No pod list may be pushed before this, or a pod that those changes hold back would get
        through. The earlier sidecar's open changes that cover everything are merged into
        `_before_start`.
        """
        assert self._before_start
        self._left_to_us = handover
        if handover.rule_digests:
            self._changes.rule_digests = handover.rule_digests
            unseen = self._changes.inherit(handover.changes, self._known_at())
            unseen = [each for each in unseen if each.cover.everything]
            since = min([handover.resource_version + 1, *(each.since for each in unseen)])
            began = min([handover.pushed_at - _AHEAD_SECONDS, *(e.made_after for e in unseen)])
            self._changes.amend(self._before_start, since=since, made_after=began)
        self._close_start()
        self._publish()

    # A change of one object

    def _compare(self, kind: Kind, key: str, since: int) -> None:
        """Updates our copy of one rule from the cache, and records the difference as a change."""
        old, new = self._rules[kind].pop(key, None), self._cache.objects[kind].get(key)
        assert isinstance(new, Rule | None)
        if kind is Kind.INGRESS:
            assert isinstance(old, Ingress | None) and isinstance(new, Ingress | None)
            # The open change for Secrets has covered this Ingress so far, and may not after this
            # edit. So the edit's change takes that change's `since`, and holds the same pods back.
            if old and old.secrets and self._secrets_down:
                since = min(since, self._secrets_down.edit.since)
            self._withheld_pods.put(old, new)
            self._index_canary(old, new)
            self.secrets.put(key, new, since)
            new = new and new.with_secrets(self._cache.objects[Kind.SECRET])
        if new:
            self._rules[kind][key] = new
        self._digests[kind] ^= (old.digest if old else 0) ^ (new.digest if new else 0)
        if self.is_listed:
            self._add(_label(kind, key), self._counted(old), self._counted(new), since)
            if any(isinstance(each, Ingress) and each.secrets for each in (old, new)):
                self._review_secrets(has_other_ingresses=True)

    def _index_canary(self, old: Ingress | None, new: Ingress | None) -> None:
        if old and old.is_canary:
            for path in covers.paths_of(old.routes):
                del self._canaries[path][old.key]
                if not self._canaries[path]:
                    del self._canaries[path]
        if new and new.is_canary:
            for path in covers.paths_of(new.routes):
                self._canaries.setdefault(path, {})[new.key] = new

    def _counted(self, rule: Rule | None) -> Rule | None:
        """Returns the rule, or None if it is an Ingress of another class.

        Every Ingress counts unless we have listed the IngressClasses. We share the controller's
        permissions, and a controller that may not list them skips the check of the class when an
        Ingress is updated. So it serves an Ingress of any class once that Ingress has been edited.
        """
        watcher, flags = self._class_watcher, self._classes
        if flags and watcher and watcher.listed.is_set() and isinstance(rule, Ingress):
            return None if flags.ignores(rule, self._cache.objects[Kind.CLASS]) else rule
        return rule

    def _add(self, label: str, old: Rule | None, new: Rule | None, since: int) -> None:
        """Adds the pending change for one edit, unless the edit affects no request."""
        now = time.monotonic()
        before, after = (each.full_digest if each else 0 for each in (old, new))
        if before != after and not self._has_unknown_edit():
            self._unloaded.follow(*self._changes.progress)
            self._unloaded.add(UnloadedEdit(label, now, before), after)
        if not (cover := covers.of_change(old, new)).size:
            return
        known_at = self._known_at(may_be_configmap=cover.everything)
        # A canary with the full weight takes all requests from its primary, the backend that it
        # shares a path with. If we do not know that primary yet, the change covers everything.
        holds_primary = isinstance(new, Ingress) and new.is_canary and new.has_full_weight
        if holds_primary and not all(map(self._planes[0].snapshot.primaries, cover.backends)):
            cover = covers.widen_to_everything(cover)
        if not cover.is_canary_share:
            canaries = [e for path in cover.paths for e in self._canaries.get(path, {}).values()]
            cover = covers.with_canaries(cover, canaries, covers.has_other_routes(old, new))
        # While a change is open, we may see an edit long after it was made. We then cannot say that
        # an nginx.conf is too old to have it.
        is_late = self._watch_down or self._secrets_down or self._before_start
        digests = (each.digest if each else 0 for each in (old, new))
        made_after = 0 if is_late else now - _AHEAD_SECONDS
        edit = Edit(label, cover, since, now, made_after, known_at, *digests)
        self._changes.add(edit, holds_primary)

    def _has_unknown_edit(self) -> bool:
        """Whether a rule has changed while no sidecar ran, and nginx has not loaded since. Any
        edit may then be the one that undoes that change."""
        return any(
            not each.is_undone and each.edit.seen_at > self._changes.loaded_until
            for each in self._changes.pending_of(_BEFORE_START)
        )

    def _known_at(self, may_be_configmap: bool = True) -> float:
        """Returns the time by which the controller has surely seen all of an edit that we see
        now."""
        if not may_be_configmap:
            return time.monotonic() + _BEHIND_SECONDS
        ingresses = len(self._rules[Kind.INGRESS])
        return time.monotonic() + _CONFIGMAP_SECONDS + _SECONDS_PER_INGRESS * ingresses

    # The times in which we may miss a change

    def _open(self, label: str, cover: Cover, since: int) -> Change:
        """Adds an open change. No sync of the controller can end it until it gets a `known_at`."""
        now = time.monotonic()
        made_after = now - _AHEAD_SECONDS if since else 0
        return self._changes.add(Edit(label, cover, since, now, made_after, math.inf))

    def _next_version(self) -> int:
        """Returns the lowest resourceVersion that a pod can have if we have not seen it yet."""
        return self._planes[0].snapshot.version + 1

    def note_relist(self) -> None:
        self._has_missed_events = True

    def _review_watches(self) -> None:
        """Keeps a change open while a watch of Ingresses or ConfigMaps is down. If the watch
        resumes without missing an event, each edit has its own change, and the open one is
        removed."""
        down = next((kind for kind, each in self.watchers.items() if not each.is_current), None)
        if down and not self._watch_down:
            label = f"the watch of {down.plural}"
            self._watch_down = self._open(label, EVERYTHING, self._next_version())
        elif self._watch_down and not down:
            if self._has_missed_events:
                # The watch had to list again, and each difference in that list has its own change
                # by now. But a list hides an edit that was made and reverted, which nginx may have
                # loaded. So this change stays, as an undone one.
                self._changes.amend(self._watch_down, True, known_at=self._known_at())
            else:
                self._changes.remove(self._watch_down)
            self._watch_down, self._has_missed_events = None, False

    def _review_secrets(self, has_other_ingresses: bool = False) -> None:
        """Keeps a change open for the Ingresses that name a Secret, while the watch of Secrets is
        down. `has_other_ingresses` says that one of those Ingresses has changed.

        The change can simply be removed afterwards. Secrets are compared by resourceVersion, so a
        list shows even an edit that was reverted.
        """
        if self.secrets.is_current:
            if self._secrets_down:
                self._changes.remove(self._secrets_down)
            self._secrets_down = None
        elif has_other_ingresses or not self._secrets_down:
            ingresses = self.secrets.ingresses.values()
            cover = covers.all_of(ingresses) if len(ingresses) < MOST_SIZE else EVERYTHING
            cover = cover if cover.size < MOST_SIZE else EVERYTHING
            if self._secrets_down:
                self._changes.amend(self._secrets_down, cover=cover)
            else:
                assert self.secrets.watcher
                is_new = not self.secrets.watcher.listed.is_set()
                since = self._cache.changed_at(Kind.SECRET) if is_new else self._next_version()
                self._secrets_down = self._open("the watch of secrets", cover, since)

    def _has_first_lists(self) -> bool:
        """Whether all rules have been listed once. For IngressClasses and Secrets a failure counts
        too, because RBAC may forbid them."""
        optional = filter(None, (self._class_watcher, self.secrets.watcher))
        return all(each.listed.is_set() for each in self.watchers.values()) and all(
            each.listed.is_set() or each.error for each in optional
        )

    def _close_start(self) -> None:
        """Closes the change for the time before this start, once the rules are listed and the
        handover has been read.

        If the earlier sidecar's digests equal ours, the change counts as undone. The first sidecar
        in an ingress pod drops it, because the controller starts with the same rules. In any other
        case it covers every request until the controller has surely loaded the present rules.
        """
        change, handover, found = self._before_start, self._left_to_us, self._found_at_start
        if not (change and handover and found is not None):
            return
        self._before_start, known_at = None, self._known_at()
        if handover.rule_digests:
            kinds, unloaded = orjson.loads(handover.rule_digests)
            earlier = {Kind[name]: _Summary(*each) for name, each in kinds.items()}
            differing = [
                earlier[kind].resource_version + 1 if kind in earlier else 0
                for kind in found
                if kind not in earlier or earlier[kind].digest != found[kind]
            ]
            since = min([change.edit.since, *differing])
            self._changes.amend(change, not differing, since=since, known_at=known_at)
            if unloaded:
                edit = UnloadedEdit(*unloaded)
                self._unloaded.inherit(edit, self._present_digest(edit.label))
        elif self._is_first_start:
            self._changes.remove(change)
        else:
            self._changes.amend(change, known_at=known_at)

    def _present_digest(self, label: str) -> int:
        key = label.partition(" ")[2]
        rules = (each.get(key) for kind, each in self._rules.items() if _label(kind, key) == label)
        return next((rule.full_digest for rule in rules if rule), 0)

    def _publish(self) -> None:
        """Has the table pushed to nginx, with the digests that the next sidecar needs. While
        `_before_start` is open, the earlier sidecar's digests stay, as ours are not complete."""
        if self._before_start:
            return

        def complete_until(kind: Kind) -> int:
            missed_from = self._cache.missed_from.get(kind)
            return self._cache.resource_versions[kind] if missed_from is None else missed_from - 1

        kinds = {}
        for kind, digest in self._digests.items():
            has_secrets = kind is Kind.INGRESS and self.secrets.watcher
            resource_version = min(
                map(complete_until, (kind, Kind.SECRET) if has_secrets else (kind,))
            )
            kinds[kind.name] = _Summary(digest, min(resource_version, _HIGHEST_VERSION))
        self._changes.rule_digests = orjson.dumps([kinds, self.unloaded], default=tuple).decode()
        for plane in self._planes:
            plane.pusher.push_rule_changes()
