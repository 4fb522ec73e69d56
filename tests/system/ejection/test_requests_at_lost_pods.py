"""With ejection on: requests that wait on a lost pod, and pods that only look lost."""

import contextlib
import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import firewall, overloaded, web
from tests.lab.apps import V6_A, V6_B, A, B, C, D
from tests.lab.load import Load
from tests.lab.pods import has_ipv6
from tests.lab.process import until

# Longer than a client of the lab waits, so only a release can save a request.
PATIENT = {"proxy-connect-timeout": 300, "proxy-read-timeout": 300}


@pytest.fixture
def start(start, ingress):
    def start_watching():
        start(eject="true", lease_seconds=60)
        ingress.await_poll()

    return start_watching


@pytest.mark.parametrize("pods", [(A, B), (V6_A, V6_B)])
def test_a_post_that_is_still_connecting_is_retried(lab, ingress, start, pods):
    if ":" in pods[0] and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    app = lab.app("web", pods, PATIENT)
    start()
    lab.pods.silence(pods[0])
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: ingress.post_to(app.host, "/"), range(8)))
    assert {each.outcome for each in responses} == {pods[1]}
    assert any(len(each.tried) == 2 for each in responses)


def test_requests_on_established_connections_are_retried_and_none_is_cut(lab, ingress, start):
    app, other_port = lab.app("web", [A], PATIENT), lab.app("other", None, PATIENT)
    other_port.set([A], [{"name": "http", "port": 9090}])
    start()
    with ThreadPoolExecutor(8) as pool, contextlib.closing(web.connect(ingress.port)) as client:
        client.request("GET", "/?stream=body", headers={"Host": app.host})
        streaming = client.getresponse()
        arrived = lab.pods.count(A)
        waiting = pool.submit(ingress.get, app.host, "/?hold=once")
        bystander = pool.submit(ingress.get, other_port.host, "/?late=bystander")
        until(lambda: arrived() == [2])
        app.set([A, B])
        ingress.sync()
        assert ingress.served(app.host) == {A, B}  # which leaves idle connections to both
        lab.pods.silence(A)
        unacknowledged = [pool.submit(ingress.get, app.host) for _ in range(6)]
        assert waiting.result().tried == [A, B]
        assert {each.result().outcome for each in unacknowledged} == {B}
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            streaming.read()
        lab.pods.recover(A)
        lab.pods.release("bystander")
        assert (bystander.result().outcome, bystander.result().tried) == (A, [A])


def test_an_ejected_pod_that_is_shutting_down_finishes_its_request(lab, ingress, sidecar, start):
    app = lab.app("web", [A], PATIENT)
    start()
    with ThreadPoolExecutor(1) as pool:
        arrived = lab.pods.count(A)
        long_request = pool.submit(ingress.get, app.host, "/?late=done")
        until(lambda: arrived() == [1])
        app.set([A, B])
        ingress.sync()
        firewall.drop_connects(A)
        until(lambda: ingress.poke(app.host) or sidecar.holds(app.backend, B), 60)
        time.sleep(3)  # the workers probe its connections for two
        lab.pods.release("done")
        assert (long_request.result().outcome, long_request.result().tried) == (A, [A])


def test_two_pods_that_restart_in_turn_fail_no_request(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    start()
    with Load(ingress.port, [app.host], pause=0.01) as load:
        for down, up in ((A, B), (B, A)) * 3:
            lab.pods.recover(up)
            settled = len(load.samples) + 2  # no request sees both of them down
            until(lambda: len(load.samples) > settled)  # noqa: B023
            lab.pods.crash(down)
            until(lambda: sidecar.holds(app.backend, up), 60)  # noqa: B023
    assert load.outcomes() == {A, B}
    assert any(each.get("detail") == "it has answered a request" for each in sidecar.logs())


def test_pods_that_are_only_overloaded_are_not_ejected(lab, ingress, sidecar, start):
    app = lab.app("web", None, {"affinity": "cookie", "affinity-mode": "persistent"})
    app.set([A, B, C, D], [{"name": "http", "port": overloaded.PORT}])
    with overloaded.pods([A, B, C, D]), ThreadPoolExecutor(100) as pool:
        start()
        cookies = [ingress.get(app.host).headers["Set-Cookie"].partition(";")[0] for _ in range(10)]
        dropped, ends_at = overloaded.dropped_connects(), time.monotonic() + 8

        def session(number):
            tried = set()
            while time.monotonic() < ends_at:
                tried.update(ingress.get(app.host, Cookie=cookies[number % 10]).tried)
            return tried

        sessions = list(pool.map(session, range(100)))
    assert overloaded.dropped_connects() > dropped and sidecar.metric("pod_probes_total")
    assert not sidecar.metric("ejections_total") and {len(each) for each in sessions} == {1}
