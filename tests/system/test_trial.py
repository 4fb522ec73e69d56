"""Pods that are ready too early. The controller is late, so it lists none of the new ones."""

import collections
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import web
from tests.lab.apps import DRAINING, A, B, C, address, endpoint
from tests.lab.process import until

HASH = {"upstream-hash-by": "$http_key"}
BALANCERS = {
    "round robin": {},
    "ewma": {"load-balance": "ewma"},
    "hash": HASH,
    "balanced": {"affinity": "cookie"},
    "persistent": {"affinity": "cookie", "affinity-mode": "persistent"},
}


def trials_since(began):
    """The most that a failing pod can have had: at 0, 2, 6, 14 and 30 s, and each 30 s after."""
    seconds = time.monotonic() - began
    return sum(seconds >= at for at in (0, 2, 6, 14, *range(30, 200, 30)))


def outcomes(ingress, app, count=200):
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda key: ingress.get(app.host, Key=str(key)), range(count))
        return collections.Counter(each.outcome for each in responses)


@pytest.mark.parametrize("notes", BALANCERS.values(), ids=BALANCERS)
def test_a_cold_pod_costs_one_request_and_then_gets_its_share(lab, ingress, sidecar, start, notes):
    app, new = lab.app("web", [A], notes), list(map(address, range(6)))
    start()
    lab.pods.fail(*new)
    began, reached = time.monotonic(), lab.pods.count(*new)
    for old in (A, endpoint(A, DRAINING)):  # first as another pod, then as the last resort
        app.set([old, *new])
        sidecar.acknowledged(app.backend, *new, *[A] * (old == A))
        seen = outcomes(ingress, app)
        assert seen.keys() <= {A, 503} and 0 < max(reached()) <= trials_since(began)
    lab.pods.fail(*new, failing=False)
    # The host's EWMA takes the better of two pods, so the one with the worst score gets nothing.
    shares = len(new) - (notes == BALANCERS["ewma"])
    until(lambda: (seen := set(outcomes(ingress, app))) <= set(new) and len(seen) >= shares)


def test_a_healthy_pod_has_one_request_at_a_time_until_it_answers(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    reached = lab.pods.count(B)
    with contextlib.closing(web.connect(ingress.port)) as connection:
        connection.request("GET", "/?late=first", headers={"Host": app.host})
        until(lambda: reached() == [1])
        assert ingress.served(app.host) == {A}
        lab.pods.release("first")
        assert connection.getresponse().headers["X-Pod"] == B
    assert ingress.served(app.host) == {B}


def test_the_header_is_the_answer(lab, ingress, sidecar, start):
    """A stream or a WebSocket may go on for hours."""
    app = lab.app("web", [A], {"proxy-buffering": "off"})
    start()
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    reached = lab.pods.count(B)
    with contextlib.closing(web.connect(ingress.port)) as connection:
        connection.request("GET", "/?stream=long", headers={"Host": app.host})
        until(lambda: reached() == [1])
        until(lambda: ingress.served(app.host) == {B})
        lab.pods.release("long")
        assert connection.getresponse().read() == b"ok"


def test_an_answer_behind_a_custom_error_page_counts(lab, ingress, sidecar, start):
    lab.app("errors", [C], exposed=False)
    app = lab.app("web", [A], {"custom-http-errors": "404", "default-backend": "errors"})
    start()
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.get(app.host, "/?status=404").tried[0].startswith(B)
    assert ingress.served(app.host) == {B}


def test_a_pod_that_drops_connects_holds_up_one_request(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    lab.pods.silence(B)
    app.set([A, B])
    sidecar.acknowledged(app.backend, A, B)
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: ingress.get(app.host), range(200)))
    assert {each.outcome for each in responses} == {A}
    assert 0 < sum(B in each.tried for each in responses) <= trials_since(began)


def test_a_listed_pod_is_on_trial_no_more(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    lab.pods.fail(B)
    app.set([A, B])
    sidecar.acknowledged(app.backend, A, B)
    outcomes(ingress, app)
    ingress.sync()
    assert outcomes(ingress, app)[503] > 80


@pytest.mark.parametrize("name", ["hash", "balanced"])
def test_no_key_goes_back_and_forth(lab, ingress, sidecar, start, name):
    def homes():
        found = {}
        for key in range(40):
            headers = {"Key": str(key), "Cookie": f"INGRESSCOOKIE={key}"}
            found[key] = ingress.get(app.host, **headers).outcome
        return found

    app = lab.app("web", [A, B], BALANCERS[name])
    start()
    before = homes()
    lab.pods.fail(C)
    app.set([A, B, C])
    sidecar.acknowledged(app.backend, A, B, C)
    during = homes()
    assert 503 in during.values() and all(during[key] in (before[key], 503) for key in before)
    lab.pods.fail(C, failing=False)
    until(lambda: C in homes().values())
    after = homes()
    assert all(after[key] in (before[key], C) for key in before)
    ingress.sync()
    assert homes() == after


def test_pods_from_zero_are_served_at_once(lab, ingress, sidecar, start):
    app = lab.app("web", [])
    start()
    app.set([A])
    sidecar.acknowledged(app.backend, A)
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    assert ingress.served(app.host) == {A}
    assert drop().outcome == A


@pytest.mark.parametrize(
    "old", [[], [A], [endpoint(A, DRAINING)]], ids=["none", "ready", "leaving"]
)
def test_requests_spread_evenly_when_every_pod_fails(lab, ingress, sidecar, start, old):
    new = list(map(address, range(4)))
    app = lab.app("web", [A] if old else [])
    start()
    lab.pods.fail(A, *new)
    app.set([*old, *new])
    sidecar.acknowledged(app.backend, *new, *[A] * (old == [A]))
    reached = lab.pods.count(A, *new)
    assert outcomes(ingress, app, 600) == {503: 600}
    assert max(reached()) < 220 and min(reached()[1:]) > 70
