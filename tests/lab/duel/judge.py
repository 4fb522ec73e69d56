"""Compares the two pods' responses to one scenario, request by request.

Ours offends when it fails a request that stock serves, or reaches a pod that was withdrawn. Each
offence is either explained by one of the causes below, or it loses the scenario.
"""

import collections
import itertools
import math
from operator import itemgetter
from typing import NamedTuple

from tests.lab.duel.traffic import PAUSE_SECONDS, Posted

POLL_SECONDS = 1.3  # each worker takes up a post at a moment of its own, within a second
NOTICE_SECONDS = 1.5  # from a Pod's change to its slice's, on a busy machine
SYNC_SECONDS = 3.4  # the least time between two posts
BLIND_SECONDS = 5
TRIES = 3  # the controller's default
EJECT_SECONDS = 3.5  # from the first request that meets a silent pod, on a busy machine

FAILED, WITHDRAWN = "failed where stock served", "reached a withdrawn pod"
STOCK_MISUSED = "stock used a pod that was unready or no longer the Service's"
STOCK_TOO = "stock did the same within a poll"
OUT_OF_STEP = "the two controllers were out of step"
BOTH_POSTED = "both controllers had given the pod a canary's weight"
UNPOLLED = "the workers took up a post at different moments"
UNPOSTED = "our controller stood still between a reload and its post"
UNKNOWN = "the controller had just added the backend, with an outdated list"
GONE = "the controller posted the pod for a Service that had gone, and that we never followed"
EXITED = "the pod exited between the two requests"
BLIND = "we were blind"
SILENT = "it drew a silent pod that was still ready, and stock drew another"
EARLY_CANARY = "both controllers had posted a canary that did not listen yet, and only ours drew it"
OUT_OF_TRIES = "its tries went to new pods that did not listen yet, and old ones that had exited"
NOT_EJECTED = "went on trying a silent pod"


class Verdict(NamedTuple):
    tally: collections.Counter  # of requests
    offences: list  # (pair, kind), unexplained
    longest_blind: float  # seconds of offences in a row
    posts: tuple  # of stock's controller, and of ours

    @property
    def lost(self):
        return bool(self.offences)


def has_failed(answer):
    return isinstance(answer.outcome, int)


class Judge:
    """`blind` and `held` are the spans in which our path had a fault, and the controllers stood."""

    def __init__(self, stage, pairs, posts, blind=(), held=(), eject=False):
        self.stage, self.pairs, self.posts = stage, pairs, posts
        self.blind, self.held, self.eject = blind, held, eject

    def verdict(self):
        tally = collections.Counter(requests=len(self.pairs))
        offences, shared, blind = [], [], []
        for pair in self.pairs:
            tally["stock failed"] += has_failed(pair.stock)
            tally["ours failed"] += has_failed(pair.ours)
            tally["stock reached a withdrawn pod"] += self._misuses(pair, pair.stock)
            tally["ours reached a withdrawn pod"] += self._misuses(pair, pair.ours)
            if death := self._death(pair):
                fault = "lost node" if death.silent else "crash"
                when = f"during a {fault}, {'with' if self.eject else 'without'} ejection"
                tally[f"{when}: stock failed"] += has_failed(pair.stock) and not death.alone
                tally[f"{when}: ours failed"] += has_failed(pair.ours) and not death.alone
            if not (kind := self._offence(pair)):
                continue
            cause = self._cause(pair, kind)
            tally[f"{kind}: {cause or 'UNEXPLAINED'}"] += 1
            if cause is None:
                offences.append((pair, kind))
            elif cause == STOCK_TOO and kind == FAILED:
                shared.append((pair, kind))
            elif cause == BLIND and (kind == FAILED or not _within(self.held, pair)):
                blind.append((pair, kind))  # a controller that stands has no news to give us
        # Where both fail, chance decides who does when. It does not make ours fail more for long.
        only_stock = sum(has_failed(p.stock) and not has_failed(p.ours) for p in self.pairs)
        if len(shared) > only_stock + POLL_SECONDS / PAUSE_SECONDS:
            for pair, kind in shared:
                (blind if _within(self.blind, pair) else offences).append((pair, kind))
            blind.sort(key=lambda offence: offence[0].began)
        offences += self._not_ejected()
        runs = _runs(blind)
        spans = [run[-1][0].began - run[0][0].began for run in runs]
        for run, span in zip(runs, spans, strict=True):
            offences += run if span > BLIND_SECONDS else []
        return Verdict(tally, offences, max(spans, default=0), self.posts)

    def _death(self, pair):
        spans = ((d, d.start - PAUSE_SECONDS, d.end + NOTICE_SECONDS) for d in self.stage.deaths)
        return next((death for death, start, end in spans if start <= pair.began <= end), None)

    def _not_ejected(self):
        """Whatever stock did. While we are blind, the backend may be the controller's."""
        first, late = {}, []
        for pair in self.pairs if self.eject else ():
            death = self._death(pair)
            if death and not death.alone and pair.ours.outcome == 0:
                since = first.setdefault(death, pair.began)
                blind = any(start <= pair.began and since <= end for start, end in self.blind)
                if pair.began - since > EJECT_SECONDS and not blind:
                    late.append((pair, NOT_EJECTED))
        return late

    def _pod(self, pair, answer):
        return None if has_failed(answer) else self.stage.pod_at(answer.outcome, pair.ended)

    def _misuses(self, pair, answer):
        if has_failed(answer):
            return False
        pod = self._pod(pair, answer)
        return pod is None or pod.is_withdrawn(
            answer.backend, pair.began - NOTICE_SECONDS, pair.ended
        )

    def _offence(self, pair):
        if has_failed(pair.ours) and not has_failed(pair.stock):
            return FAILED
        return WITHDRAWN if self._misuses(pair, pair.ours) else None

    def _cause(self, pair, kind):
        near = [each for each in self.pairs if abs(each.began - pair.began) <= POLL_SECONDS]
        if kind == FAILED:
            pod = self._pod(pair, pair.stock)
            if pod is None or pod.disowned_at < pair.ended:
                return STOCK_MISUSED
            if any(pod.is_withdrawn(pair.stock.backend, each.began, each.began) for each in near):
                return STOCK_MISUSED
            if pair.ours.outcome == 503 and self._unposted(pair):
                return UNPOSTED
            if pair.ours.outcome == 0 and (death := self._death(pair)) and death.silent:
                return SILENT
            if pair.ours.outcome == 502 and self._has_early_canary(pair):
                return EARLY_CANARY
            if pair.ours.outcome == 502 and self._out_of_tries(pair):
                return OUT_OF_TRIES
            if pair.ours.outcome == 502 and self._exited_meanwhile(pair, pod):
                return EXITED
            if self._unpolled(pair, pod):
                return UNPOLLED
            if self._out_of_step(pair):
                return OUT_OF_STEP
            # Last, because it has an allowance, which failures with another cause must not use up.
            if any(has_failed(each.stock) for each in near):
                return STOCK_TOO
        elif self._just_added(pair):
            return UNKNOWN
        elif self._came_too_late(pair):
            return GONE
        elif (posted := self._posted_as_canary(pair, pair.ours.outcome))[1]:
            return BOTH_POSTED if posted[0] else OUT_OF_STEP
        if not _within(self.blind, pair):
            return None
        if kind == WITHDRAWN and any(each.stock.outcome == pair.ours.outcome for each in near):
            return STOCK_TOO
        return BLIND

    def _unposted(self, pair):
        """Whether nginx.conf names a backend that the controller has not had the time to post."""
        (post,) = self.posts[1].between(pair.began, pair.began)
        return _within(self.held, pair) and pair.ours.backend not in post

    def _unpolled(self, pair, pod):
        """Whether the two workers may have had different posts, of which ours lacked the backend,
        or the terminating pod that stock used."""
        posts, name = self.posts[1], pair.ours.backend
        around = posts.between(pair.began - POLL_SECONDS, pair.ended + POLL_SECONDS)
        if not all(name in post for post in around):
            return pair.ours.outcome == 503 and any(name in post for post in around)
        lately = posts.between(pair.began - POLL_SECONDS, pair.ended + 3 * PAUSE_SECONDS)
        return pod.terminating_at < pair.ended and any(
            pod.address not in post[name].addresses for post in lately
        )

    def _just_added(self, pair):
        """Whether the pod came with the backend's first post, which the sidecar has to read."""
        posts = self.posts[1].between(pair.began - SYNC_SECONDS - POLL_SECONDS, pair.ended)
        return any(
            pair.ours.backend not in earlier
            and pair.ours.outcome in later.get(pair.ours.backend, Posted()).addresses
            for earlier, later in itertools.pairwise(posts)
        )

    def _came_too_late(self, pair):
        """Whether the pod is in a post that the sidecar cannot match to a Service, so that the
        backend is the controller's. The controller looks a Service up twice, for its pods and for
        its spec, so a deletion in between gives pods without a spec."""
        posts = self.posts[1].between(pair.began - POLL_SECONDS, pair.ended + 3 * PAUSE_SECONDS)
        gone_at = self.stage.deleted_at | {None: -math.inf}
        return any(
            pair.ours.outcome in posted.addresses
            and gone_at.get(posted.cluster_ip, math.inf) < posted.since + POLL_SECONDS
            for posted in (post.get(pair.ours.backend, Posted()) for post in posts)
        )

    def _exited_meanwhile(self, pair, pod):
        """Whether ours tried only the pod that served stock, in the moment of its exit."""
        is_exiting = pair.began - 3 * PAUSE_SECONDS <= pod.exited_at <= pair.ended
        return is_exiting and set(pair.ours.tried) == {pod.address}

    def _early(self, pair):
        """The addresses of the pods that did not listen yet."""
        pods = self.stage.pods
        return {p.address for p in pods if p.born_at <= pair.ended and pair.began < p.listens_at}

    def _has_early_canary(self, pair):
        return any(all(self._posted_as_canary(pair, address)) for address in self._early(pair))

    def _out_of_tries(self, pair):
        """A stated limit: each try went to another pod, and the request met both kinds."""
        tried = set(pair.ours.tried)
        old = [self.stage.pod_at(address, pair.ended) for address in tried - self._early(pair)]
        exited = all(pod and pod.exited_at < pair.ended for pod in old)
        return len(tried) == TRIES and 0 < len(old) < TRIES and exited

    def _posted_as_canary(self, pair, address):
        """For each controller, whether it had itself given the pod a canary's weight. One that has
        stood still can catch up on slices before it does on Ingresses."""

        def has(post):
            names = post.get(pair.ours.backend, Posted()).canaries
            canaries = [post.get(name, Posted()) for name in names]
            return any(address in each.addresses and each.weight for each in canaries)

        span = (pair.began - POLL_SECONDS, pair.ended + 3 * PAUSE_SECONDS)
        return [any(map(has, posts.between(*span))) for posts in self.posts]

    def _out_of_step(self, pair):
        """Whether our own controller gave another route, or a list that stock's did not have."""
        if pair.stock.backend != pair.ours.backend:
            return True
        span = (pair.began - POLL_SECONDS, pair.ended)
        stock, ours = (
            {post.get(pair.ours.backend) for post in posts.between(*span)} for posts in self.posts
        )
        return bool(ours - stock)


def _within(spans, pair):
    return any(start <= pair.ended and pair.began <= end for start, end in spans)


def _runs(offences):
    """Offences in a row, which are those with less than a second between them."""
    runs = [offences[:1]] if offences else []
    for earlier, later in itertools.pairwise(offences):
        if later[0].began - earlier[0].began > 1:
            runs.append([])
        runs[-1].append(later)
    return runs


def account(stage, verdict):
    """A scenario's steps, with the first and last offence of each kind among them."""
    lines = list(stage.story)
    for kind in {kind for _, kind in verdict.offences}:
        pairs = [pair for pair, its in verdict.offences if its == kind]
        for pair in {pairs[0], pairs[-1]}:
            text = f"ours {pair.ours.outcome}, stock {pair.stock.outcome}, on {pair.ours.backend}"
            text += f"; ours tried {pair.ours.tried}"
            lines.append((pair.began, f"!! {kind} ({len(pairs)} times): {text}"))
            for side, posts in zip(("stock's", "our"), verdict.posts, strict=True):
                posted = posts.between(pair.began, pair.began)[0].get(pair.ours.backend)
                lines.append((pair.began, f"   {side} controller had posted {posted}"))
    start = next(at for at, text in lines if text.startswith("--"))
    lines.sort(key=itemgetter(0))
    return "\n".join(f"  {at - start:6.2f} {text}" for at, text in lines)
