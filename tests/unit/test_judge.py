"""The duel's judge, on made-up responses: it must convict, and excuse only what it names."""

from types import SimpleNamespace

import pytest

from tests.lab.apps import A, B, C, D
from tests.lab.duel.judge import Judge
from tests.lab.duel.stage import Death, Pod
from tests.lab.duel.traffic import Answer, Pair, Posts

ALWAYS = [(0, 99)]
LOST_NODE = {"deaths": [Death(9, 99, silent=True, alone=False)]}


def is_lost(
    stock,
    ours,
    seconds=2,
    withdrawn=None,
    our_post=(A,),
    stock_fails_too=False,
    deaths=(),
    weights=(0, 0),
    early_until=0,
    posted_at=0,
    tried=(),
    exited=(),
    exited_at=0,
    cluster_ip="198.19.0.1",
    deleted_at=99,
    **conditions,
):
    """From second 10 on, each side gives this outcome for a while."""
    pods = {address: Pod("pod", address, "app") for address in (A, B, C, D)}
    for pod, listens_at in zip(pods.values(), (0, early_until, early_until, 0), strict=True):
        pod.born_at, pod.listens_at = 0, listens_at
    for address in exited:
        pods[address].exited_at = exited_at
    if withdrawn:
        pods[withdrawn].withdrawals.append([0, 99, ""])
    posts = Posts(), Posts()
    for each, listed, weight in zip(posts, ((A,), our_post), weights, strict=True):
        web = {"name": "web", "endpoints": [{"address": a} for a in listed]}
        web["service"] = {"spec": {"clusterIP": cluster_ip}}
        canary = {"name": "canary", "endpoints": [{"address": B}]}
        canary["trafficShapingPolicy"] = {"weight": weight}
        each.add([web | {"alternativeBackends": ["canary"]}, canary], posted_at)
    times = [10 + tenth / 10 for tenth in range(round(seconds * 10))]
    pairs = [Pair(at, at, Answer(stock, "web"), Answer(ours, "web", tried)) for at in times]
    if stock_fails_too:
        pairs[::10] = [each._replace(stock=each.ours) for each in pairs[::10]]
    stage = SimpleNamespace(pod_at=lambda address, _: pods.get(address), deaths=deaths)
    stage.pods, stage.deleted_at = list(pods.values()), {"198.19.0.1": deleted_at}
    return Judge(stage, pairs, posts, **conditions).verdict().lost


@pytest.mark.parametrize(
    ("stock", "ours", "more", "lost"),
    [
        (A, B, {}, False),
        (502, 503, {}, False),
        (A, 503, {}, True),
        (A, 502, {}, True),
        (A, 502, {"stock_fails_too": True, "seconds": 1}, False),
        (A, 502, {"stock_fails_too": True, "seconds": 3}, True),
        (A, 502, {"stock_fails_too": True, "seconds": 3, "blind": ALWAYS}, False),
        (A, 502, {"stock_fails_too": True, "seconds": 6, "blind": ALWAYS}, True),
        (A, 503, {"withdrawn": A}, False),
        (A, 503, {"our_post": ()}, False),
        (A, 503, {"our_post": (), "stock_fails_too": True, "seconds": 3}, False),
        (A, 503, {"posted_at": 11, "seconds": 1}, False),
        (A, 503, {"posted_at": 99}, True),
        (A, 503, {"posted_at": 99, "held": ALWAYS, "stock_fails_too": True, "seconds": 6}, False),
        (A, 502, {"posted_at": 99, "held": ALWAYS}, True),
        (A, 503, {"held": ALWAYS}, True),
        (A, B, {"withdrawn": B}, True),
        (B, B, {"withdrawn": B}, True),
        (A, A, {"withdrawn": A, "deleted_at": 0}, False),
        (A, A, {"withdrawn": A, "deleted_at": 2}, True),
        (A, A, {"withdrawn": A, "cluster_ip": None}, False),
        (A, B, {"withdrawn": B, "deleted_at": 0}, True),
        (A, 502, {"tried": (A,), "exited": [A], "exited_at": 10, "seconds": 0.2}, False),
        (A, 502, {"tried": (A,), "exited": [A], "exited_at": 10}, True),
        (A, 502, {"tried": (B,), "exited": [A], "exited_at": 10, "seconds": 0.2}, True),
        (A, B, {"withdrawn": B, "weights": (30, 30)}, False),
        (A, B, {"withdrawn": B, "weights": (0, 30)}, False),
        (A, B, {"withdrawn": B, "weights": (30, 0)}, True),
        (A, 502, {"weights": (30, 30), "early_until": 12}, False),
        (A, 502, {"weights": (30, 30), "early_until": 11}, True),
        (A, 503, {"weights": (30, 30), "early_until": 12}, True),
        (A, 502, {"early_until": 12}, True),
        (A, 502, {"tried": (B, C, D), "early_until": 12, "exited": [D]}, False),
        (A, 502, {"tried": (B, C, D), "early_until": 12}, True),
        (A, 502, {"tried": (B, B, D), "early_until": 12, "exited": [D]}, True),
        (A, 502, {"tried": (B, C, D), "exited": [B, C, D]}, True),
        (A, "198.18.9.9", {}, True),
        (A, 0, {}, True),
        (A, 0, LOST_NODE | {"seconds": 6}, False),
        (A, 503, LOST_NODE, True),
        (A, 502, {"deaths": [Death(9, 99, silent=False, alone=False)]}, True),
        (A, 0, LOST_NODE | {"eject": True}, False),
        (0, 0, LOST_NODE | {"eject": True, "seconds": 6}, True),
        (A, 503, {"blind": ALWAYS}, False),
        (A, 503, {"blind": ALWAYS, "seconds": 6}, True),
        (A, 503, {"blind": ALWAYS, "held": ALWAYS, "seconds": 6}, True),
        (A, B, {"blind": ALWAYS, "withdrawn": B, "seconds": 6}, True),
    ],
)
def test_the_verdict(stock, ours, more, lost):
    assert is_lost(stock, ours, **more) == lost
