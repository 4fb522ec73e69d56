"""An operator who knows only a host or an address finds out what happened, and what is wrong."""

import json
import time

import pytest

from tests.lab.apps import DRAINING, UNREADY, A, B, C, D, endpoint, ingress_body
from tests.lab.kubelet import project
from tests.lab.process import until


def pod(address, name, conditions=None):
    plain = endpoint(address, conditions) if conditions else endpoint(address)
    return plain | {"targetRef": {"kind": "Pod", "name": name}, "nodeName": "node-7"}


def document(sidecar, *arguments):
    return json.loads(sidecar.command(*arguments, "--json").stdout)


def checks(sidecar):
    return {each["name"]: each["result"] for each in document(sidecar, "doctor")["checks"]}


def test_history_tells_who_came_and_went_and_why(lab, ingress, sidecar, start):
    app = lab.app("web", [pod(A, "web-a"), pod(B, "web-b"), pod(C, "web-c")])
    other = lab.app("other", [D])
    start()
    other.set([])
    app.set([pod(A, "web-a", DRAINING), pod(B, "web-b", UNREADY)])
    until(lambda: document(sidecar, "history", app.host)["changes"])
    time.sleep(0.1)  # or the time without a pod may be rounded to 0
    app.set([pod(D, "web-d")])
    sidecar.acknowledged(app.backend, D)
    emptied, refilled = document(sidecar, "history", app.host)["changes"]
    assert [tuple(each.values()) for each in emptied["went"]] == [
        (f"{A}:8080", "web-a", "node-7", "terminating"),
        (f"{B}:8080", "web-b", "node-7", "not ready"),
        (f"{C}:8080", "web-c", "node-7", "removed"),
    ]
    assert (emptied["ready"], emptied["awaited"], refilled["ready"]) == (0, True, 1)
    assert refilled["empty_seconds"] > 0 and refilled["came"][0]["pod"] == "web-d"

    ingress.sync()
    until(lambda: sidecar.get(f"/history?what={C}").json["changes"][0]["caught_up"])
    shown = sidecar.command("history", "Shop/Web", "--since", "1h30m").stdout
    for part in ("EMPTY", "was empty for", f"- {C}:8080  web-c on node-7  removed", "caught up at"):
        assert part in shown
    assert other.backend not in shown and other.backend in sidecar.command("history").stdout
    assert "No change was seen" in sidecar.command("history", app.backend, "--since", "0s").stdout
    assert sidecar.command("history", "198.18.9.9").returncode == 1
    lines = [each for each in sidecar.logs() if each.get("backend") == app.backend]
    assert [(each["message"], each["ready"]) for each in lines] == [("changed", 0), ("changed", 1)]
    assert lines[0]["went"] == emptied["went"]


def test_explain_takes_what_people_know_and_shows_a_canary_with_its_primary(lab, sidecar, start):
    web = lab.app("web", [pod(A, "web-a"), endpoint(D, UNREADY)])
    canary = lab.app("next", [B], {"canary": "true", "canary-weight": 20}, host=web.host)
    api = lab.app("api", [C], exposed=False)
    body = ingress_body("shop", "two", "*.api.test", "api", 80)
    body["spec"]["rules"] += ingress_body("shop", "", "www.test", "web", 80)["spec"]["rules"]
    lab.cluster.create(body)
    start()

    def found(what):
        explanation = sidecar.get(f"/explain?what={what}").json
        return [each["backend"] for each in (explanation, *explanation["also"])]

    for what in (web.host, f"https://{web.host.upper()}:443/x", "shop/web", A, f"{A}:8080", D):
        assert found(what) == [web.backend, canary.backend], what
    assert found("shop/next") == [canary.backend, web.backend]
    assert found("eu.api.test") == [api.backend]
    shown = sidecar.command("explain", web.host).stdout
    assert f"{web.backend} (weight 20 of 100)" in shown and "(web-a on node-7)" in shown
    for what, cause in (("no.test", "no Ingress"), ("shop/no", "Service"), ("::1", "address")):
        assert cause in sidecar.get(f"/explain?what={what}").json["error"]


def test_backends_finds_the_empty_ones(lab, sidecar, start):
    web, empty = lab.app("web", [A]), lab.app("empty", [B])
    bank = lab.app("web", [], namespace="bank")
    direct = lab.app("direct", [A], {"service-upstream": "true"})
    start()
    empty.set([])
    sidecar.acknowledged(empty.backend)

    def listed(*filters):
        return [each["backend"] for each in document(sidecar, "backends", *filters)["backends"]]

    assert listed("--empty") == [bank.backend, empty.backend]
    for value, count in (("true", 2), ("1", 2), ("false", len(listed())), ("0", len(listed()))):
        assert sidecar.get(f"/backends?empty={value}").json["matching"] == count
    assert len(listed()) > 2 and sidecar.get("/backends?failing=maybe").status == 400
    assert listed("-n", "Shop", "--state", "held") == [empty.backend, web.backend]
    assert listed("--differing") == [empty.backend]
    assert listed("shop/direct") == [direct.backend]
    assert "EMPTY, differs" in sidecar.command("backends").stdout
    assert "None of" in sidecar.command("backends", "-n", "nowhere").stdout


def test_a_stuck_controller_shows_before_a_pause_and_after(lab, ingress, sidecar, start):
    app, bystander = lab.app("web", [A]), lab.app("other", [C])
    sidecar.prelude("from endpointsync.api import pace; pace.STUCK_SECONDS = 0.01")
    start()
    assert "0 backends would fall back" in sidecar.command("pause", "--dry-run").stdout
    with ingress.broken_config():
        app.set([B])
        sidecar.acknowledged(app.backend, B)
        assert sidecar.metric("controller_behind_seconds", plane="http") > 0
        warning = sidecar.command("pause", "--dry-run").stdout
        assert "1 backend would fall back" in warning and f"fail, for: {app.backend}" in warning
        assert bystander.backend not in warning and ingress.served(app.host) == {B}
        assert checks(sidecar)["controller lag"] == "failed"
        assert "1 backend fell back" in sidecar.command("pause").stdout
        assert ingress.served(app.host) == {A}


def test_a_list_that_differs_on_purpose_is_no_lag(lab, sidecar, start):
    app = lab.app("web", [endpoint(A, DRAINING)])
    start(use_terminating=True)
    sidecar.acknowledged(app.backend, A)
    assert sidecar.plane()["controller_behind_seconds"] == 0
    assert "differ on purpose" in sidecar.command("status").stdout


def test_no_command_claims_what_it_cannot_know_with_nginx_down(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    assert "agrees with us" in sidecar.command("status").stdout
    ingress.stop()
    until(lambda: "cannot reach nginx" in sidecar.health())
    assert "agrees" not in sidecar.command("status").stdout
    assert "in use             unknown" in sidecar.command("explain", app.backend).stdout
    assert "is not known" in sidecar.command("diff").stdout
    assert "is not known" in sidecar.command("pause", "--dry-run").stdout
    assert checks(sidecar)["controller lag"] == "skipped"


def test_doctor_fails_on_an_ignored_variable_and_an_allow_list_without_effect(lab, sidecar, start):
    lab.app("web", [A])
    start(mdoe="shadow", allow_namespaces="shpo")
    results = checks(sidecar)
    assert (results["variables"], results["allow list"]) == ("failed", "failed")
    shown = sidecar.command("status").stdout
    assert "ENDPOINTSYNC_MDOE" in shown and "no backend in shpo" in shown


@pytest.mark.parametrize("mode", ["shadow", "enforce"])
def test_an_ejection_shows_as_what_it_is(lab, ingress, sidecar, start, mode):
    app = lab.app("web", [A, B])
    start(mode=mode, eject="true")
    lab.pods.crash(A)
    until(lambda: ingress.poke(app.host) or sidecar.plane()["ejected"])
    would = mode == "shadow"
    (went,) = sidecar.get("/history?what=shop/web").json["changes"][-1]["went"]
    assert went["reason"] == "would have been " * would + "ejected"
    line = f"- {A}:8080  {'would be ' * would}ejected, but still in the controller's list"
    assert line in sidecar.command("diff").stdout


def test_each_setting_shows_its_source_and_doctor_names_a_conflict(lab, sidecar, start, tmp_path):
    lab.app("web", [A])
    project(tmp_path, {"ENDPOINTSYNC_MODE": "enforce"})
    start(mode="off", lease_seconds="1m", audit_seconds=600, config_dir=tmp_path)
    shown = sidecar.command("status").stdout
    conflict = "ENDPOINTSYNC_MODE=enforce, from the ConfigMap, over the pod spec's off"
    assert conflict in shown and "ENDPOINTSYNC_LEASE_SECONDS=60, from the pod spec\n" in shown
    assert "AUDIT_SECONDS" not in shown and "EJECT" not in shown
    assert f"warning  setting conflict    {conflict}" in sidecar.command("doctor").stdout


def test_a_star_allows_every_namespace_and_the_word_all_is_explained(lab, sidecar, start, tmp_path):
    app = lab.app("web", [A])
    start(allow_namespaces="All", config_dir=tmp_path)
    assert "write * for all" in sidecar.command("status").stdout
    assert "write * for all" in sidecar.command("doctor").stdout
    assert any("write * for all" in each["message"] for each in sidecar.logs())
    project(tmp_path, {"ENDPOINTSYNC_ALLOW_NAMESPACES": '"*"\n'})
    sidecar.acknowledged(app.backend, A)
    assert "allow list" not in checks(sidecar)
