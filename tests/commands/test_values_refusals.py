"""The files that `helm-values` refuses, with the cause and what to do; and its check of itself."""

import resource
import subprocess
import sys

import pytest

from endpointsync.tools.helm import our_values, yaml_edit
from tests.commands.values import ARGO, FLUX, IMAGE, helm_values, installed, merged, refusal
from tests.lab import ROOT

PATCH = FLUX[: FLUX.index("  chart:")] + "  values:\n    controller:\n      electionID: prod\n"
IN_GIT = ARGO.replace("chart: ", "path: charts/")
SOPS = "sops:\n  mac: ENC[AES256_GCM,data:AAAA]\n"
HELMFILE = "releases:\n- chart: a/ingress-nginx\n  values:\n  - controller: {electionID: a}\n"
CHROOT = "controller:\n  image:\n    chroot: {}\n"
FILE_PARAMETER = "    helm:\n      fileParameters: [{{name: {}, path: a}}]\n"
# The text, and the words that must be in the message.
REFUSED = {
    "flux patch": (PATCH, "is a patch", "on the base"),
    "flux patch of the version": (PATCH + "  chart: {spec: {version: 4.15.1}}\n", "is a patch"),
    "argo patch": (ARGO.replace("chart: ingress-nginx", "helm: {values: ''}"), "is a patch"),
    "argo directory": (IN_GIT, "charts/ingress-nginx", "run this on the chart's own values.yaml"),
    "argo directory with files": (IN_GIT + "    helm: {valueFiles: [a]}\n", "on valueFiles"),
    "argo kustomize": (IN_GIT + "    kustomize: {}\n", "without Helm", "Kustomize components"),
    "another chart": (FLUX.replace("ingress-", "") + "  values: {a: b}\n", "is for nginx"),
    "another project's controller": (
        FLUX.replace("ingress-nginx", "nginx-ingress") + "  values: {controller: {}}\n",
        "is for nginx-ingress",
    ),
    "F5's image": ("controller: {image: {repository: nginx/nginx-ingress}}", "another chart, F5"),
    "F5's keys": ("controller: {config: {entries: {a: b}}}", "config.entries", "another chart"),
    "F5 in an umbrella": (
        "nginx-ingress: {enabled: true, controller: {nginxplus: false}}",
        "nginx-ingress: controller.nginxplus belongs to another chart",
        "put `controller: {}` under",
    ),
    "F5 under another name": (
        FLUX.replace("ingress-nginx", "our-nginx") + "  values: {controller: {appprotect: {}}}\n",
        "another chart",
    ),
    "HAProxy": (
        "controller: {ingressClassResource: {}, image: {repository: haproxytech/a}}",
        "another chart, HAProxy",
    ),
    "helmfile": (HELMFILE, "a helmfile", "under `values:`"),
    "helmfile of two parts": ("environments: {a: {}}\n---\n" + HELMFILE, "a helmfile"),
    "helmCharts": (
        "apiVersion: v1\nkind: Kustomization\nhelmCharts: [{name: ingress-nginx}]\n",
        "with helmCharts",
        "valuesFile",
    ),
    "kustomization": ("resources: [deploy.yaml]\n", "a kustomization", "Kustomize components"),
    "Chart.yaml": ("apiVersion: v2\ndependencies: [{name: ingress-nginx}]\n", "values.yaml beside"),
    "manifests": ("{apiVersion: apps/v1, kind: Deployment}", "in Deployment", "Kustomize"),
    "playbook": ("- hosts: all\n", "a playbook"),
    "compose": ("services:\n  ingress-nginx: {image: a}\n", "not ingress-nginx's values"),
    "alias without values": ("edge: {enabled: true}\n", "put `controller: {}` under"),
    "sops": ("controller: {}\n" + SOPS, "SOPS", "decrypt"),
    "sops resource": (FLUX + SOPS, "SOPS"),
    "two documents": ("controller: {}\n---\nrbac: {create: true}\n", "Helm 3 reads the first"),
    "chroot variable": (CHROOT.format("${CHROOT}"), "image.chroot", "true or false"),
    "chroot in quotes": (CHROOT.format('"false"'), "without quotes"),
    "chroot from a file": (ARGO + FILE_PARAMETER.format("controller.image.chroot"), "chroot"),
    "other configmap": ("controller:\n  extraArgs: {configmap: a/b}\n", "read a/b", "http*.conf"),
    "snippet from a file": (
        ARGO + FILE_PARAMETER.format("controller.config.http-snippet"),
        "controller.config.http-snippet would override ours",
    ),
    "config from a secret": (
        FLUX + "  valuesFrom: [{name: a, targetPath: controller.config}]\n",
        "controller.config would override ours",
    ),
    "terraform": ("controller:\n%{ if a }\n  kind: b\n%{ endif }\n", "Terraform template"),
    "terraform list": ("controller:\n  extraVolumes: ${volumes}\n", "a list", "Terraform"),
    "terraform source": ('resource "helm_release" "a" {\n  name = "b"\n}\n', "Terraform"),
    "go": ("controller:\n{{- if .a }}\n  kind: b\n{{- end }}\n", "Go", "With a template"),
    "go value": ("controller:\n  replicaCount: {{ .count }}\n", "line 2", "Go"),
    "go in a string": (ARGO + "    helm:\n      values: |\n        {{ .a }}: b\n", "Go"),
    "flux values in a variable": (FLUX + "  values: ${values}\n", "With a template"),
    "jinja": ("controller:\n{% if a %}\n  kind: b\n{% endif %}\n", "a Jinja template"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_says_what_the_file_is_and_offers_no_path(name):
    text, *words = REFUSED[name]
    said = refusal(text)
    assert all(word in said for word in words) and "--path" not in said, said
    for path in (".", "HelmRelease/edge:spec.values", "Application/edge:spec.source.helm.values"):
        assert refusal(text, "--path", path)


@pytest.mark.parametrize(
    ("above", "key"),
    [
        (ARGO + "    helm:\n      ", "values"),
        (
            "apiVersion: helm.cattle.io/v1\nkind: HelmChart\nspec:\n  chart: ingress-nginx\n  ",
            "valuesContent",
        ),
        (
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: ingress-nginx}\ndata:\n  ",
            "values.yaml",
        ),
    ],
)
def test_a_map_where_text_belongs_names_the_missing_bar(above, key):
    values = "\n        controller:\n          replicaCount: 2\n"
    assert f"write `{key}: |`" in refusal(f"{above}{key}:{values}")
    assert "endpointsync-install" in installed(f"{above}{key}: |{values}")


def test_the_section_that_a_template_is_sent_to_exists():
    assert "\n## With a template\n" in (ROOT / "docs/install-cases.md").read_text()


def test_ours_can_still_be_upgraded_and_removed_in_a_patch():
    whole = installed(FLUX + PATCH[PATCH.index("  values:") :])
    patch = whole.replace(FLUX, FLUX[: FLUX.index("  chart:")])
    assert merged(patch, "--image", "newer") == patch.replace(IMAGE, "newer")
    assert merged(patch, "--remove") == PATCH


def test_a_variable_that_is_put_back_leaves_the_mount_alone():
    text = installed(CHROOT.format("true")).replace("chroot: true", "chroot: ${CHROOT}")
    result = helm_values(text)
    assert result.stdout == text and "/chroot/etc" in text and "image.chroot" in result.stderr


def tenfold(first, levels):
    lines = [f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(levels)]
    return f"controller:\n  a0: &a0 {first}\n" + "".join(lines)


TOO_MUCH = {
    "aliases": (tenfold("[]", 9), "more than 200,000 values"),
    "aliases of a long text": (tenfold("a" * 100_000, 3), "or 4 MiB"),
    "values": ("a: [" + "a," * 2_000_000 + "]", "more than 200,000 values"),
    "depth": ("a: " + "[" * 500 + "]" * 500, "more than 100 levels"),
    "endless depth": ("a: " + "[" * 1_000_000, "nest"),
    "depth by aliases": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)),
        "more than 100 levels",
    ),
    "size": ("#" * (4 * 1024 * 1024 + 1), "larger than 4 MiB"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused_within_a_memory_cap(name):
    text, cause = TOO_MUCH[name]
    result = subprocess.run(
        [sys.executable, "-m", "endpointsync", "helm-values", "-", "--image", IMAGE],
        input=text,
        text=True,
        capture_output=True,
        cwd=ROOT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20)),
    )
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


def test_a_file_just_within_the_limits_is_taken():
    text = tenfold("[]", 4) + "  deep: " + "[" * 98 + "]" * 98 + "\n"
    assert installed(text).startswith(text)


OWN = "controller:\n  # about the kind\n  kind: DaemonSet\n"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace("  # about the kind\n", ""), "one of your lines would be lost"),
        (lambda text: text + "  kind: Deployment\n", "some of your data would change"),
    ],
)
def test_a_faulty_edit_of_the_text_is_not_printed(monkeypatch, damage, cause):
    apply = yaml_edit._apply
    monkeypatch.setattr(yaml_edit, "_apply", lambda *arguments: damage(apply(*arguments)))
    assert cause in refusal(OWN)


def test_a_faulty_change_of_the_data_is_not_printed(monkeypatch):
    add = our_values.add

    def add_and_lose(values, *arguments):
        del values["controller"]["kind"]
        return add(values, *arguments)

    monkeypatch.setattr(our_values, "add", add_and_lose)
    assert "without changing some of your values" in refusal(OWN)


def test_a_list_that_a_later_merge_key_overrides_is_refused():
    text = "rbac: &a {extraVolumes: [{name: a}]}\ncontroller:\n  extraVolumes: []\n  <<: *a\n"
    assert "without anchors or merge keys" in refusal(text)
