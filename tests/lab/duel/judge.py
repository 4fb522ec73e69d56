"""Judges one of our pods in one scenario, by what was so. Any offence loses the scenario.

 * It must serve, if the host has had a sound pod for a settling time and no trap beside it.
 * It must reach no private pod, unless its own controller has just listed that for the route.
 * While it is blind or slow, it may fail more than stock for a few seconds in all.

No rule asks the product how it is. What chance decides is left to totals.py.
"""

from operator import itemgetter
from typing import NamedTuple

from tests.lab.duel.traffic import PAUSE_SECONDS
from tests.lab.duel.truth import Spans

STOCK, CONTROL = "stock", "control"
SETTLING_SECONDS = 3  # from a Pod's change to its slice's and to nginx, on a busy machine
RULE_SECONDS = 13  # three syncs of a busy controller, a reload, and the workers' poll
POST_SECONDS = 3.5  # the workers' poll, and the time in which we may refute a post
BUDGET_SECONDS = 5

UNSERVED, LEAKED, OVER_BUDGET = "did not serve", "reached a private pod", "failed past its budget"


class Conditions(NamedTuple):
    """What the arena has done to the pods. Each span of ours includes a fixed time to recover."""

    held: Spans  # the controllers stood still
    blind: Spans  # or slow
    stock_only: Spans  # an operator had told us to leave the backends alone


def has_failed(answer):
    """A route that the rules close gives a status from 401 to 404."""
    return not answer.pod and not 401 <= answer.status <= 404


class Judge:
    def __init__(self, truth, requests, conditions):
        self.truth, self.requests, self.conditions = truth, requests, conditions

    def offences(self, side, posts):
        """Each with the request that shows it. `posts` are those of this side's controller."""
        return [
            *((r, UNSERVED) for r in self.requests if not r.answers[side].pod and self.is_owed(r)),
            *((r, LEAKED) for r in self.requests if self._leaks(r, side, posts)),
            *((r, OVER_BUDGET) for r in self._over_budget(side)),
        ]

    def circumstances(self, side, posts):
        """For an account: what the arena and this side's controller did meanwhile."""
        for name, each in self.conditions._asdict().items():
            for first, last in each.spans:
                if last > self.requests[0].began:
                    yield from [(first, f".. {name} begins"), (last, f".. {name} ends")]
        for backend in {each.answers[side].backend for each in self.requests}:
            yield from posts.story(backend)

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

    def is_blind(self, request):
        return self.conditions.blind.touch(request.began, request.ended)

    def is_owed(self, request):
        """A session stays on its pod whatever the others do, so it is owed only stock's fate."""
        truth, span = self.truth, (request.began - SETTLING_SECONDS, request.ended)
        return (
            request.session is None
            and not (self.is_blind(request) or self.conditions.stock_only.touch(*span))
            and truth.public.cover(*span)
            and self._has_rules(request)
            and any(truth.is_sound(pod, *span) for pod in truth.pods)
            and not truth.has_trap(*span)
        )

    def _has_rules(self, request):
        """Whether the controller has had the time to load them, and we to see that."""
        changed = max(at for at in self.truth.rule_changes if at <= request.ended)
        lost = (self.conditions.held, self.conditions.blind)
        seconds_lost = sum(each.seconds_in(changed, request.began) for each in lost)
        return request.began - changed - seconds_lost >= RULE_SECONDS

    def _leaks(self, request, side, posts):
        answer, span = request.answers[side], (request.began - POST_SECONDS, request.ended)
        return self.is_private(request, side) and (
            answer.pod[0] not in posts.listed(answer.backend, *span)
        )

    def blind_seconds(self, side):
        """By how much it has failed more than the worse of the two stock pods, while blind."""
        ours, *theirs = (len(self._blind_failures(each)) for each in (side, STOCK, CONTROL))
        return (ours - max(theirs)) * PAUSE_SECONDS

    def _blind_failures(self, side):
        return [
            each
            for each in self.requests
            if has_failed(each.answers[side]) and self.is_blind(each) and self.is_comparable(each)
        ]

    def _over_budget(self, side):
        return self._blind_failures(side) if self.blind_seconds(side) > BUDGET_SECONDS else []


def account(story, side, offences):
    """A scenario's steps, with the first and last offence of each kind among them."""
    lines = list(story)
    for kind in {kind for _, kind in offences}:
        requests = [request for request, its in offences if its == kind]
        for request in {each.began: each for each in (requests[0], requests[-1])}.values():
            text = f"!! {side} {kind} ({len(requests)} times): {request.answers[side]}"
            lines.append((request.began, f"{text}; stock {request.answers[STOCK]}"))
    start = next(at for at, text in lines if text.startswith("--"))
    lines.sort(key=itemgetter(0))
    return "\n".join(f"  {at - start:6.2f} {text}" for at, text in lines)
