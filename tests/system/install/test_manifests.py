"""The Helm values, the Kustomize components and the monitoring files."""

import json
import re

import pytest
import yaml

from endpointsync.config import settings
from tests.commands.kustomize import SKELETON, documents, kustomize, only
from tests.commands.values import IMAGE, MANIFESTS, OWN_VALUES, VARIANTS, merged
from tests.lab import CHART, ROOT, TOOLS
from tests.lab.apps import A
from tests.lab.cluster import path

NEEDS_CHART = pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")

RULES = yaml.safe_load((MANIFESTS / "monitoring/alerts.yaml").read_text())["spec"]["groups"][0][
    "rules"
]
DASHBOARD = json.loads((MANIFESTS / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def render(values):
    return documents([TOOLS / "helm", "template", "ingress-nginx", CHART, "-f", "-"], values)


def check(lab, objects, variant, probes=("startupProbe",)):
    """The API server must accept the pod, under the restricted level where stock's could be."""
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    containers = {each["name"]: each for each in spec["initContainers"] + spec["containers"]}
    assert list(containers).index("endpointsync-install") < list(containers).index("endpointsync")
    sidecar, plain = containers["endpointsync"], "plain-sidecar" in variant
    assert (sidecar in spec["containers"]) == plain == ("restartPolicy" not in sidecar)
    assert [key for key in sidecar if key.endswith("Probe")] == list(probes)
    mounts = containers["controller"]["volumeMounts"]
    (mount,) = [each["mountPath"] for each in mounts if each["name"] == "endpointsync"]
    assert mount == "/chroot" * ("chroot" in variant) + "/etc/nginx/lua/cjson"
    others = [each for each in objects if not each["metadata"]["name"].endswith("-tcp")]
    data = only(others, "ConfigMap")["data"]
    assert "http*.conf" in data["http-snippet"]
    assert ("stream*.conf" in data.get("stream-snippet", "")) == ("stream" in variant)
    for name in ("endpointsync", "endpointsync-install"):
        env = {
            e["name"]: e.get("value", "").replace("$(POD_IP)", A)
            for e in containers[name].get("env", ())
        }
        loaded, warnings = settings.from_environment(env)
        assert not warnings and bool(loaded.stream_port) == ("stream" in variant)

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    lab.cluster.patch(
        "Namespace", None, lab.cluster.namespace("strict"), {"metadata": {"labels": labels}}
    )
    pod = {"metadata": {"name": "pod"}, "spec": spec}
    strict = "?dryRun=All&fieldValidation=Strict"
    assert lab.cluster.send(path("Pod", "shop") + strict, pod).status == 201
    answer = lab.cluster.send(path("Pod", "strict") + strict, pod)
    if variant in ("chroot", "host-network") and answer.status == 403:
        assert "endpointsync" not in answer.text, answer.text
    else:
        assert answer.status == 201, answer.text


@pytest.mark.parametrize("variant", [*VARIANTS, "stream metrics shadow guaranteed plain-sidecar"])
@pytest.mark.parametrize("base", ["skeleton", pytest.param("upstream", marks=NEEDS_CHART)])
def test_the_components_give_a_pod_that_is_accepted(lab, tmp_path, base, variant):
    static = CHART and CHART / "../../deploy/static/provider/cloud/deploy.yaml"
    text = SKELETON if base == "skeleton" else static.read_text()
    check(lab, kustomize(tmp_path, text, variant), variant)


@NEEDS_CHART
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_renders_to_objects_that_are_accepted(lab, variant):
    objects = render((MANIFESTS / f"helm/{variant}.yaml").read_text())
    check(lab, objects, variant)
    for each in objects:
        lab.cluster.create(each, "?dryRun=All&fieldValidation=Strict")

    def permissions(objects):
        return [each for each in objects if "Role" in each["kind"]]

    assert permissions(objects) == permissions(render("{}"))


@NEEDS_CHART
@pytest.mark.parametrize(("release", "probes"), [("0.1.0", []), ("0.2.0", ["startupProbe"])])
def test_the_values_of_a_release_render_to_a_pod_that_is_accepted(lab, release, probes):
    stored = (ROOT / f"tests/commands/stored/{release}.yaml").read_text()
    check(lab, render(stored), "stream", probes)
    check(lab, render(merged(stored, "--image", IMAGE)), "stream")


@NEEDS_CHART
def test_a_large_number_in_an_export_reaches_the_cluster_unchanged():
    export = "USER-SUPPLIED VALUES:\ncontroller: {service: {annotations: {id: 12345678}}}\n"
    services = [o for o in render(merged(export, "--image", IMAGE)) if o["kind"] == "Service"]
    assert {"id": "12345678"} in [each["metadata"].get("annotations") for each in services]


@NEEDS_CHART
@pytest.mark.parametrize(
    ("resources", "quality"),
    [
        ("{requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1, memory: 1Gi}}", "Guaranteed"),
        ("null", "BestEffort"),
    ],
)
def test_the_api_server_gives_the_pod_the_controllers_qos_class(lab, resources, quality):
    objects = render(merged(f"controller: {{resources: {resources}}}", "--image", IMAGE))
    pod = {
        "metadata": {"name": "pod"},
        "spec": only(objects, "Deployment")["spec"]["template"]["spec"],
    }
    answer = lab.cluster.send(path("Pod", "shop") + "?dryRun=All", pod)
    assert json.loads(answer.text)["status"]["qosClass"] == quality


@NEEDS_CHART
def test_helm_reads_the_users_values_the_same_after_the_merge():
    before, after = (
        only(render(text), "Deployment")["spec"]["template"]
        for text in (OWN_VALUES, merged(OWN_VALUES, "--image", IMAGE))
    )
    assert after["metadata"] == before["metadata"]
    assert after["spec"]["initContainers"][0] == before["spec"]["initContainers"][0]


def test_every_metric_in_the_alerts_the_dashboard_and_the_docs_exists(lab, sidecar, start):
    lab.app("web", [A])
    start()
    exposed = set(re.findall(r"^(?:# TYPE )?(\w+)[ {]", sidecar.get("/metrics").text, re.MULTILINE))
    queries = [each["expr"] for each in RULES + TARGETS]
    used = set(re.findall(r"\b(?:endpointsync|process)_\w+", " ".join(queries)))
    assert len(used) > 15 and used <= exposed

    page = (ROOT / "docs/monitoring.md").read_text()
    ours = {re.sub("_(bucket|sum|count)$", "", name) for name in exposed if "endpointsync" in name}
    assert set(re.findall(r"`(endpointsync_\w+)`", page)) == ours


def test_every_alert_links_to_its_own_section_of_the_docs():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"^### (\w+)$", page, re.MULTILINE) == [rule["alert"] for rule in RULES]
    for rule in RULES:
        link = f"https://example.com/docs/monitoring.md#{rule['alert'].lower()}"
        assert rule["annotations"]["runbook_url"] == link


def test_every_panel_has_a_description_and_can_show_one_replica():
    assert all(panel["description"] for panel in DASHBOARD["panels"])
    assert "pod" in [variable["name"] for variable in DASHBOARD["templating"]["list"]]
    for target in TARGETS:
        metrics = re.findall(r"\b(?:endpointsync|process)_\w+", target["expr"])
        assert target["expr"].count('pod=~"$pod"') == len(metrics), target


def test_the_scrape_path_fits_together(lab):
    monitor, policy = (
        yaml.safe_load((MANIFESTS / f"monitoring/{name}.yaml").read_text())
        for name in ("podmonitor", "networkpolicy")
    )
    values = yaml.safe_load((MANIFESTS / "helm/metrics.yaml").read_text())
    (port,) = values["controller"]["extraInitContainers"][1]["ports"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == port["name"]
    assert policy["spec"]["ingress"][0]["ports"][0]["port"] == port["containerPort"]
    policy["metadata"]["namespace"] = "shop"
    lab.cluster.create(policy, "?dryRun=All&fieldValidation=Strict")


def test_kube_prometheus_stack_selects_the_files_and_they_select_an_aliased_chart():
    monitor, rules = (
        yaml.safe_load((MANIFESTS / f"monitoring/{name}.yaml").read_text())
        for name in ("podmonitor", "alerts")
    )
    for each in (monitor, rules):
        assert each["metadata"]["labels"] == {"release": "kube-prometheus-stack"}
    aliased = {"app.kubernetes.io/name": "edge", "app.kubernetes.io/component": "controller"}
    assert monitor["spec"]["selector"]["matchLabels"].items() <= aliased.items()
