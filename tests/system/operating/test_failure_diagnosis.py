"""Why is this host failing? What `explain`, `backends` and the metrics say."""

import json

import pytest

from tests.lab.apps import UNREADY, A, B, C, D, endpoint
from tests.lab.process import until

MODES = pytest.mark.parametrize("mode", ["enforce", "shadow"])


@pytest.fixture
def begin(ingress, sidecar, start):
    def begin(mode="enforce", **settings):
        start(mode=mode, **settings)
        sidecar.get("/report")  # it tells the workers that shadow mode has begun
        ingress.await_poll()

    return begin


def tries(sidecar, app):
    found = sidecar.explain(app.backend)["failed_tries"]
    return {(each["peer"], each["kind"]): each["tries"] for each in found}


def failing(sidecar):
    rows = json.loads(sidecar.command("backends", "--failing", "--json").stdout)["backends"]
    return {each["backend"]: each["failing"] for each in rows if each["service"]}


@MODES
def test_a_wrong_target_port_is_named(lab, ingress, sidecar, begin, mode):
    app = lab.app("web", None, spec={"ports": [{"name": "http", "port": 80, "targetPort": 7001}]})
    app.set([A, B], [{"name": "http", "port": 7001}])
    sound = lab.app("cart", [C])
    begin(mode)
    responses = [ingress.get(app.host) for _ in range(20)]
    assert {each.status for each in responses} == {502} and ingress.served(sound.host) == {C}
    sent = [pod for each in responses for pod in each.tried]
    expected = {(f"{pod}:7001", "refused"): sent.count(pod) for pod in (A, B)}
    until(lambda: tries(sidecar, app) == expected)
    shown = sidecar.command("explain", app.host).stdout
    assert "both pods refuse connections on 7001" in shown and "targetPort" in shown
    assert f"{A}:7001  {sent.count(A)} refused, the last at " in shown
    assert failing(sidecar) == {app.backend: True} and not tries(sidecar, sound)
    assert sidecar.metric("backend_failing", backend=app.backend, cause="refused") == 1
    assert not sidecar.metric("backend_failing", backend=sound.backend)
    assert sidecar.get("/report").json[mode]["failed_on_other_pods"] == 20


@MODES
def test_each_kind_of_failure_is_told_apart_and_an_answer_ends_the_alarm(
    lab, ingress, sidecar, begin, mode
):
    once = {"proxy-next-upstream": "off", "proxy-read-timeout": 1}
    reset, slow, broken = (lab.app(n, [p], once) for n, p in zip("abc", (A, B, C), strict=True))
    begin(mode)
    lab.pods.stop(A)
    lab.pods.fail(C)
    statuses = [
        ingress.get(app.host, "/?sleep=2" if app is slow else "/").status
        for app in (reset, slow, broken)
    ]
    assert statuses == [502, 504, 503]
    for app, pod, kind in ((reset, A, "reset"), (slow, B, "timed-out"), (broken, C, "5xx")):
        until(lambda: tries(sidecar, app) == {(f"{pod}:8080", kind): 1})  # noqa: B023
    assert sidecar.explain(slow.backend)["diagnosis"].startswith("its only pod times out on 8080:")
    assert ingress.get(slow.host).status == 200
    until(lambda: not sidecar.metric("backend_failing", backend=slow.backend))
    assert failing(sidecar) == {reset.backend: True, slow.backend: False, broken.backend: True}


def test_tries_that_a_retry_or_an_error_page_hides_are_seen(lab, ingress, sidecar, begin):
    lab.app("errors", [D], exposed=False)
    half = lab.app("half", [A, B])
    dead = lab.app("dead", [A, C], {"custom-http-errors": "502", "default-backend": "errors"})
    begin()
    lab.pods.crash(A, C)
    assert (ingress.served(half.host), ingress.served(dead.host)) == ({B}, {D})
    until(lambda: failing(sidecar) == {half.backend: False, dead.backend: True})
    assert sidecar.explain(half.backend)["diagnosis"] == (
        "1 of 2 pods refuses connections on 8080 at times"
    )


def test_an_empty_backend_says_why(lab, sidecar, start):
    named = {"ports": [{"name": "http", "port": 80, "targetPort": "main"}]}
    apps = {
        "matches the Service's selector": lab.app("a", [], spec={"selector": {"app": "typo"}}),
        "has no selector": lab.app("b", []),
        "no pod is ready (2 not ready)": lab.app("c", [endpoint(p, UNREADY) for p in (A, B)]),
        "no slice has the port; check that the pods have one named 'main'": lab.app(
            "d", None, spec=named
        ),
    }
    list(apps.values())[-1].set([C], [])
    start()
    for cause, app in apps.items():
        assert cause in sidecar.command("explain", app.host).stdout
        assert sidecar.metric("backend_failing", backend=app.backend, cause="empty") == 1
    assert failing(sidecar) == {app.backend: True for app in apps.values()}


def test_a_host_that_is_down_because_its_pods_are_withheld_says_so(lab, ingress, sidecar, begin):
    app = lab.app("web", [A])
    begin()
    app.annotate({"whitelist-source-range": "127.0.0.0/8"})
    sidecar.knows_of("ingress shop/web")
    app.set([B])
    sidecar.reason(app.backend, "waiting-for-rules")
    sidecar.caught_up()
    lab.pods.crash(A)
    assert ingress.served(app.host) == {502}
    until(lambda: sidecar.metric("backend_failing", backend=app.backend, cause="withheld"))
    shown = sidecar.command("explain", f"{app.host}/api").stdout
    assert "until nginx has loaded ingress shop/web" in shown and "RULES_FIRST=false" in shown
    status = sidecar.command("status")
    assert status.returncode == 1 and f"held back: {app.backend}" in status.stdout


def test_the_rules_that_nginx_may_not_have_loaded_are_listed(lab, ingress, sidecar, start):
    lab.app("web", [A])
    sidecar.prelude("from endpointsync.api import pace; pace.SLOW_SECONDS = 0.01")
    start()
    new = lab.app("new", [B])
    lab.app("newer", [C])
    sidecar.knows_of("ingress shop/newer")
    shown = sidecar.command("status").stdout
    assert shown.index("ingress shop/new: changed") < shown.index("ingress shop/newer: changed")
    assert (
        "it is in ingress shop/new (no class), but" in sidecar.command("explain", new.host).stderr
    )
    age = sidecar.metric("rule_unloaded_seconds", object="ingress shop/new")
    sidecar.stop()
    sidecar.start()
    assert sidecar.metric("rule_unloaded_seconds", object="ingress shop/new") > age > 0
    doctor = sidecar.command("doctor").stdout
    assert "ok       controller lag      http: idle: " in doctor
    assert "ingress shop/new, ingress shop/newer" in doctor
    ingress.sync()
    until(lambda: sidecar.status()["unloaded_rule"] is None)


def test_an_ingress_that_is_deleted_before_it_loads_is_no_lag(lab, sidecar, start):
    lab.app("web", [A])
    start()
    new, newer = lab.app("new", [B]), lab.app("newer", [C])
    until(lambda: (sidecar.status()["unloaded_rule"] or {}).get("object") == "ingress shop/new")
    new.delete("Ingress")
    until(lambda: (sidecar.status()["unloaded_rule"] or {}).get("object") == "ingress shop/newer")
    newer.delete("Ingress")
    until(lambda: sidecar.status()["unloaded_rule"] is None)
