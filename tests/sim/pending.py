"""Which changes may be pending in a worker, and which requests those may cover.

The promises let a covered request do without new pods. So that they need not ask the sidecar, this
works out the most that each kind of change may cover, and for how long. In any doubt it says more.
"""

import contextlib
import enum
import itertools
import math
import re
import time

from tests.sim.routing import TOTAL_WEIGHT, www_twin

# After a fault: a request's time-out, the longest back-off, and a freshness check.
RECOVERY_SECONDS = 20
NOTICE_SECONDS = 1.3  # the sidecar asks nginx once a second, and a worker looks for a post as often
_SYNCS_APART_SECONDS = 3.2  # the 2 s for a controller that has stood still, and the time to notice
_CONFIGMAP_SECONDS = 10  # that the sidecar may allow for the two steps
_SILENT_SECONDS = 10  # for which a watch can have failed before its pings show it


class Cover(enum.IntEnum):
    NONE = 0
    SHARE = 1  # a canary's weight moves, so its primary gains pods but may keep terminating ones
    FULL = 2


def _is_for_whole_server(ingress):
    has_other_names = ingress.alias or ingress.redirects_www
    return has_other_names or ingress.has_secret or ingress.asks_for_regex or ingress.breaks_nginx


def _names(ingress):
    hosts = [rule.host for rule in ingress.rules]
    return {*hosts, ingress.alias, *(map(www_twin, hosts) if ingress.redirects_www else ())}


def _may_take(rule, request, route):
    """Every path counts as a regular expression that ignores case, by the text that it starts with.
    A shorter path takes nothing from a longer one."""
    start = "" if "|" in rule.path else re.match(r"[\w/]*", rule.path)[0]
    is_matched = request.uri.lower().startswith(start) or "/." in request.target
    is_shorter = len(rule.path) < len(route.location.path)
    return rule.server == route.server.name and is_matched and not is_shorter


class Change:
    """One that covers no request."""

    def __init__(self, allowance=0):
        self.at = time.monotonic()
        self.counts_from = self.at + NOTICE_SECONDS + allowance  # a later write or post is evidence
        self.ended_in = math.inf  # the first worker in which it is no longer pending

    def cover(self, worker, request):
        return Cover.NONE


class ConfigMapChange(Change):
    def cover(self, worker, request):
        return Cover.FULL


class ServiceChange(Change):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def cover(self, worker, request):
        return Cover.FULL if self.backend in backends_of(worker, request) else Cover.NONE


class Fault(Change):
    """A fault. Finding the same rules afterwards undoes it, for a worker from before the fault."""

    has_hidden_edit = False

    def cover(self, worker, request):
        is_new = worker.started_at > self.at - _SILENT_SECONDS
        return Cover.FULL if is_new or self.has_hidden_edit else Cover.NONE


class IngressChange(Change):
    def __init__(self, old, new, written, post):
        super().__init__()
        self.old, self.new, self.key = old, new, (old or new).key
        self.undone_from = -math.inf  # the time of its first edit, if it has been undone
        self._versions = versions = [each for each in (old, new) if each]
        self._rules = {rule for each in versions for rule in each.rules}
        self._is_only_rules = old != new and bool(old and new) and old[3:] == new[3:]
        # With --disable-catch-all, a rule without a host has the whole Ingress rejected.
        self._is_only_rules &= len({any(not r.host for r in each.rules) for each in versions}) == 1
        if self._is_only_rules and not any(map(_is_for_whole_server, versions)):
            self._rules = set(old.rules) ^ set(new.rules)
        canaries = [each for each in versions if each.weight is not None]
        self.canaries = {each.backend(rule) for each in canaries for rule in each.rules}
        self._is_only_weight = len(canaries) == 2 and new._replace(weight=old.weight) == old
        # A canary hangs on the backend of its path, and acts on every host of that backend.
        servers = {rule.server for rule in self._rules}
        nearby = [
            each
            for each in written.values()
            if each.weight is not None and any(rule.server in servers for rule in each.rules)
        ]
        self._nearby_canaries = {each.backend(rule) for each in nearby for rule in each.rules}
        self._may_move_a_whole_backend = any(each.weight == TOTAL_WEIGHT for each in nearby)
        # Until a post has named a canary's primary, the sidecar cannot know which that is.
        posted = {each.canary for each in post.backends.values()} if post else set()
        is_full = bool(new) and new.weight == TOTAL_WEIGHT
        self._may_take_any_backend = is_full and not self.canaries <= posted

    def cover(self, worker, request):
        route, backends = worker.routes[request], backends_of(worker, request)
        if self._may_take_any_backend:
            return Cover.FULL
        if not self._is_only_weight and self._nearby_canaries:
            if self._may_move_a_whole_backend or self._covers(request, route):
                return Cover.FULL
            if self._nearby_canaries.intersection(backends) and not self.canaries:
                return Cover.FULL if backends[0] in self._nearby_canaries else Cover.SHARE
        if worker.started_at < self.undone_from - 3 * NOTICE_SECONDS:
            return Cover.NONE
        if self.canaries.intersection(backends):
            is_primary = self._is_only_weight and backends[0] not in self.canaries
            return Cover.SHARE if is_primary and self.new.weight < TOTAL_WEIGHT else Cover.FULL
        return Cover.FULL if self._covers(request, route) else Cover.NONE

    def _covers(self, request, route):
        server, wildcard = route.server.name, f"*.{request.host.partition('.')[2]}"
        twins = {www_twin(rule.host) for rule in self.old.rules} if self.old else ()
        if request.host != server and request.host in twins:
            return True
        for each in self._versions:
            if request.host != server and {request.host, wildcard} & (_names(each) - {server}):
                return True
            if _is_for_whole_server(each) and any(rule.server == server for rule in each.rules):
                return True
            if route.location.ingress.key == each.key and not self._is_only_rules:
                return True
        return any(_may_take(rule, request, route) for rule in self._rules)


def backends_of(worker, request):
    """The backend of the request's location, and its canary if this worker's post has one."""
    primary = worker.routes[request].location.backend
    posted = worker.post and worker.post.backends.get(primary)
    return (primary, posted.canary) if posted and posted.canary else (primary,)


class Pending:
    def __init__(self, nginx, written):
        """`written` has the present Ingresses."""
        self._nginx, self._written = nginx, written
        self.changes, self.revision = [], 0  # the second grows whenever the first changes
        self.calm_at = -math.inf  # when the sidecar must have got over the last fault
        self._faults, self._recovers_at, self._edited_at = 0, -math.inf, -math.inf
        self._syncs = []  # when each has first and last posted its backends
        self._proofs = []  # from when on each counts, and up to when it shows changes to be loaded
        self._last_edits = {}  # by Ingress

    @property
    def sure_at(self):
        """A fault may have hidden an edit of the ConfigMap, which the controller loads slowly."""
        return self.calm_at + _CONFIGMAP_SECONDS

    def _add(self, change):
        self.changes.append(change)
        self.revision += 1

    def note_edit(self, edit):
        self._edited_at = time.monotonic()
        for each in self.changes:
            if isinstance(each, Fault) and self._edited_at < self.calm_at:
                each.has_hidden_edit = True
        if edit.plural == "configmaps":
            self._add((Change if edit.is_harmless else ConfigMapChange)(_CONFIGMAP_SECONDS))
        elif edit.is_harmless:
            self._add(Change())
        else:
            self._add(change := IngressChange(edit.old, edit.new, self._written, self._nginx.post))
            self._note_undoing(change)

    def _note_undoing(self, change):
        first, self._last_edits[change.key] = self._last_edits.get(change.key), change
        if not first or first.old != change.new or change.old == change.new or change.canaries:
            return
        if first.old and first.old.has_secret and not (first.new and first.new.has_secret):
            return  # nobody may have watched the Secret meanwhile
        is_unloaded = not self._syncs or self._syncs[-1][1] < first.at - NOTICE_SECONDS
        is_unloaded &= self._nginx.written_at < first.at - NOTICE_SECONDS
        own = [e for e in self._unended() if isinstance(e, IngressChange) and e.key == change.key]
        is_unloaded &= all(e in (first, change) or e.undone_from > -math.inf for e in own)
        if is_unloaded and first.at > self.calm_at and first.undone_from == -math.inf:
            first.undone_from = change.undone_from = first.at

    def _unended(self):
        return [each for each in self.changes if each.ended_in == math.inf]

    def note_service(self, app):
        self._add(ServiceChange(app.backend))

    @contextlib.contextmanager
    def fault(self):
        self._add(fault := Fault())
        fault.has_hidden_edit = self._edited_at > fault.at - _SILENT_SECONDS
        # An edit that is still pending may be undone and made again while the sidecar is stale.
        edits = IngressChange | ConfigMapChange
        fault.has_hidden_edit |= any(isinstance(each, edits) for each in self._unended())
        self._faults, self.calm_at = self._faults + 1, math.inf
        yield
        self._faults -= 1
        lasted = time.monotonic() - fault.at  # a forbidden watch waits half that for its next try
        self._recovers_at = max(self._recovers_at, time.monotonic() + RECOVERY_SECONDS + lasted / 2)
        if not self._faults:
            self.calm_at = self._recovers_at

    # The evidence: a sync has every change from before the end of an earlier one.

    def note_post(self, is_repeat):
        now = time.monotonic()
        if is_repeat:
            self._syncs[-1] = self._syncs[-1][0], now
            return
        # The sidecar may never see a post that the next one has replaced at once.
        earlier = (
            first
            for (first, last), (following, _) in itertools.pairwise([*self._syncs, (now, now)])
            if last + _SYNCS_APART_SECONDS <= now and first + NOTICE_SECONDS <= following
        )
        self._proofs.append((now + NOTICE_SECONDS, max(earlier, default=-math.inf)))
        self._syncs.append((now, now))

    def review(self):
        """Call it after each poll of the newest worker."""
        nginx, now = self._nginx, time.monotonic()
        worker = nginx.workers[0]
        if worker.conf is not nginx.file or worker.post is not nginx.post:
            return
        while self._proofs and self._proofs[0][0] <= now:
            _, until = self._proofs.pop(0)
            for each in self.changes:
                if each.ended_in == math.inf and max(each.counts_from, self.sure_at) < until:
                    each.ended_in = worker.number
                    self.revision += 1
        self.changes = [each for each in self.changes if each.ended_in > nginx.workers[-1].number]

    def of(self, worker):
        return [each for each in self.changes if each.ended_in > worker.number]
