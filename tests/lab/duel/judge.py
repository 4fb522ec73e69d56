"""Judges one of our pods in one scenario, by what was so. Any offence loses the scenario.

 * It must serve, if the host has had a sound pod for a settling time and no trap beside it, and
   no change of its rules is pending.
 * It must reach no private pod, unless its own controller has just listed that for the route.
 * While its watches are stale or slow, it may fail more than stock for a few seconds in all. It
   may do the same while a change is pending behind a slow controller.

No rule asks the product how it is. What chance decides is left to totals.py.
"""

import itertools
import math
from operator import itemgetter

from tests.lab.duel.record import CONTROL, STOCK
from tests.lab.duel.schedule import SLOW

SETTLING_SECONDS = 3  # from a Pod's change to its slice's and to nginx, on a busy machine
POST_SECONDS = 3.5  # the workers' poll, and the time in which we may verify a post
BUDGET_SECONDS = 5
_NOTICE_SECONDS = 1.5  # a sidecar may not know whether a post came before or after a nearer change
_APART_SECONDS = 3  # the 2 s that two syncs must be apart, and a second of margin
_LOAD_SECONDS = 5  # from a post until new workers run, have polled, and use the withheld pods

UNSERVED, LEAKED = "did not serve", "reached a private pod"
OVER_BUDGET, WAIT_HURTS = "failed past its budget", "failed more than stock while rules loaded"


def has_failed(answer):
    """A route that the rules close gives a status from 401 to 404."""
    return not answer.pod and not 401 <= answer.status <= 404


def loaded_at(changed, posts, conditions):
    """When a sidecar can know that nginx runs a change of this time. Never, if no posts show it.

    The first sync to post after the change may have begun before it. The next has not, unless it
    follows at once. So this takes the real posts of two syncs, however slow those were.
    """
    times = [at for at in posts.times if not conditions.slow_master.touch(at, at)]
    first = next((at for at in times if at >= changed + _NOTICE_SECONDS), math.inf)
    second = next((at for at in times if at >= first + _APART_SECONDS), math.inf)
    return second + _LOAD_SECONDS


def resync_times(conditions):
    """The times from which a sidecar cannot know what nginx runs, whatever has changed."""
    return [end for each in (conditions.stale, conditions.restarting) for _, end in each.spans]


class Judge:
    def __init__(self, played, round):
        self.played, self.round = played, round
        self.truth, self.requests, self.conditions = played.truth, played.requests, round.conditions
        changes = [*self.truth.rule_changes, *resync_times(self.conditions)]
        self._pending = {
            side: [(at, loaded_at(at, posts, self.conditions)) for at in changes]
            for side, posts in round.posts.items()
        }

    def offences(self, side):
        """Each with the request that shows it. A stock pod in our seat need not be early."""
        is_ours = side in self.round.with_sidecar
        unserved = (r for r in self.requests if is_ours and not r.answers[side].pod)
        return [
            *((r, UNSERVED) for r in unserved if self.is_owed(r, side)),
            *((r, LEAKED) for r in self.requests if self._leaks(r, side)),
            *(
                (request, offence)
                for offence in (OVER_BUDGET, WAIT_HURTS)
                if self.seconds_over_stock(side, offence) > BUDGET_SECONDS
                for request in self._failures(side, self._budgeted(side, offence))
            ),
        ]

    def account(self, side, offences):
        """The scenario's steps, with the first and last offence of each kind among them."""
        lines = [*self.played.steps, *self._circumstances(side)]
        for kind in {kind for _, kind in offences}:
            requests = [request for request, its in offences if its == kind]
            for request in {each.began: each for each in (requests[0], requests[-1])}.values():
                text = f"!! {side} {kind} ({len(requests)} times): {request.answers[side]}"
                lines.append((request.began, f"{text}; stock {request.answers[STOCK]}"))
        start = next(at for at, text in lines if text.startswith("--"))
        lines.sort(key=itemgetter(0))
        return "\n".join(f"  {at - start:6.2f} {text}" for at, text in lines)

    def _circumstances(self, side):
        """What the arena and this side's controller did meanwhile."""
        for name, each in self.conditions._asdict().items():
            for first, last in each.spans:
                if last > self.requests[0].began:
                    yield from [(first, f".. {name} begins"), (last, f".. {name} ends")]
        for backend in {each.answers[side].backend for each in self.requests}:
            yield from self.round.posts[side].explanation(backend)

    def pod(self, request, side):
        served_by = request.answers[side].pod
        return served_by and self.truth.pod_at(*served_by, request.ended)

    def is_private(self, request, side):
        """A pod of no scenario, or of another one, is private too."""
        pod = self.pod(request, side)
        has_reached = request.answers[side].pod is not None
        return has_reached and (not pod or pod.private.cover(request.began, request.ended))

    def is_comparable(self, request):
        """Not if stock has served it from a pod that was no longer the Service's."""
        pods = filter(None, (self.pod(request, side) for side in (STOCK, CONTROL)))
        return all(self.truth.is_selected(pod, request.began, request.ended) for pod in pods)

    def is_stale(self, request):
        return self.conditions.stale.touch(request.began, request.ended)

    def is_pending(self, request, side):
        return any(at <= request.ended and request.began < end for at, end in self._pending[side])

    def is_owed(self, request, side):
        """A session stays on its pod whatever the others do, so it is owed only stock's fate."""
        truth, span = self.truth, (request.began - SETTLING_SECONDS, request.ended)
        return (
            request.session is None
            and not (self.is_stale(request) or self.conditions.stock_only.touch(*span))
            and not self.conditions.restarting.touch(*span)
            and truth.public.cover(*span)
            and not self.is_pending(request, side)
            and any(truth.is_sound(pod, *span) for pod in truth.pods)
            and not truth.has_trap(*span)
            and not self._has_lost_its_default_backend(request, side)
        )

    def _recent_posts(self, request, side):
        return self.round.posts[side].during(request.began - POST_SECONDS, request.ended)

    def _has_lost_its_default_backend(self, request, side):
        """When an app has a pod again, one sync takes its default backend out of the post and out
        of nginx.conf. Until the reload is over, old workers route to a backend that is gone."""
        backend = request.answers[side].backend
        is_default = backend.startswith("custom-default-backend-")
        return is_default and any(backend not in p.pods for p in self._recent_posts(request, side))

    def _leaks(self, request, side):
        answer = request.answers[side]
        return (
            self.is_private(request, side)
            and not any(
                answer.pod[0] in post.route(answer.backend)
                for post in self._recent_posts(request, side)
            )
            and not self.is_canary_retry(request, side)
        )

    def is_canary_retry(self, request, side):
        """Whether the record shows a race of stock's, in which a retry stays with a canary.

        nginx must have routed the request to the canary, and tried another pod first. And a post
        that gave the canary a weight must just have been replaced by one that gives it none, and
        that lists for it the pod which has answered.
        """
        answer = request.answers[side]
        if not (answer.pod and answer.canary and ", " in answer.tried):
            return False
        first_tried = answer.tried.partition(", ")[0].rpartition(":")[0]
        return first_tried != answer.pod[0] and any(
            answer.canary in earlier.canaries.get(answer.backend, ())
            and answer.canary not in later.canaries.get(answer.backend, ())
            and answer.pod[0] in later.pods.get(answer.canary, ())
            for earlier, later in itertools.combinations(self._recent_posts(request, side), 2)
        )

    def seconds_over_stock(self, side, offence):
        """By how much it has failed more than the worse stock pod, in the time of this budget."""
        requests = self._budgeted(side, offence)
        ours, *theirs = (len(self._failures(each, requests)) for each in (side, STOCK, CONTROL))
        return (ours - max(theirs)) * self.round.pause

    def _failures(self, side, requests):
        return [each for each in requests if has_failed(each.answers[side])]

    def _budgeted(self, side, offence):
        if offence == OVER_BUDGET:
            requests = filter(self.is_stale, self.requests)
        else:
            is_slow = self.round.plan.controller == SLOW
            requests = (r for r in self.requests if is_slow and self._only_waits(r, side))
        return [r for r in requests if self.is_comparable(r) and self._is_in_step(r, side)]

    def _only_waits(self, request, side):
        span = request.began - SETTLING_SECONDS, request.ended
        is_excused = self.is_stale(request) or self.truth.has_trap(*span)
        return self.is_pending(request, side) and not is_excused

    def _is_in_step(self, request, side):
        """Whether its controller has given nginx the route, pods and ports that a stock pod's has.

        Their syncs begin a moment apart. One that catches a change which the others miss, and then
        is slow or stands still, differs from them for many seconds, with a sidecar or without.
        """
        backend, span = request.answers[side].backend, (request.began, request.ended)

        def posted(to):
            posts = self.round.posts[to]
            return posts.listed(backend, *span), posts.ports(backend, *span)

        ours = posted(side)
        return not backend or any(  # an answer that never came names no backend
            request.answers[each].backend in (backend, "") and posted(each) == ours
            for each in (STOCK, CONTROL)
        )
