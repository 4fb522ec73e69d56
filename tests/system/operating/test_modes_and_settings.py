"""Modes, the pause, live settings, and what the commands and routes tell an operator."""

import json
import re
import socket

from tests.lab.apps import UNREADY, A, B, C, endpoint
from tests.lab.kubelet import project
from tests.lab.process import until
from tests.lab.sidecar import own_pod


def test_shadow_mode_measures_and_changes_nothing(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(mode="Shadow")
    app.set([B])
    until(lambda: sidecar.metric("backends_differing") == 1)
    assert ingress.served(app.host) == {A}
    assert (sidecar.control("state").json["epoch"], sidecar.health()) == (0, "ok")
    (row,) = json.loads(sidecar.command("diff", "--json").stdout)["differences"]
    assert (row["only_ours"], row["only_controller"]) == ([f"{B}:8080"], [f"{A}:8080"])
    assert 0 < row["behind_seconds"] <= sidecar.plane()["controller_behind_seconds"]
    assert f"- {A}:8080" in sidecar.command("diff").stdout

    ingress.sync()
    until(lambda: sidecar.metric("backends_differing") == 0)
    until(lambda: sidecar.metric("controller_lag_seconds_sum") >= row["behind_seconds"])
    assert "No list differs" in sidecar.command("diff").stdout


def test_a_pause_needs_nothing_else_and_outlives_a_restart(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    with relay.outage(), sidecar.process.frozen():
        assert sidecar.command("pause").returncode == 0
        assert ingress.served(app.host) == {A}
    sidecar.stop()
    sidecar.start(healthy=False)
    until(lambda: sidecar.explain(app.backend).get("state") == "observed")
    assert (sidecar.health(), ingress.served(app.host)) == ("paused", {A})
    assert sidecar.command("resume").stdout == "Resumed in mode enforce.\n"
    assert ingress.served(app.host) == {B}


def test_resume_waits_although_the_sidecar_has_not_noticed_the_pause(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert sidecar.control("release", {}).status == 200  # all that is left of a short pause
    assert sidecar.command("resume").stdout == "Resumed in mode enforce.\n"
    assert ingress.served(app.host) == {B}


def test_the_config_directory_changes_a_running_sidecar(lab, ingress, sidecar, start, tmp_path):
    shop, bank = lab.app("web", [A]), lab.app("web", [A], namespace="bank")
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow"})
    sidecar.rely_on_file_events()
    start(config_dir=tmp_path)
    shop.set([B])
    bank.set([B])

    def expect(files, *pods):
        project(tmp_path, files)
        until(lambda: [ingress.served(app.host) for app in (shop, bank)] == [{p} for p in pods])

    expect({"ENDPOINTSYNC_MODE": "shadow"}, A, A)
    expect({"ENDPOINTSYNC_MODE": ' "Enforce"\n', "ENDPOINTSYNC_ALLOW_NAMESPACES": "Shop\n"}, B, A)
    assert sidecar.explain(bank.backend)["state"] == "observed"
    assert not any(line["level"] == "debug" for line in sidecar.logs())
    expect({"ENDPOINTSYNC_DENY_NAMESPACES": "x, shop", "ENDPOINTSYNC_LOG_LEVEL": "DEBUG"}, A, B)
    until(lambda: any(line["level"] == "debug" for line in sidecar.logs()))
    expect({"ENDPOINTSYNC_MODE": "off"}, A, A)
    until(lambda: sidecar.health() == "the mode is off")

    project(tmp_path, {"ENDPOINTSYNC_MODE": "enfroce"})
    (problem,) = until(lambda: sidecar.status()["setting_problems"])
    assert "'enfroce'" in problem and sidecar.status()["mode"] == "off"
    assert sidecar.metric("setting_problems") == 1
    expect({}, B, B)


def test_explain_accounts_for_every_address(lab, sidecar, start):
    app = lab.app("web", [C])
    start()
    app.set([C], name="imported")
    app.set([A, endpoint(B, UNREADY)])
    sidecar.acknowledged(app.backend, A)
    explanation = json.loads(sidecar.command("explain", app.backend, "--json").stdout)
    assert (explanation["service"], explanation["controller_list"]) == ("shop/web", [f"{C}:8080"])
    assert [(each["name"], each["used"], each["left_out"]) for each in explanation["slices"]] == [
        ("imported", [], {C: "the slice's name does not start with the Service's"}),
        ("web-1", [A], {B: "not ready"}),
    ]
    assert len(explanation["generations"]) == 2
    assert f"- {B}  not ready" in sidecar.command("explain", app.backend).stdout
    unknown = sidecar.command("explain", "shop-wbe-80")
    assert unknown.returncode == 1 and f"such as {app.backend}" in unknown.stderr


def test_status_is_readable_and_its_exit_code_is_the_health(lab, ingress, sidecar, start):
    assert "no sidecar answers" in sidecar.command("status").stderr
    lab.app("web", [A], {"service-upstream": "true"})
    start()
    backends = [*ingress.backends(), {"name": "evil\x1b[2J\nline"}]
    ingress.post(backends)
    sidecar.caught_up()
    shown = sidecar.command("status")
    assert shown.returncode == 0 and "1 service-upstream" in shown.stdout
    assert "shop-web-80" not in shown.stdout and "no backend to compare" in shown.stdout
    assert r"evil\x1b[2J\nline: no-service" in shown.stdout
    ingress.stop()
    until(lambda: sidecar.health() != "ok")
    failed = sidecar.command("status", "--json")
    assert failed.returncode == 1 and "cannot reach nginx" in json.loads(failed.stdout)["problem"]


def test_doctor_passes_a_good_installation_and_finds_a_lost_snippet(lab, sidecar, start):
    lab.app("web", [A])
    own_pod(lab, sidecar, "--configmap=$(POD_NAMESPACE)/doctor")
    snippet = "gzip on;\ninclude  /etc/nginx/lua/cjson/http*.conf;"
    metadata = {"namespace": "ingress", "name": "doctor"}
    lab.cluster.create(
        {"kind": "ConfigMap", "metadata": metadata, "data": {"http-snippet": snippet}}
    )
    start()
    good = json.loads(sidecar.command("doctor", "--json").stdout)
    assert good["ok"] and {each["result"] for each in good["checks"]} == {"ok"}
    assert "attached in 2 of 2 workers" in str(good)
    commented = {"data": {"http-snippet": snippet.replace("include", "# include")}}
    lab.cluster.patch("ConfigMap", "ingress", "doctor", commented)
    bad = sidecar.command("doctor")
    assert bad.returncode == 1 and "fix: add `include /etc/nginx/lua/cjson/http*" in bad.stdout


def test_doctor_finds_workers_that_have_not_attached(ingress, sidecar, start):
    ingress.expect_complaints = True
    start()
    assert "attached in 2 of 2" in sidecar.command("doctor").stdout
    store = ingress.mount / "endpointsync/shared/store.lua"
    start_of = "function _M.register_worker()"
    store.write_text(
        store.read_text().replace(start_of, f"{start_of} assert(ngx.worker.id() == 0)")
    )
    ingress.reload()
    assert re.search("failed +http module +attached in 1 of 2", sidecar.command("doctor").stdout)


def test_pod_addresses_stay_local_when_the_port_is_opened(lab, sidecar, start):
    app = lab.app("web", [A])
    start(health_addr=f":{sidecar.port}")
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    for path in (
        "/status",
        "/diff",
        f"/explain?backend={app.backend}",
        "/history",
        "/report",
        "/backends",
    ):
        assert sidecar.get(path).status == 200
        assert sidecar.get(path, host=C, headers={"X-Forwarded-For": "127.0.0.1"}).status == 403
    for path in ("/livez", "/healthz", "/metrics"):
        response = sidecar.get(path, host=C)
        assert response.status == 200 and "198.18." not in response.text
        assert app.backend not in response.text


def test_metrics_count_what_happened(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    lab.app("direct", [A], {"service-upstream": "true"})
    start()
    ingress.served(app.host)
    stamp = {"endpoints.kubernetes.io/last-change-trigger-time": "2020-01-01T00:00:00Z"}
    body = {"metadata": {"annotations": stamp}, "endpoints": [endpoint(B)]}
    lab.cluster.patch("EndpointSlice", "shop", "web-1", body)
    sidecar.acknowledged(app.backend, B)
    assert sidecar.metric("event_to_ack_seconds_count") == 1
    assert sidecar.metric("trigger_to_ack_seconds_sum") > 86400
    assert sidecar.metric("backends", state="controller", reason="service-upstream") == 1
    assert sidecar.metric("pushes_total", result="applied") == 2
    assert 0 < sidecar.metric("dict_used_bytes") < sidecar.metric("dict_capacity_bytes") == 64 << 20


def test_a_taken_health_port_does_not_stop_the_sync(lab, ingress, sidecar):
    app = lab.app("web", [A])
    ingress.sync()
    app.set([B])
    sidecar.expected_error = "address already in use"
    with socket.create_server(("127.0.0.1", sidecar.port)):
        sidecar.launch()
        until(lambda: ingress.served(app.host) == {B})
    until(lambda: sidecar.health() == "ok")
