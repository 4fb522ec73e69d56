"""What `report` counts, against what the clients saw."""

import json

from tests.lab.apps import DRAINING, A, B, C, D, address, endpoint
from tests.lab.kubelet import project
from tests.lab.process import until


def report(sidecar):
    return sidecar.get("/report").json


def counts(sidecar):
    document = report(sidecar)
    return document["requests_to_removed_pods"], document["failed_on_removed_pods"]


def send(ingress, app, times):
    return [ingress.get(app.host).outcome for _ in range(times)]


def await_marks(ingress, sidecar, app):
    """Until the sidecar has seen the change, and every worker counts."""
    until(lambda: sidecar.explain(app.backend)["behind_seconds"])
    report(sidecar)  # it sends the marks that are still on their way
    ingress.await_poll()


def test_shadow_mode_counts_what_the_clients_saw(lab, ingress, sidecar, start):
    web, shop = lab.app("web", [A, B]), lab.app("cart", [C])
    bystander = lab.app("other", [B])
    start(mode="shadow")
    web.set([A, endpoint(B, DRAINING)])
    shop.set([D])
    lab.pods.crash(C)
    await_marks(ingress, sidecar, shop)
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
    assert "still behind" in shown and "in shadow mode" in shown and "Estimated" not in shown


def test_a_pod_counts_only_while_it_is_removed(lab, ingress, sidecar, start):
    app, control = lab.app("web", [A]), lab.app("control", [C])
    ingress.sync()
    control.set([D])  # before the sidecar's start
    sidecar.start(mode="shadow")
    finish = lab.pods.hold(lambda path: ingress.get(app.host, path))
    app.set([B])
    await_marks(ingress, sidecar, app)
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
    await_marks(ingress, sidecar, app)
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
    assert " 12 (counted for" in measured and "about 19" in estimated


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
