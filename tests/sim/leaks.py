"""Whether a pod is newer than a rule which keeps a request from it, and which a worker lacks.

A rule keeps a request from a pod if it routes the request elsewhere, or if it turns away a client
whom the worker lets through.
"""

import bisect

from tests.sim.pending import backends_of
from tests.sim.routing import TOTAL_WEIGHT, Routing

_EVERYONE = frozenset(range(256))  # the clients, which have the addresses of one /24


def _version_of(state, key):
    ingress = state.written.get(key)
    return ingress and ingress._replace(timeout=0)


def _without_undone_edits(states, birth):
    """The rules at a pod's birth, less the edits that have since been undone. Those count as never
    made, even if a rule that is newer than the pod has meanwhile taken their place."""
    accepted, denied = dict(states[birth].accepted), states[birth].denied
    for later in states[birth + 1 :]:
        denied &= later.denied
        for key in states[birth].written.keys() | later.written.keys():
            version = _version_of(later, key)
            is_edited = version != _version_of(states[birth], key)
            if is_edited and any(version == _version_of(each, key) for each in states[:birth]):
                accepted[key] = later.accepted.get(key)
    return states[birth]._replace(routing=Routing(filter(None, accepted.values())), denied=denied)


def rule_against(states, worker, request, pod):
    """The state from which on, up to the present, the rules keep some one client from the pod."""
    loaded, post = worker.conf.state, worker.post
    birth = bisect.bisect(states, pod.born, key=lambda each: each.version) - 1
    known = min(loaded.version, post.state.version if post else 0)
    if known >= states[birth].version:
        return None
    canary = backends_of(worker, request)[1:]
    is_fallback = bool(canary) and post.backends[canary[0]].weight == TOTAL_WEIGHT

    def kept_out(state):
        is_routed = pod.app.backend in state.routing.backends_of(request, is_fallback)
        return state.kept_out(request) if is_routed else _EVERYONE

    kept, first = _EVERYONE - loaded.kept_out(request), len(states)
    while first and (also_before := kept & kept_out(states[first - 1])):
        kept, first = also_before, first - 1
    if first > birth or states[first].version <= known:
        return None
    if not kept & kept_out(_without_undone_edits(states, birth)):
        return None
    rule, around = states[first], states[first - 1 : first + 1]
    has_moved_canary = around[0].routing.canaries != around[1].routing.canaries
    if has_moved_canary and any(e.routing.has_canary_of_another_route(request) for e in around):
        return rule._replace(cause=f"{rule.cause} for another route's canary")
    return rule
