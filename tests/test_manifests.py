"""The Helm values, the Kustomize components and the monitoring files."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from endpointsync.config import settings
from tests.lab import CHART, ROOT, TOOLS
from tests.lab.apps import A
from tests.lab.cluster import path

MANIFESTS = ROOT / "manifests"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
IMAGE = f"endpointsync:{VERSION}"
NEEDS_CHART = pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")
VARIANTS = {
    "values": ("{}", []),
    "plain-sidecar": ("{}", ["--sidecar", "plain"]),
    "stream": ("{}", ["--stream"]),
    "metrics": ("{}", ["--metrics"]),
    "chroot": ("controller: {image: {chroot: true}}", []),
    "host-network": ("controller: {hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}", []),
}
OWN_VALUES = """
tcp: {5432: "shop/db:5432"}
controller:
  podAnnotations: &notes {short: "y", window: 22:22, large: "1e3", mode: 0755, day: 2020-01-01}
  podLabels: {team: edge}
  config:
    http-snippet: |
      map $a $b { default 1; } # mine
  extraVolumes: [{name: mine, emptyDir: {}}]
  extraVolumeMounts: [{name: mine, mountPath: /mine}]
  extraInitContainers: [{name: mine, image: mine}]
"""
# As much of the static manifests as the components depend on.
SKELETON = """
{apiVersion: v1, kind: ConfigMap, metadata: {name: ingress-nginx-controller}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ingress-nginx-controller}
spec:
  template:
    spec:
      containers:
        - name: controller
          image: controller
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
"""


def helm_values(values, *arguments):
    command = [sys.executable, "-m", "endpointsync", "helm-values", "-", *arguments]
    return subprocess.run(command, input=values, capture_output=True, text=True)


def merged(values, *arguments):
    result = helm_values(values, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def documents(command, text=None):
    output = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
    return list(filter(None, yaml.safe_load_all(output.stdout)))


def render(values):
    return documents([TOOLS / "helm", "template", "ingress-nginx", CHART, "-f", "-"], values)


def kustomize(directory, base, variant):
    (directory / "base.yaml").write_text(base)
    names = ["endpointsync", *variant.replace("values", "").split()]
    components = [os.path.relpath(MANIFESTS / "kustomize" / name, directory) for name in names]
    layout = {"resources": ["base.yaml"], "components": components}
    (directory / "kustomization.yaml").write_text(json.dumps(layout))
    return documents([TOOLS / "kubectl", "kustomize", directory])


def only(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found


def check(lab, objects, variant):
    """The API server must accept the pod, under the restricted level where stock's could be."""
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    containers = {each["name"]: each for each in spec["initContainers"] + spec["containers"]}
    assert list(containers).index("endpointsync-install") < list(containers).index("endpointsync")
    sidecar, plain = containers["endpointsync"], "plain-sidecar" in variant
    assert (sidecar in spec["containers"]) == plain == ("restartPolicy" not in sidecar)
    assert not [key for key in sidecar if key.endswith("Probe")]
    mounts = containers["controller"]["volumeMounts"]
    (mount,) = [each["mountPath"] for each in mounts if each["name"] == "endpointsync"]
    assert mount == "/chroot" * ("chroot" in variant) + "/etc/nginx/lua/cjson"
    data = only(objects, "ConfigMap")["data"]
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


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_values_file_is_what_the_command_makes(variant):
    values, flags = VARIANTS[variant]
    text = (MANIFESTS / f"helm/{variant}.yaml").read_text()
    assert yaml.safe_load(text) == yaml.safe_load(merged(values, "--image", IMAGE, *flags))
    assert yaml.safe_load(merged(text)) == yaml.safe_load(text)


def test_merging_keeps_the_users_values_and_can_be_repeated():
    once = merged(OWN_VALUES, "--image", IMAGE)
    assert merged(once) == merged(once, "--image", IMAGE) == once
    for spelling in ('short: "y"', "window: 22:22", 'large: "1e3"', "mode: 0755"):
        assert spelling in once
    before, after = (yaml.safe_load(text)["controller"] for text in (OWN_VALUES, once))
    for key in ("extraVolumes", "extraVolumeMounts", "extraInitContainers"):
        assert after[key][0] == before[key][0] and len(after[key]) > 1
    assert after["config"]["http-snippet"].startswith(before["config"]["http-snippet"])
    assert "stream-snippet" in after["config"]

    tuned = merged(once.replace("256Mi", "1Gi"), "--image", "newer", "--sidecar", "plain")
    (sidecar,) = yaml.safe_load(merged(tuned))["controller"]["extraContainers"]
    assert (sidecar["image"], sidecar["resources"]["limits"]["memory"]) == ("newer", "1Gi")


def test_merging_finds_the_chart_inside_another_and_in_helms_own_output():
    text = merged("USER-SUPPLIED VALUES:\r\ningress-nginx:\r\n  controller:\r\n", "--image", IMAGE)
    assert list(yaml.safe_load(text)) == ["ingress-nginx"] and "endpointsync-install" in text


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("controller: {extraVolumes: oops}", "extraVolumes in your values must be a list"),
        ("controller:\n\tkind: x", "line 2"),
        ("[1]", "does not hold a map"),
        ("null", "--image is needed"),
        ("\n", "is empty"),
    ],
)
def test_values_that_cannot_be_merged_are_refused_with_the_cause(values, cause):
    result = helm_values(values)
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


@pytest.mark.parametrize("variant", [*VARIANTS, "stream metrics plain-sidecar"])
@pytest.mark.parametrize("base", ["skeleton", pytest.param("upstream", marks=NEEDS_CHART)])
def test_the_components_give_a_pod_that_is_accepted(lab, tmp_path, base, variant):
    static = CHART and CHART / "../../deploy/static/provider/cloud/deploy.yaml"
    text = SKELETON if base == "skeleton" else static.read_text()
    check(lab, kustomize(tmp_path, text, variant), variant)


def test_the_component_and_the_values_have_the_same_containers():
    patch = yaml.safe_load((MANIFESTS / "kustomize/endpointsync/deployment.yaml").read_text())
    values = yaml.safe_load((MANIFESTS / "helm/values.yaml").read_text())["controller"]
    assert patch["spec"]["template"]["spec"]["initContainers"] == values["extraInitContainers"]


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
    exposed = set(re.findall(r"^(\w+)[ {]", sidecar.get("/metrics").text, re.MULTILINE))
    rules = yaml.safe_load((MANIFESTS / "monitoring/alerts.yaml").read_text())["spec"]["groups"][0][
        "rules"
    ]
    panels = json.loads((MANIFESTS / "monitoring/dashboard.json").read_text())["panels"]
    queries = [each["expr"] for each in rules + [t for panel in panels for t in panel["targets"]]]
    used = set(re.findall(r"\b(?:endpointsync|process)_\w+", " ".join(queries)))
    assert len(used) > 15 and used <= exposed

    page = (ROOT / "docs/operations.md").read_text()
    ours = {re.sub("_(bucket|sum|count)$", "", name) for name in exposed if "endpointsync" in name}
    assert set(re.findall(r"`(endpointsync_\w+)`", page)) == ours
    assert set(re.findall(r"`(Endpointsync\w+)`", page)) == {rule["alert"] for rule in rules}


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
