"""Pods that are ready too early. The controller is late, so it lists none of the new ones."""

import collections
import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import web
from tests.lab.apps import DRAINING, UNREADY, A, B, C, D, address, endpoint
from tests.lab.process import until
from tests.lab.waiting import Waiting

HASH = {"upstream-hash-by": "$http_key"}
BALANCERS = {
    "round robin": {},
    "ewma": {"load-balance": "ewma"},
    "hash": HASH,
    "balanced": {"affinity": "cookie"},
    "persistent": {"affinity": "cookie", "affinity-mode": "persistent"},
}

IS_IDLE = 'return require("cjson.endpointsync.pick.in_flight").is_idle'
# Counts the uses of the trials' dict in a request's own phases, since the last call.
SPY = """
local methods, uses = getmetatable(ngx.shared.endpointsync_trials).__index, package.loaded.uses
for name, method in pairs(uses and {} or methods) do
  methods[name] = type(method) ~= "function" and method or function(dict, ...)
    if dict == ngx.shared.endpointsync_trials and ngx.get_phase() ~= "timer" then
      package.loaded.uses = package.loaded.uses + 1
    end
    return method(dict, ...)
  end
end
package.loaded.uses = 0
return uses or 0
"""


def trials_since(began):
    """The most that a failing pod can have had: at 0, 2, 6, 14 and 30 s, and each 30 s after."""
    seconds = time.monotonic() - began
    return sum(seconds >= at for at in (0, 2, 6, 14, *range(30, 200, 30)))


def allowance_since(began):
    """The most requests at a time that a pod on trial can have by now."""
    return 2 ** int(time.monotonic() - began + 0.01)  # nginx's clock is coarse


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
    # ingress-nginx's EWMA takes the better of two pods, so the one with the worst score gets
    # nothing.
    shares = len(new) - (notes == BALANCERS["ewma"])
    until(lambda: (seen := set(outcomes(ingress, app))) <= set(new) and len(seen) >= shares)


def test_a_healthy_pod_has_only_its_allowance_until_it_answers(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    with Waiting(lab, ingress, app, [A], slow=[B]) as requests:
        began = time.monotonic()
        assert 0 < requests.send(16)[B] <= allowance_since(began)
        assert set(requests.outcomes()) <= {A, B}
    until(lambda: all(ingress.lua(IS_IDLE)))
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


def test_a_pod_that_drops_connects_holds_up_only_its_allowance(lab, ingress, sidecar, start):
    def get(_):
        return allowance_since(began), ingress.get(app.host)

    app = lab.app("web", [A])
    start()
    lab.pods.silence(B)
    app.set([A, B])
    sidecar.acknowledged(app.backend, A, B)
    began = time.monotonic()
    with ThreadPoolExecutor(40) as pool:
        allowances, responses = zip(*pool.map(get, range(200)), strict=True)
    assert {each.outcome for each in responses} == {A}
    # The allowance can double once more while the last request is on its way.
    assert 0 < sum(B in each.tried for each in responses) <= 2 * max(allowances)


def test_a_pod_that_refuses_costs_one_try_and_no_request(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    lab.pods.crash(B)
    app.set([A, B])
    sidecar.acknowledged(app.backend, A, B)
    began = time.monotonic()
    responses = ingress.responses(app.host, 50)
    assert {each.outcome for each in responses} == {A}
    assert sum(B in each.tried for each in responses) <= trials_since(began)
    lab.pods.recover(B)
    until(lambda: ingress.served(app.host) == {A, B})


@pytest.mark.parametrize(
    ("old", "status"),
    [(A, 500), (A, None), (endpoint(A, DRAINING), 503)],
    ids=["gets 500", "hangs up", "gets 503 from a terminating pod"],
)
def test_another_client_cannot_switch_the_trial_off(lab, ingress, sidecar, start, old, status):
    app = lab.app("web", [A])
    start()
    lab.pods.fail(B)
    app.set([old, B])
    sidecar.acknowledged(app.backend, B, *[A] * (old == A))
    began, answered, failed = time.monotonic(), -1, 0
    for _ in range(15):
        if status:
            ingress.responses(app.host, 4, f"/?status={status}")
        else:
            with Waiting(lab, ingress, app, [A, B]) as polls:
                polls.send(10, "/?late=never")
            ingress.lua("return 1")  # each worker has then seen the clients leave
        sent, seen = time.monotonic(), [each.outcome for each in ingress.responses(app.host, 3)]
        # After a second without a good answer, as on a busy machine, the trial is rightly off.
        failed += seen.count(503) * (time.monotonic() - answered < 0.95)
        answered = sent if A in seen else answered
    assert failed <= trials_since(began)


def test_a_client_that_leaves_fails_no_trial(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    for _ in range(3):
        with Waiting(lab, ingress, app, [A, B]) as polls:
            assert polls.send(1, "/?late=never") == {B: 1}
        until(lambda: all(ingress.lua(IS_IDLE)))


def test_a_client_that_gives_up_on_a_connect_fails_the_trial(lab, ingress, sidecar, start):
    def has_failed():
        with contextlib.suppress(ConnectionError):
            web.request(ingress.port, "/", headers={"Host": app.host}, seconds=1.2)
        key = f"failures {app.backend} {B}:8080"
        return any(ingress.lua(f'return ngx.shared.endpointsync_trials:get("{key}")'))

    app = lab.app("web", [A], {"proxy-connect-timeout": 60})
    start()
    lab.pods.silence(B)
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    until(has_failed)
    assert ingress.get(app.host).outcome == A


def test_a_slow_upload_does_not_count_as_waiting_for_a_connect(lab, ingress, sidecar, start):
    app = lab.app("web", [A], {"proxy-connect-timeout": 60})
    start()
    lab.pods.silence(B)
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    with socket.create_connection(("127.0.0.1", ingress.port)) as client:
        client.sendall(f"POST / HTTP/1.1\r\nHost: {app.host}\r\nContent-Length: 1\r\n\r\n".encode())
        time.sleep(1.2)
        client.sendall(b"x")
    record = f'return ngx.shared.endpointsync_trials:get("%s {app.backend} {B}:8080")'
    until(lambda: any(ingress.lua(record % "began")) and all(ingress.lua(IS_IDLE)))
    assert not any(ingress.lua(record % "failures"))


def test_a_backend_without_an_early_pod_takes_no_lock_for_trials(lab, ingress, sidecar, start):
    shrinking, growing = lab.app("shrinking", [A, B]), lab.app("growing", [C])
    start()
    lab.pods.fail(D)
    shrinking.set([endpoint(A, DRAINING), endpoint(B, UNREADY)])
    growing.set([C, D])
    sidecar.acknowledged(growing.backend, C, D)
    lab.pods.stop(B)
    ingress.lua(SPY)
    ingress.served(growing.host)
    assert all(ingress.lua(SPY))
    for target in ("/", "/?status=503"):
        assert ingress.served(shrinking.host, target=target) <= {A, 503}
    assert ingress.lua(SPY) == [0, 0]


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
