"""Where `helm-values` finds the chart's values, and where it refuses to guess."""

import shlex

import pytest
import yaml

from tests.commands.values import (
    ARGO,
    FLUX,
    IMAGE,
    containers,
    helm_values,
    installed,
    merged,
    only_adds_lines,
    other_warnings,
    refusal,
)

OTHERS = """\
apiVersion: v1
kind: Namespace
metadata: {name: edge}   # first
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: metallb
spec:
  chart: {spec: {chart: metallb, sourceRef: {kind: HelmRepository}}}
  values:
    controller: {logLevel: info}
---
"""
SOURCES = ARGO.replace("source:\n    chart", "sources:\n  - ref: values\n  - chart")
RKE2 = """\
apiVersion: helm.cattle.io/v1
kind: HelmChartConfig
metadata:
  name: rke2-ingress-nginx
"""
K3S = (
    RKE2.replace("Config", "").replace("rke2-ingress-nginx", "edge")
    + "spec:\n  chart: ingress-nginx\n"
)
HELM = ("spec", "source", "helm")


def under(heading):
    depth = len(heading.splitlines()[-1]) - len(heading.splitlines()[-1].lstrip()) + 2
    lines = ["# ours", "controller:", "  replicaCount: 2", "  config:", "    hsts: 'no'"]
    return heading + "\n" + "".join(f"{' ' * depth}{line}\n" for line in lines)


RESOURCES = {
    "flux": (FLUX + under("  values:"), ("spec", "values")),
    "flux without values": (FLUX, ("spec", "values")),
    "argo text": (ARGO + under("    helm:\n      values: |"), (*HELM, "values")),
    "argo object": (ARGO + under("    helm:\n      valuesObject:"), (*HELM, "valuesObject")),
    "argo with both": (
        ARGO + under("    helm:\n      values: ignored\n      valuesObject:"),
        (*HELM, "valuesObject"),
    ),
    "argo without values": (ARGO, (*HELM, "valuesObject")),
    "argo sources": (
        SOURCES + under("    helm:\n      values: |"),
        ("spec", "sources", 1, "helm", "values"),
    ),
    "argo sources with comments": (
        SOURCES
        + under(
            "    # renovate\n    targetRevision: 4.12.1 # audited\n    helm:\n      valuesObject:"
        ),
        ("spec", "sources", 1, "helm", "valuesObject"),
    ),
    "rke2": (RKE2 + under("spec:\n  valuesContent: |-"), ("spec", "valuesContent")),
    "k3s without values": (K3S, ("spec", "valuesContent")),
    "configmap": (
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: ingress-nginx-values\n"
        + under("data:\n  values.yaml: |"),
        ("data", "values.yaml"),
    ),
}


def choices(text, *arguments):
    lines = refusal(text, *arguments).splitlines()[1:]
    return [shlex.split(line)[-1] for line in lines]


@pytest.mark.parametrize("name", RESOURCES)
def test_a_resource_is_edited_in_place_and_other_documents_are_not(name):
    resource, keys = RESOURCES[name]
    text = OTHERS + resource + "---\n# last\n"
    once = installed(text)
    assert once.startswith(OTHERS) and only_adds_lines(text, once)
    values = list(yaml.safe_load_all(once))[2]
    assert "controller" not in values
    for key in keys:
        values = values[key]
    assert containers(values)
    assert merged(once) == once and merged(once, "--remove") == text


def test_values_in_a_quoted_string_are_merged():
    text = K3S + '  valuesContent: "controller:\\n  kind: DaemonSet\\n"\n'
    once = installed(text)
    values = yaml.safe_load(yaml.safe_load(once)["spec"]["valuesContent"])
    assert values["controller"]["kind"] == "DaemonSet" and containers(values)
    assert yaml.safe_load(merged(once, "--remove")) == yaml.safe_load(text)


def test_an_alias_is_taken_only_if_its_values_show_the_chart():
    unclear = "edge:\n  controller:\n    replicaCount: 2\n"
    assert choices(unclear) == ["edge"]
    once = installed(unclear, "--path", "edge")
    assert containers(yaml.safe_load(once)["edge"]) and merged(once, "--remove") == unclear
    clear = unclear + "    ingressClassResource: {name: edge}\n"
    assert containers(yaml.safe_load(installed(clear))["edge"])


def test_values_with_another_charts_keys_need_a_confirmation():
    text = "controller: {logLevel: info}\nspeaker: {}\n"
    assert choices(text) == ["."] and containers(installed(text, "--path", "."))


def test_another_ingress_controller_beside_ours_is_passed_over():
    other = "nginx-ingress:\n  controller: {nginxplus: false}\n"
    text = other + "ingress-nginx:\n  controller: {}\n"
    assert containers(yaml.safe_load(installed(text))["ingress-nginx"])
    assert choices(text, "--path", "nginx-ingress") == ["ingress-nginx"]


@pytest.mark.parametrize(
    "controller",
    ["{electionID: a, enableSnippets: true}", "{image: {repository: a/nginx-ingress-controller}}"],
)
def test_a_stray_key_or_a_mirrors_name_does_not_make_it_another_chart(controller):
    assert containers(installed(f"controller: {controller}"))


def test_a_mirror_of_another_name_needs_a_confirmation():
    text = FLUX.replace("ingress-nginx", "our-nginx") + under("  values:")
    (path,) = choices(text)
    assert containers(yaml.safe_load(installed(text, "--path", path))["spec"]["values"])


def test_of_two_instances_each_must_be_named():
    text = "ingress-nginx:\n  controller: {}\ninternal:\n  controller: {}\n"
    assert choices(text) == ["ingress-nginx", "internal"]
    both = installed(text, "--path", "ingress-nginx", "--path", "internal")
    assert all(containers(values) for values in yaml.safe_load(both).values())
    assert choices(both, "--remove") == ["ingress-nginx", "internal"]
    assert merged(merged(both, "--remove", "--path", "internal"), "--remove") == text


def test_of_two_releases_one_must_be_named():
    other = FLUX.replace("edge", "internal")
    text = f"{FLUX}---\n{other}"
    first, second = choices(text)
    assert second == "HelmRelease/internal:spec.values"
    assert installed(text, "--path", first) == f"{installed(FLUX)}---\n{other}"
    assert "more than once" in refusal(f"{FLUX}---\n{FLUX}", "--path", first)


@pytest.mark.parametrize("path", ["egde", "edge.controller", "spec"])
def test_a_path_where_the_chart_would_not_look_is_refused(path):
    assert choices("edge: {controller: {}}", "--path", path) == ["edge"]


def test_a_list_of_resources_is_edited_in_place():
    text = "apiVersion: v1\nkind: List\nitems:\n- " + FLUX.replace("\n", "\n  ").rstrip() + "\n"
    once = installed(text)
    assert containers(yaml.safe_load(once)["items"][0]["spec"]["values"])
    assert merged(once, "--remove") == text


@pytest.mark.parametrize(
    ("text", "unseen"),
    [
        (FLUX + "  valuesFrom: [{kind: ConfigMap, name: more}]\n", "valuesFrom"),
        (ARGO + "    helm: {valueFiles: [more.yaml]}\n", "valueFiles"),
        (
            ARGO.replace("chart: ", "path: charts/") + under("    helm:\n      values: |"),
            "values.yaml",
        ),
    ],
)
def test_values_that_we_cannot_see_and_might_erase_need_a_confirmation(text, unseen):
    assert unseen in refusal(text)
    (path,) = choices(text)
    assert "endpointsync-install" in merged(installed(text, "--path", path))


def test_parameters_are_followed_unless_they_would_override_ours():
    text = ARGO + "    helm:\n      parameters: [{name: controller.image.chroot, value: 'true'}]\n"
    assert "/chroot/etc/nginx/lua/cjson" in installed(text)
    assert "would override ours" in refusal(text.replace("image.chroot", "config.http-snippet"))


def test_an_old_chart_version_gets_a_warning():
    assert not other_warnings(helm_values(FLUX, "--image", IMAGE, "--mode", "off"))
    old = helm_values(FLUX.replace("4.15.1", "4.7.x"), "--image", IMAGE)
    assert old.returncode == 0 and "chart 4.7.x is not a supported version" in old.stderr


def test_computed_values_name_the_alias_and_keep_an_umbrellas_own_lists():
    computed = """COMPUTED VALUES:
metallb: {controller: {enabled: true}}
edge:
  tcp: {5432: shop/db:5432}
  controller:
    electionID: ""
    image: {tag: v1.15.1, runAsUser: 7}
    config: {http-snippet: "gzip on;", hsts: "no"}
    extraVolumes: [{name: mine}]
"""
    values = yaml.safe_load(installed("USER-SUPPLIED VALUES:\nnull\n" + computed))
    assert yaml.safe_load(installed("{}\n" + computed)) == values
    assert list(values) == ["edge"] and list(values["edge"]) == ["controller"]
    controller = values["edge"]["controller"]
    assert "image" not in controller and list(controller["config"]) == [
        "http-snippet",
        "stream-snippet",
    ]
    assert controller["config"]["http-snippet"].startswith("gzip on;\ninclude")
    assert controller["extraVolumes"][0] == {"name": "mine"}
    assert containers(values["edge"])[1]["securityContext"]["runAsUser"] == 7
    alone = helm_values("USER-SUPPLIED VALUES:\ningress-nginx: {}\n", "--image", IMAGE)
    assert "helm get values --all" in alone.stderr
