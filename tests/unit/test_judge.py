"""The duel's judge, on made-up responses."""

import collections
import math

import pytest

from tests.lab.apps import A, B
from tests.lab.duel import totals
from tests.lab.duel.judge import LEAKED, OVER_BUDGET, UNSERVED, Conditions, Judge
from tests.lab.duel.posts import Posts
from tests.lab.duel.traffic import PAUSE_SECONDS, Answer, Request
from tests.lab.duel.truth import Pod, Spans, Truth

SIDES = ("stock", "control", "ours")
START = 100


def since(at):
    return Spans((at, math.inf))


def answer(outcome):
    is_pod = isinstance(outcome, str)
    return Answer(200 if is_pod else outcome, 0, (outcome, 8080) if is_pod else None, "web")


def judge_of(stock, ours, seconds=2, rule_at=0, a=None, b=None, session=None, **spans):
    """A and B are sound from the start, but for these fields. Then each side gives its outcome."""
    truth = Truth()
    truth.plays, truth.rule_changes, truth.public = [(0, "play")], [rule_at], since(0)
    truth.selected = truth.routed = {"app": since(0)}
    for address, fields in ((A, a), (B, b)):
        pod = Pod("pod", address, "app", 0)
        vars(pod).update({"ready": since(0), "working": since(0)} | (fields or {}))
        truth.pods.append(pod)
    answers = dict(zip(SIDES, map(answer, (stock, stock, ours)), strict=True))
    times = [START + n * PAUSE_SECONDS for n in range(round(seconds / PAUSE_SECONDS))]
    conditions = Conditions(*(spans.get(name, Spans()) for name in Conditions._fields))
    return Judge(truth, [Request(at, at, session, answers) for at in times], conditions)


NEW, UNREADY = {"ready": since(START - 0.5)}, {"ready": Spans()}
PRIVATE = {"private": since(0)}


@pytest.mark.parametrize(
    ("stock", "ours", "more", "offence"),
    [
        (A, B, {}, None),
        (A, 503, {}, UNSERVED),
        (A, 404, {}, UNSERVED),
        (500, 500, {"seconds": 80}, UNSERVED),
        (A, 503, {"a": {"label": "no longer selected"}}, UNSERVED),
        (503, 503, {"a": UNREADY, "b": NEW}, None),
        (503, 503, {"a": UNREADY, "b": NEW, "seconds": 3}, UNSERVED),
        (A, 502, {"b": {"working": Spans()}}, None),
        (A, 502, {"b": {"working": Spans()} | UNREADY}, UNSERVED),
        (503, 503, {"rule_at": 90}, None),
        (503, 503, {"rule_at": 85}, UNSERVED),
        (503, 503, {"rule_at": 85, "held": since(95)}, None),
        (503, 503, {"held": since(95)}, UNSERVED),
        (503, 503, {"stock_only": since(95)}, None),
        (A, B, {"b": PRIVATE}, LEAKED),
        (B, B, {"b": PRIVATE, "blind": since(0)}, LEAKED),
        (A, A, {"a": PRIVATE}, None),
        (A, "198.18.9.9", {}, LEAKED),
        (A, 503, {"blind": since(0), "seconds": 4}, None),
        (A, 503, {"blind": since(0), "seconds": 6}, OVER_BUDGET),
        (503, 503, {"blind": since(0), "seconds": 6}, None),
        (
            A,
            503,
            {"blind": Spans((100, 103), (106, 109)), "seconds": 9, "rule_at": 99},
            OVER_BUDGET,
        ),
    ],
)
def test_the_verdict(stock, ours, more, offence):
    posts = Posts()
    posts.add([{"name": "web", "endpoints": [{"address": A}]}], 0)
    found = {kind for _, kind in judge_of(stock, ours, **more).offences("ours", posts)}
    assert found == ({offence} if offence else set())


@pytest.mark.parametrize(("weight", "listed"), [(0, {A}), (10, {A, B})])
def test_a_canarys_pods_are_listed_only_with_a_weight(weight, listed):
    posts, policy = Posts(), {"trafficShapingPolicy": {"weight": weight}}
    web = {"name": "web", "endpoints": [{"address": A}], "alternativeBackends": ["canary"]}
    posts.add([web, {"name": "canary", "endpoints": [{"address": B}], **policy}], 0)
    assert posts.listed("web", 1, 2) == listed


@pytest.mark.parametrize(
    ("plays", "too_soon", "losers"),
    [
        ([(5, 5, 5)] * 9, 0, []),
        ([(5, 5, 6)] * 9, 0, ["ours"]),
        ([(5, 5, 6)] * 9, 1, []),
        ([(4, 6, 6), (6, 4, 6)] * 5, 0, []),
        ([(4, 6, 6), (6, 4, 6)] * 50, 0, ["ours"]),
    ],
)
def test_ours_may_exceed_stock_only_as_the_control_does(plays, too_soon, losers):
    keys = [(side, totals.FAILED) for side in SIDES]
    counts = [collections.Counter(dict(zip(keys, each, strict=True))) for each in plays]
    found = totals.compare([totals.Sample(0, "play", each, too_soon) for each in counts], SIDES)
    assert [side for each in found if each.play == "play" for side in each.losers] == losers


@pytest.mark.parametrize(("a", "moves"), [({}, 1), ({"terminating_at": 0}, 0)])
def test_a_session_has_moved_if_its_pod_could_have_kept_it(a, moves):
    judge = judge_of(A, A, a=a, session=1)
    last = judge.requests[-1]
    judge.requests.append(last._replace(answers=last.answers | {"ours": answer(B)}))
    (sample,) = totals.samples(0, judge, has_sessions=True)
    assert (sample.counts["ours", totals.MOVED], sample.counts["stock", totals.MOVED]) == (moves, 0)
