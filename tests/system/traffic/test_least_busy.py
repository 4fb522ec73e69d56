"""ENDPOINTSYNC_LEAST_BUSY_NAMESPACES. benchmarks/busy_pods.py has the figures."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import web
from tests.lab.apps import A, B, C, D
from tests.lab.kubelet import project
from tests.lab.process import send, until

COUNT = 'return require("cjson.endpointsync.pick.in_flight").count({ name = "%s" }, "%s:8080")'


@pytest.fixture
def start(start):
    return lambda **settings: start(**{"least_busy_namespaces": "shop"} | settings)


@pytest.fixture
def pool(lab):
    with ThreadPoolExecutor(40) as pool:
        yield pool
        lab.pods.hang(A, hung=False)


def counts(ingress, app, pod):
    return set(ingress.lua(COUNT % (app.backend, pod)))


def one_by_one(lab, ingress, pool, app, requests):
    """Sends each when the last has ended or hangs at A. Returns those that hang."""
    arrived, hanging = lab.pods.count(A), []
    for _ in range(requests):
        request = pool.submit(ingress.get, app.host)
        until(lambda: request.done() or arrived() > [len(hanging)], step=0.002)  # noqa: B023
        hanging += [request] * (arrived() > [len(hanging)])
    return hanging


def test_a_hung_pod_gets_one_request_from_all_workers(lab, ingress, start, pool):
    app = lab.app("web", [A, B, C])
    start()
    lab.pods.hang(A)
    (hanging,) = one_by_one(lab, ingress, pool, app, 60)
    lab.pods.hang(A, hung=False)
    assert hanging.result().outcome == A
    assert ingress.served(app.host, 40) == {A, B, C}


def test_a_pod_that_fails_fast_attracts_nothing_and_is_tried_again(lab, ingress, start):
    app = lab.app("web", [A, B, C])
    start()
    lab.pods.fail(A)
    began = time.monotonic()
    failures = [ingress.get(app.host).status for _ in range(200)].count(503)
    assert 1 <= failures <= 1 + (time.monotonic() - began) / 4  # each counts for that long
    lab.pods.fail(A, failing=False)
    until(lambda: A in ingress.served(app.host))


def test_the_setting_is_live_and_leaves_other_ways_to_balance_alone(lab, ingress, start, tmp_path):
    plain, hashed = lab.app("web", [A, B]), lab.app("hashed", [A, B], {"upstream-hash-by": "$host"})
    ewma, elsewhere = (
        lab.app("ewma", [A], {"load-balance": "ewma"}),
        lab.app("web", [A], namespace="bank"),
    )
    main = lab.app("main", [C])
    lab.app("next", [D], {"canary": "true", "canary-weight": 100}, host=main.host)
    start(config_dir=tmp_path)
    kind = 'return require("cjson.endpointsync.pick.backends").get("%s").view.kind'

    def kinds():
        return [ingress.lua(kind % app.backend)[0] for app in (plain, hashed, ewma, elsewhere)]

    assert kinds() == ["least_busy", "hash", "ewma", "plain"]
    assert len(ingress.served(hashed.host)) == 1 and ingress.served(main.host) == {D}
    project(tmp_path, {"ENDPOINTSYNC_LEAST_BUSY_NAMESPACES": "*"})
    until(lambda: kinds() == ["least_busy", "hash", "ewma", "least_busy"])


def test_counts_stay_right_through_a_reload_and_a_crash(lab, ingress, start, pool):
    ingress.expect_complaints = True
    app = lab.app("web", [A])
    start(lease_seconds=60)
    lab.pods.hang(A)
    old_workers, before = ingress.workers(), one_by_one(lab, ingress, pool, app, 3)
    ingress.reload()
    after = one_by_one(lab, ingress, pool, app, 2)
    assert counts(ingress, app, A) == {5}
    for pid in old_workers & ingress.workers("is shutting down"):
        send(pid, signal.SIGKILL)
    assert all(each.exception() for each in before)
    ingress.await_poll()
    until(lambda: counts(ingress, app, A) == {2})
    lab.pods.hang(A, hung=False)
    assert [each.result().outcome for each in after] == [A, A]
    assert counts(ingress, app, A) == {0}


def test_an_error_page_and_a_stream_leave_nothing_in_flight(lab, ingress, start):
    lab.app("errors", [D], exposed=False)
    app = lab.app("web", [A], {"custom-http-errors": "404", "default-backend": "errors"})
    start()
    assert ingress.get(app.host, "/?status=404").headers["X-Tried"] == f"{A}:8080 : {D}:8080"
    assert counts(ingress, app, A) == {0}
    with contextlib.closing(web.connect(ingress.port)) as client:
        client.request("GET", "/?stream=open", headers={"Host": app.host})
        response = client.getresponse()
        assert counts(ingress, app, A) == {0}
        lab.pods.release("open")
        assert response.read() == b"ok"
    assert counts(ingress, app, A) == {0}
