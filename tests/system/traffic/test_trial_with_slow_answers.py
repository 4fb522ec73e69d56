"""Rollouts of healthy pods whose answers take long, so that their trials do too."""

import itertools
import time

import pytest

from tests.lab.apps import DRAINING, A, B, address, endpoint
from tests.lab.waiting import Waiting

OLD, NEW = list(map(address, range(8))), list(map(address, range(8, 16)))
SHARE = 12  # of the requests that are open at a time, what stock gives each pod
CAPACITY = 1.5 * SHARE
KEYED = {"hash": {"upstream-hash-by": "$http_key"}, "cookie": {"affinity": "cookie"}}


def replace(app, sidecar, old, count):
    """So many of the old pods are terminating, and as many new ones are ready."""
    ready = [*old[count:], *NEW[:count]]
    app.set([*ready, *(endpoint(each, DRAINING) for each in old[:count])])
    sidecar.acknowledged(app.backend, *ready)


@pytest.mark.parametrize("controller", ["quick", "late"])
def test_a_rolling_update_overloads_no_old_pod(lab, ingress, sidecar, start, controller):
    old, steps = OLD[:4], (2, 4) if controller == "quick" else (1, 2, 3, 4)
    app = lab.app("web", old)
    start()
    with Waiting(lab, ingress, app, old, slow=NEW[:4]) as requests:
        for count in steps:
            replace(app, sidecar, old, count)
            assert max(requests.send(4 * SHARE).values()) <= CAPACITY
            if controller == "quick":
                ingress.sync()
        assert set(requests.outcomes()) <= {*old, *NEW}


def test_the_last_old_pod_is_not_left_alone_with_the_load(lab, ingress, sidecar, start):
    app = lab.app("web", OLD)
    start()
    replace(app, sidecar, OLD, 7)
    with Waiting(lab, ingress, app, OLD, slow=NEW[:7]) as requests:
        reached = requests.send(8 * SHARE)
        assert max(reached[each] for each in OLD) <= CAPACITY
        assert set(requests.outcomes()) <= {*OLD, *NEW}


def test_long_polls_move_to_new_pods_before_those_have_answered(lab, ingress, sidecar, start):
    """The old pods exit after 8 s, and cut off what they hold. In stock, that is all 36 polls."""
    old = OLD[:2]
    app = lab.app("web", old)
    start()
    replace(app, sidecar, old, 2)
    cut_off = 0
    with Waiting(lab, ingress, app, [], slow=[*old, *NEW[:2]]) as polls:
        for _ in range(36):
            cut_off += not polls.send(1).keys().isdisjoint(old)
            time.sleep(8 / 36)
    assert cut_off <= 36 / 3


def test_an_activator_gets_the_requests_that_a_closing_pod_would_fail(lab, ingress, sidecar, start):
    """The app scales to zero, and an activator in a second slice holds requests meanwhile."""
    app = lab.app("web", [A])
    start()
    app.set([B], name="web-activator")
    app.set([endpoint(A, DRAINING)])
    sidecar.acknowledged(app.backend, B)
    lab.pods.fail(A)
    with Waiting(lab, ingress, app, [A], slow=[B]) as requests:
        for _ in range(40):
            if requests.send(1)[A]:
                time.sleep(0.1)
                ingress.lua("return 1")  # each worker has then read that pod's answer
        assert requests.outcomes().count(B) >= 39


@pytest.mark.parametrize("notes", KEYED.values(), ids=KEYED)
def test_no_key_returns_to_a_pod_that_it_has_left(lab, ingress, sidecar, start, notes):
    """One old pod goes before any new pod is ready, and two go when three new ones come."""
    keys, old, new = 60, OLD[:4], NEW[:3]
    app = lab.app("web", old, notes)
    start()
    with Waiting(lab, ingress, app, old, slow=new) as requests:
        requests.send(keys)
        app.set([endpoint(old[0], DRAINING), *old[1:]])
        sidecar.acknowledged(app.backend, *old[1:])
        requests.send(keys)
        replace(app, sidecar, old, 3)
        for _ in range(3):
            requests.send(keys)
            time.sleep(0.5)  # so that the allowance grows, and further keys are admitted
        pods = requests.outcomes()
        requests.send(keys)
        pods += requests.outcomes()
    assert set(pods[2 * keys : 3 * keys]) & set(old[1:3])  # terminating pods have stood in
    assert set(pods[-keys:]) == {old[3], *new}
    for key in range(keys):
        homes = [pod for pod, _ in itertools.groupby(pods[key::keys])]
        assert len(homes) == len(set(homes)), key
