"""The duel's judges, on made-up responses."""

import collections
import math
import random

import pytest

from tests.lab.apps import A, B, C, address
from tests.lab.duel import record, totals
from tests.lab.duel.judge import LEAKED, OVER_BUDGET, UNSERVED, WAIT_HURTS, Judge
from tests.lab.duel.posts import Posts
from tests.lab.duel.record import Conditions, Played, Round
from tests.lab.duel.schedule import Plan
from tests.lab.duel.traffic import PAUSE_SECONDS, Answer, Request
from tests.lab.duel.truth import Pod, Spans, Truth
from tests.lab.duel.verdict import Verdict

SIDES = ("stock", "control", "ours")
START = 100
QUICK = [3.4 * n for n in range(60)]
EARLY = [0, 5, 10]  # these posts show that the rules of the set-up have loaded


def since(at):
    return Spans((at, math.inf))


def answer(outcome):
    if isinstance(outcome, Answer):
        return outcome
    is_pod = isinstance(outcome, str)
    return Answer(200 if is_pod else outcome, 0, (outcome, 8080) if is_pod else None, "web")


def backend(name, *pods, port="8080", **fields):
    return {"name": name, "endpoints": [{"address": each, "port": port} for each in pods], **fields}


def posts_at(times, repeats=(), listed=(A,), port="8080"):
    """Each sync has moved a pod of another tenant. At `repeats`, the last post comes again."""
    posts = Posts()
    for at in sorted([*times, *repeats]):
        moves = sum(each <= at for each in times)
        posts.add([backend("web", *listed, port=port), backend("busy", address(moves))], at)
    return posts


def round_of(stock, ours, seconds=2, rule_at=0, a=None, b=None, session=None, **more):
    """A and B are sound from the start, but for these fields. Then each side gives its outcome."""
    truth = Truth()
    truth.plays, truth.rule_changes, truth.public = [(0, "play")], [rule_at], since(0)
    truth.selected = truth.routed = {"app": since(0)}
    for pod_address, fields in ((A, a), (B, b)):
        pod = Pod("pod", pod_address, "app", 0)
        vars(pod).update({"ready": since(0), "working": since(0)} | (fields or {}))
        truth.pods.append(pod)
    answers = dict(zip(SIDES, map(answer, (stock, stock, ours)), strict=True))
    times = [START + n * PAUSE_SECONDS for n in range(round(seconds / PAUSE_SECONDS))]
    requests = [Request(at, at, session, answers) for at in times]
    played = Played(0, more.get("annotations", {}), [(0, "-- play")], truth, requests)
    conditions = Conditions(*(more.get(name, Spans()) for name in Conditions._fields))
    posts = dict.fromkeys(SIDES, posts_at(more.get("syncs", QUICK), more.get("repeats", ())))
    posts["ours"] = more.get("our_posts", posts["ours"])
    plan, with_sidecar = Plan([0], more.get("controller", "free")), more.get("sidecars", ["ours"])
    return Round(plan, [played], posts, with_sidecar, conditions, PAUSE_SECONDS, [])


def judge_of(*outcomes, **more):
    played = round_of(*outcomes, **more)
    return Judge(played.scenarios[0], played)


def offences(*outcomes, **more):
    return {kind for _, kind in judge_of(*outcomes, **more).offences("ours")}


NEW, UNREADY = {"ready": since(START - 0.5)}, {"ready": Spans()}
PRIVATE = {"private": since(0)}


@pytest.mark.parametrize(
    ("stock", "ours", "more", "offence"),
    [
        (A, B, {}, None),
        (A, 503, {}, UNSERVED),
        (A, 404, {}, UNSERVED),
        (500, 500, {"seconds": 80}, UNSERVED),
        (500, 500, {"sidecars": []}, None),
        (A, 503, {"a": {"label": "no longer selected"}}, UNSERVED),
        (503, 503, {"a": UNREADY, "b": NEW}, None),
        (503, 503, {"a": UNREADY, "b": NEW, "seconds": 3}, UNSERVED),
        (A, 502, {"b": {"working": Spans()}}, None),
        (A, 502, {"b": {"working": Spans()} | UNREADY}, UNSERVED),
        (503, 503, {"rule_at": 95}, None),
        (503, 503, {"rule_at": 85}, UNSERVED),
        (503, 503, {"syncs": EARLY}, UNSERVED),
        (503, 503, {"stock_only": since(95)}, None),
        (A, B, {"b": PRIVATE}, LEAKED),
        (A, B, {"b": PRIVATE, "sidecars": []}, LEAKED),
        (B, B, {"b": PRIVATE, "stale": since(0)}, LEAKED),
        (A, A, {"a": PRIVATE}, None),
        (A, "198.18.9.9", {}, LEAKED),
        (A, 503, {"stale": since(0), "seconds": 4}, None),
        (A, 503, {"stale": since(0), "seconds": 6}, OVER_BUDGET),
        (503, 503, {"stale": since(0), "seconds": 6}, None),
        (A, Answer(0), {"stale": since(0), "seconds": 6}, OVER_BUDGET),
        (A, Answer(503, backend="renamed"), {"stale": since(0), "seconds": 6}, None),
        (A, 503, {"stale": since(0), "seconds": 6, "our_posts": posts_at(QUICK, listed=[])}, None),
        (
            A,
            503,
            {"stale": Spans((100, 103), (106, 109)), "seconds": 9, "rule_at": 99},
            OVER_BUDGET,
        ),
    ],
)
def test_the_verdict(stock, ours, more, offence):
    assert offences(stock, ours, **more) == ({offence} if offence else set())


@pytest.mark.parametrize(
    ("later_syncs", "more", "is_owed"),
    [
        ([], {"rule_at": 20}, False),
        ([60], {"rule_at": 20}, False),
        ([60, 95], {"rule_at": 20}, True),
        ([60, 99], {"rule_at": 20}, False),
        ([60, 61], {"rule_at": 20}, False),
        ([20.5, 60], {"rule_at": 20}, False),
        ([60], {"rule_at": 20, "repeats": [70, 80, 90]}, False),
        ([60, 65], {"rule_at": 20, "slow_master": Spans((59, 75))}, False),
        ([60, 65, 80, 90], {"rule_at": 20, "slow_master": Spans((59, 75))}, True),
        ([30, 60], {"stale": Spans((20, 40))}, False),
        ([50, 60], {"stale": Spans((20, 40))}, True),
        ([60], {"restarting": Spans((20, 25))}, False),
        ([50, 60], {"restarting": Spans((20, 25))}, True),
    ],
)
def test_an_answer_is_owed_once_two_later_syncs_have_posted(later_syncs, more, is_owed):
    found = offences(503, 503, syncs=EARLY + later_syncs, **more)
    assert found == ({UNSERVED} if is_owed else set())


@pytest.mark.parametrize(
    ("stock", "more", "hurts"),
    [
        (A, {}, True),
        (A, {"seconds": 4}, False),
        (503, {}, False),
        (A, {"b": {"working": Spans()}}, False),
        (A, {"our_posts": posts_at(EARLY, listed=[C])}, False),
        (A, {"our_posts": posts_at(EARLY, port="9443")}, False),
    ],
)
def test_we_owe_what_stock_gives_while_a_slow_controller_loads_a_rule(stock, more, hurts):
    more = {"controller": "slow", "syncs": EARLY, "rule_at": 90, "seconds": 6} | more
    assert offences(stock, 503, **more) == ({WAIT_HURTS} if hurts else set())


@pytest.mark.parametrize(("is_posted", "found"), [(True, {UNSERVED}), (False, set())])
def test_a_default_backend_is_owed_only_while_it_is_posted(is_posted, found):
    name, posts = "custom-default-backend-shop-sorry", posts_at(EARLY)
    posts.add([backend(name, C)] * is_posted, 90)
    assert offences(503, Answer(503, backend=name), our_posts=posts) == found


def with_canary(weight, pod):
    canary = backend("canary", pod, trafficShapingPolicy={"weight": weight})
    return [backend("web", A, alternativeBackends=["canary"]), canary]


@pytest.mark.parametrize(("weight", "listed"), [(0, {A}), (10, {A, B})])
def test_a_canarys_pods_are_listed_only_with_a_weight(weight, listed):
    posts = Posts()
    posts.add(with_canary(weight, B), 0)
    assert posts.listed("web", 1, 2) == listed


@pytest.mark.parametrize(
    ("differs", "is_excused"),
    [
        ({}, True),
        ({"canary": ""}, False),
        ({"tried": f"{B}:8080"}, False),
        ({"tried": f"{B}:8080, {B}:8080"}, False),
        ({"earlier_weight": 0}, False),
        ({"posted_at": START - 10}, False),
        ({"posted_at": START + 10}, False),
        ({"posted_pod": C}, False),
    ],
)
def test_a_canary_retry_is_excused_only_if_the_record_shows_all_of_it(differs, is_excused):
    facts = {"canary": "canary", "tried": f"{C}:8080, {B}:8080", "earlier_weight": 50}
    facts |= {"posted_at": START - 1, "posted_pod": B} | differs
    posts = Posts()
    posts.add(with_canary(facts["earlier_weight"], C), 0)
    posts.add(with_canary(0, facts["posted_pod"]), facts["posted_at"])
    retried = Answer(200, 0, (B, 8080), "web", facts["tried"], facts["canary"])
    found = offences(A, retried, b=PRIVATE, our_posts=posts)
    assert found == (set() if is_excused else {LEAKED})


def samples_of(failures, play="play", too_soon=0, rounds=None):
    """`failures` has a count for each side in each scenario. By default, each has its own round."""
    keys = [(side, totals.FAILED) for side in SIDES]
    counts = [collections.Counter(dict(zip(keys, each, strict=True))) for each in failures]
    return [
        totals.Sample("quick", seed % (rounds or len(counts)), seed, play, each, too_soon)
        for seed, each in enumerate(counts)
    ]


def lost_plays(samples):
    return {each.play for each in totals.compare(samples, SIDES) if each.losers}


@pytest.mark.parametrize(
    ("failures", "too_soon", "loses"),
    [
        ([(5, 5, 5)] * 9, 0, False),
        ([(5, 5, 6)] * 9, 0, True),
        ([(5, 5, 6)] * 9, 1, False),
        ([(5, 5, 0)] * 9, 0, False),
        ([(0, 0, 0)] * 20 + [(0, 0, 500)], 0, False),
        ([(5, 5, 6)] * 9 + [(60, 60, 0)], 0, True),
        ([(4, 6, 7), (7, 4, 6), (6, 7, 4)] * 20, 0, False),
        ([(4, 6, 7), (6, 4, 7), (4, 6, 7), (6, 7, 4)] * 15, 0, True),
    ],
)
def test_ours_loses_a_sum_only_by_more_than_chance(failures, too_soon, loses):
    assert ("play" in lost_plays(samples_of(failures, too_soon=too_soon))) == loses


@pytest.mark.parametrize(("rounds", "loses"), [(1, False), (2, False), (16, True)])
def test_the_scenarios_of_one_round_count_once(rounds, loses):
    assert bool(lost_plays(samples_of([(0, 0, 3)] * 16, rounds=rounds))) == loses


def test_the_more_sums_are_compared_the_further_one_must_stand_out():
    chance, suspect = random.Random(0), samples_of([(0, 0, 1)] * 6)
    others = [
        sample
        for play in range(1, 41)
        for sample in samples_of([chance.sample((0, 0, 1), 3) for _ in range(6)], str(play))
    ]
    assert "play" in lost_plays(suspect)
    assert "play" not in lost_plays(suspect + others)


@pytest.mark.parametrize(("a", "moves"), [({}, 1), ({"terminating_at": 0}, 0)])
def test_a_session_has_moved_if_its_pod_could_have_kept_it(a, moves):
    judge = judge_of(A, A, a=a, session=1, annotations={"affinity-mode": "persistent"})
    last = judge.requests[-1]
    judge.requests.append(last._replace(answers=last.answers | {"ours": answer(B)}))
    (sample,) = totals.samples(judge)
    assert (sample.counts["ours", totals.MOVED], sample.counts["stock", totals.MOVED]) == (moves, 0)


@pytest.mark.parametrize(("stocks_seconds", "slow"), [(0.1, 1), (0.6, 0)])
def test_slow_requests_count_only_if_the_machine_was_not_overloaded(stocks_seconds, slow):
    stock, ours = (answer(A)._replace(seconds=each) for each in (stocks_seconds, 2))
    (sample,) = totals.samples(judge_of(stock, ours, seconds=PAUSE_SECONDS))
    assert sample.counts["ours", totals.SLOW] == slow


@pytest.mark.parametrize(("ours", "passes"), [(B, True), (503, False)])
def test_a_saved_round_can_be_judged_again(tmp_path, ours, passes):
    round_of(A, ours).save(tmp_path)
    verdict = Verdict()
    (file,) = record.saved_in(tmp_path)
    verdict.add(record.load(file))
    assert verdict.conclude() == passes
