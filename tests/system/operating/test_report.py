"""What `report` counts, against what the clients saw."""

import json
import re

from tests.lab.apps import DRAINING, A, B, C, D, address, endpoint
from tests.lab.ingress import NAMESPACE
from tests.lab.kubelet import project
from tests.lab.process import until


def report(sidecar):
    return sidecar.get("/report").json


def counts(sidecar):
    document = report(sidecar)
    return document["requests_to_removed_pods"], document["failed_on_removed_pods"]


def send(ingress, app, times):
    return [ingress.get(app.host).outcome for _ in range(times)]


def await_removed_pods(ingress, sidecar, app):
    """Until the sidecar has seen the change, and every worker counts."""
    until(lambda: sidecar.explain(app.backend)["behind_seconds"])
    report(sidecar)  # it sends the removed pods that are still on their way
    ingress.await_poll()


def test_shadow_mode_counts_what_the_clients_saw(lab, ingress, sidecar, start):
    web, shop = lab.app("web", [A, B]), lab.app("cart", [C])
    bystander = lab.app("other", [B])
    start(mode="shadow")
    web.set([A, endpoint(B, DRAINING)])
    shop.set([D])
    lab.pods.crash(C)
    await_removed_pods(ingress, sidecar, shop)
    answers = send(ingress, web, 40)
    assert send(ingress, shop, 25) == [502] * 25
    assert ingress.served(bystander.host) == {B}
    to_b = answers.count(B)
    assert 0 < to_b < 40
    until(lambda: counts(sidecar) == (to_b + 25, 25))
    assert sidecar.control("state").json["epoch"] == 0

    document = json.loads(sidecar.command("report", "--since", "10M", "--json").stdout)
    assert [
        (each["service"], each["requests_to_removed_pods"]) for each in document["services"]
    ] == [
        ("shop/cart", 25),
        ("shop/web", to_b),
    ]
    assert (document["changes"], document["unposted_changes"]) == (2, 2)
    assert document["estimated_requests_spared"] is None
    assert sidecar.metric("failed_on_removed_pods_total") == 25
    shown = sidecar.command("report").stdout
    assert "still behind" in shown and "In shadow mode" in shown and "Estimated" not in shown


def test_a_pod_counts_only_while_it_is_removed(lab, ingress, sidecar, start):
    app, control = lab.app("web", [A]), lab.app("control", [C])
    ingress.sync()
    control.set([D])  # before the sidecar's start
    sidecar.start(mode="shadow")
    finish = lab.pods.hold(lambda path: ingress.get(app.host, path))
    app.set([B])
    await_removed_pods(ingress, sidecar, app)
    finish()  # it was sent in time
    app.set([A, B])
    until(lambda: len(sidecar.explain(app.backend)["our_list"]) == 2)
    report(sidecar)
    assert ingress.served(app.host) == {A}
    send(ingress, control, 30)
    until(lambda: counts(sidecar)[0] >= 30)
    assert [each["requests_to_removed_pods"] for each in report(sidecar)["services"]] == [30, 0]


def test_a_failure_behind_a_custom_error_page_counts(lab, ingress, sidecar, start):
    lab.app("errors", [C], exposed=False)
    app = lab.app("web", [A], {"custom-http-errors": "502", "default-backend": "errors"})
    start(mode="shadow")
    app.set([B])
    lab.pods.crash(A)
    await_removed_pods(ingress, sidecar, app)
    assert send(ingress, app, 10) == [C] * 10
    until(lambda: counts(sidecar) == (10, 10))


def test_enforce_mode_keeps_the_estimate_apart(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B, C, D])
    start()
    app.set([A, B, C])
    sidecar.acknowledged(app.backend, A, B, C)
    send(ingress, app, 40)
    until(lambda: report(sidecar)["estimated_requests_spared"] == 10)
    assert counts(sidecar) == (0, 0)
    app.set([endpoint(A, DRAINING)])
    until(lambda: sidecar.explain(app.backend)["in_use"] == [f"{A}:8080"])
    send(ingress, app, 12)
    until(lambda: counts(sidecar) == (12, 0))
    measured, estimated = sidecar.command("report").stdout.split("Estimated")
    assert re.search(r"removed pods +12\n", measured) and "about 19" in estimated


def test_every_change_has_a_lag_sample_although_the_controller_skips_it(
    lab, ingress, sidecar, start
):
    app = lab.app("web", [A])
    start(mode="shadow")
    for number in range(30):
        app.set([address(number)])
    until(lambda: report(sidecar)["unposted_changes"] == 30)
    assert sidecar.metric("controller_behind_seconds") > 0
    ingress.sync()
    until(lambda: not sidecar.metric("controller_behind_seconds"))
    rows = sidecar.get("/history?what=shop/web").json["changes"]
    assert len(rows) == 30 and all(each["lag_seconds"] for each in rows)
    document = report(sidecar)
    assert document["lag"]["worst_seconds"] >= rows[0]["lag_seconds"] > rows[-1]["lag_seconds"]
    assert sidecar.metric("controller_lag_seconds_count") == document["lag"]["samples"] >= 30


def test_what_was_not_counted_is_not_reported_as_zero(lab, sidecar, start, tmp_path):
    project(tmp_path, {"ENDPOINTSYNC_MODE": "off"})
    start(config_dir=tmp_path, healthy=False)
    assert counts(sidecar) == (None, None)
    assert "not counted" in sidecar.command("report").stdout
    for since in ("yesterday", "15", "-1h"):
        refused = sidecar.command("report", f"--since={since}")
        assert refused.returncode == 1 and "such as 90s" in refused.stderr


def test_requests_that_a_canary_takes_are_not_its_primarys(lab, ingress, sidecar, start):
    main = lab.app("main", [A, B])
    canary = lab.app("next", [C, D], {"canary": "true", "canary-weight": 100}, host=main.host)
    start()
    main.set([A])
    canary.set([C])
    sidecar.acknowledged(canary.backend, C)
    send(ingress, main, 20)
    until(lambda: report(sidecar)["estimated_requests_spared"] >= 10)
    spared = {e["service"]: e["estimated_requests_spared"] for e in report(sidecar)["services"]}
    assert spared == {"shop/next": 10, "shop/main": 0}


def test_removed_pods_are_voided_only_for_the_backend_that_we_stop_following(
    lab, ingress, sidecar, start, tmp_path
):
    web, bank = lab.app("web", [A]), lab.app("web", [C], namespace="bank")
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow"})
    start(config_dir=tmp_path)
    web.set([B])
    bank.set([D])
    await_removed_pods(ingress, sidecar, bank)
    finish = lab.pods.hold(lambda path: ingress.get(web.host, path))
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow", "ENDPOINTSYNC_DENY_NAMESPACES": "bank"})
    sidecar.reason(bank.backend, "namespace-excluded")
    report(sidecar)
    send(ingress, bank, 5)
    finish()
    until(lambda: counts(sidecar)[0])
    ingress.await_poll()
    assert counts(sidecar)[0] == 1


def test_shadow_and_enforce_mode_are_kept_apart(lab, ingress, sidecar, start, tmp_path):
    app = lab.app("web", [A])
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow"})
    start(config_dir=tmp_path)
    until(lambda: report(sidecar)["verdict"].startswith("Too early to say"))  # once it counts
    app.set([B])
    lab.pods.crash(A)
    await_removed_pods(ingress, sidecar, app)
    assert send(ingress, app, 12) == [502] * 12
    project(tmp_path, {"ENDPOINTSYNC_MODE": "enforce"})
    sidecar.acknowledged(app.backend, B)
    assert send(ingress, app, 8) == [B] * 8
    until(lambda: report(sidecar)["estimated_requests_spared"] == 8)
    document = report(sidecar)
    assert [document[mode]["failed_on_removed_pods"] for mode in ("shadow", "enforce")] == [12, 0]
    before, after = sidecar.command("report").stdout.split("In enforce mode, for ")
    assert re.search(r"Of those, failed +12\n", before) and re.search(r"failed +0\n", after)
    assert "Verdict: Enforce." in after and "shadow mode, 12 requests failed" in document["verdict"]


def test_shadow_mode_says_what_enforcing_would_risk(lab, ingress, sidecar, start):
    cold, guarded = lab.app("cold", []), lab.app("guarded", [C])
    sidecar.prelude("from endpointsync.observe import timeline; timeline.FIRST_SECONDS = 600")
    start(mode="shadow")
    report(sidecar)
    ingress.await_poll()
    lab.pods.fail(A)
    cold.set([endpoint(A) | {"targetRef": {"kind": "Pod", "name": "cold-1"}}])
    ingress.sync()
    assert send(ingress, cold, 3) == [503] * 3
    guarded.annotate({"whitelist-source-range": "127.0.0.0/8"})
    until(lambda: sidecar.status()["unloaded_rule"])
    guarded.set([C, D])
    guarded.set([C, D, B])
    until(lambda: report(sidecar)["changes"] >= 3 and report(sidecar)["shadow"]["cold_pods"])
    shown = sidecar.command("report").stdout
    assert re.search(r"first 10 s +1 \(shop/cold-1\)\n", shown)
    assert re.search(r"2, of which 1 would have been held back \(shop/guarded\)\n", shown)
    assert "Verdict: Not yet." in shown
    assert "failed a request in its first seconds" in sidecar.command("history").stdout


def test_namespaces_outside_the_allow_list_are_in_shadow(lab, ingress, sidecar, start):
    staging, production, denied = (
        lab.app("web", [A], namespace=name) for name in ("staging", "production", "bank")
    )
    sidecar.env["ENDPOINTSYNC_DENY_NAMESPACES"] = f"bank,{NAMESPACE}"
    start(allow_namespaces="staging")
    for app in (denied, staging, production):
        app.set([B])
    sidecar.acknowledged(staging.backend, B)
    await_removed_pods(ingress, sidecar, production)
    assert [send(ingress, app, 5) for app in (denied, staging, production)] == [
        [A] * 5,
        [B] * 5,
        [A] * 5,
    ]
    until(lambda: counts(sidecar) == (5, 0))
    document = report(sidecar)
    assert [each["service"] for each in document["shadow"]["services"]] == ["production/web"]
    assert [each["service"] for each in document["enforce"]["services"]] == ["staging/web"]
    states = [sidecar.explain(app.backend)["state"] for app in (denied, staging, production)]
    assert states == ["controller", "held", "observed"]
    assert production.backend not in sidecar.control("entries").text
    assert "1 backend would fall back" in sidecar.command("pause", "--dry-run").stdout
