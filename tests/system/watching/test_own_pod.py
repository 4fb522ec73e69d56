"""What the sidecar learns from its own pod, under real ServiceAccount tokens."""

import json
import subprocess

import pytest
import yaml

from tests.lab import CHART, TOOLS
from tests.lab.apps import A, B, C, endpoint
from tests.lab.sidecar import CLUSTER_RULES, NAMESPACE, OWN_RULES, account, own_pod

TOPOLOGY = {"service.kubernetes.io/topology-mode": "auto"}
ZONED = [endpoint(A, zone="zone-a"), endpoint(B, zone="zone-b")]


@pytest.mark.parametrize(("tag", "close"), [("v1.15.1", {A}), ("v1.12.8", {A, B})])
def test_zone_hints_follow_the_flags_node_and_version(lab, ingress, sidecar, start, tag, close):
    annotated = lab.app("annotated", ZONED, notes=TOPOLOGY)
    preferring = lab.app("preferring", ZONED, spec={"trafficDistribution": "PreferClose"})
    own_pod(lab, sidecar, "--enable-topology-aware-routing", "--v", "2", tag=tag)
    start()
    assert (ingress.served(annotated.host), ingress.served(preferring.host)) == ({A}, close)


def test_variables_override_the_pod(lab, ingress, sidecar, start):
    app = lab.app("web", ZONED, notes=TOPOLOGY)
    own_pod(lab, sidecar, "--status-port=1", "--watch-namespace=other", tag="latest")
    start(
        nginx_url="http://127.0.0.1:10246",
        watch_namespace="*",
        topology_routing="yes",
        zone="zone-b",
        controller_version="v1.11",
    )
    assert ingress.served(app.host) == {B}
    assert sidecar.status()["controller"]["version"] == [1, 11, 0]


def test_the_status_port_is_learnt(lab):
    app = lab.app("web", [A])
    with lab.pod(slot=1) as (ingress, sidecar):
        del sidecar.env["ENDPOINTSYNC_NGINX_URL"]
        own_pod(lab, sidecar, "--status-port", str(ingress.status_port))
        sidecar.install()
        ingress.sync()
        sidecar.start()
        app.set([B])
        sidecar.acknowledged(app.backend, B)
        assert ingress.served(app.host) == {B}
        assert sidecar.command("pause").returncode == 0
        assert ingress.served(app.host) == {A}


def test_without_a_pod_hinted_backends_stay_with_the_controller(lab, sidecar, start):
    hinted, plain = lab.app("hinted", ZONED, notes=TOPOLOGY), lab.app("plain", ZONED)
    sidecar.env |= {"POD_NAME": "absent", "POD_NAMESPACE": NAMESPACE}
    start()
    assert sidecar.plane()["left_to_controller"][hinted.backend] == "topology-unknown"
    assert sidecar.holds(plain.backend, A, B)


def test_flags_behind_a_shell_are_followed(lab, ingress, sidecar, start):
    app = lab.app("web", ZONED, notes=TOPOLOGY)
    script = "ulimit -n 4096; exec /nginx-ingress-controller --enable-topology-aware-routing"
    container = {"name": "proxy", "image": "controller:v1.15.1", "command": ["sh", "-c", script]}
    own_pod(lab, sidecar, container=container)
    start()
    assert sidecar.holds(app.backend, A) and ingress.served(app.host) == {A}


def test_hidden_flags_and_a_forks_version_are_unknown_and_fail_no_check(lab, sidecar, start):
    hinted = lab.app("hinted", ZONED, notes=TOPOLOGY)
    container = {"name": "controller", "image": "fork:2026.5.3", "command": ["/start.sh"]}
    own_pod(lab, sidecar, container=container)
    start()
    assert sidecar.plane()["left_to_controller"][hinted.backend] == "topology-unknown"
    report = json.loads(sidecar.command("doctor", "--json").stdout)
    results = {each["name"]: each["result"] for each in report["checks"]}
    assert report["ok"] and results["controller version"] == "skipped"


def test_a_scoped_account_watches_only_its_namespace(lab, ingress, sidecar, start):
    token = account(lab.cluster, "scoped", [], OWN_RULES + CLUSTER_RULES[:3])
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    app = lab.app("web", [C], notes=TOPOLOGY, namespace=NAMESPACE)
    own_pod(lab, sidecar, "--watch-namespace=$(POD_NAMESPACE)", "--enable-topology-aware-routing")
    start()
    app.set(ZONED)
    sidecar.acknowledged(app.backend, A, B)  # the controller cannot read its node either
    assert ingress.served(app.host) == {A, B}


@pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")
@pytest.mark.parametrize("scoped", [False, True], ids=["cluster-wide", "scoped"])
def test_the_charts_own_rbac_is_enough(lab, ingress, sidecar, start, scoped):
    name = lab.cluster.namespace("scoped" if scoped else "wide")
    values = [f"rbac.scope={scoped}", f"controller.scope.enabled={scoped}"]
    values += ["controller.enableTopologyAwareRouting=true", f"fullnameOverride={name}"]
    values += ["controller.admissionWebhooks.enabled=false"]
    values += ["controller.config.http-snippet=include /etc/nginx/lua/cjson/http*.conf;"]
    command = [TOOLS / "helm", "template", CHART, "--namespace", name, "--set", ",".join(values)]
    for each in filter(None, yaml.safe_load_all(subprocess.check_output(command))):
        if each["kind"] == "Deployment":
            (container,) = each["spec"]["template"]["spec"]["containers"]
            own_pod(lab, sidecar, namespace=name, container=container)
        elif "Role" in each["kind"] or each["kind"] in ("ServiceAccount", "ConfigMap"):
            lab.cluster.create(each)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=lab.cluster.account_token(name, name))
    app = lab.app("web", [C], notes=TOPOLOGY, namespace=name)
    start(audit_seconds=1)
    app.set(ZONED)
    expected = {A, B} if scoped else {A}
    sidecar.acknowledged(app.backend, *expected)
    assert ingress.served(app.host) == expected
    checks = json.loads(sidecar.command("doctor", "--json").stdout)["checks"]
    assert {each["result"] for each in checks} == {"ok"}, checks
    assert sidecar.metric("api_errors_total") == 0
