"""Wherever an earlier release has installed, `helm-values` upgrades and removes."""

import textwrap

import pytest
import yaml

from tests.commands.values import ARGO, FLUX, STORED, helm_values, merged, refusal

FLUX_1 = """\
apiVersion: helm.fluxcd.io/v1
kind: HelmRelease
metadata: {name: edge}
spec:
  chart: {name: ingress-nginx, version: 4.11.8}
"""
SOPS = "sops:\n  mac: ENC[AES256_GCM,data:AAAA]\n"
TEMPLATE = ARGO + "    helm:\n      values: '{{ .a }}: b'\n"
# Today's release would install into none of these. The values go below each, this far indented.
PLACES = {
    "Flux 1": (FLUX_1 + "  values:\n", 4),
    "an Application of another API": (
        ARGO.replace("argoproj.io", "example.com") + "    helm:\n      values: |\n",
        8,
    ),
    "an Argo CD source with only a ref": (
        ARGO.replace("source:\n    chart: ingress-nginx", "sources:\n  - ref: a")
        + "    helm:\n      values: |\n",
        8,
    ),
    "under a parameter that overrides ours": (
        ARGO
        + "    helm:\n      fileParameters: [{name: controller.config.http-snippet, path: a}]\n"
        "      valuesObject:\n",
        8,
    ),
    "the top level of a resource": ("apiVersion: apps/v1\nkind: Deployment\n", 0),
    "a plain document between resources": ("apiVersion: v1\nkind: Namespace\n---\n", 0),
    "a plain item of a List": ("apiVersion: v1\nkind: List\nitems:\n-\n", 2),
    "beside a template": (f"{TEMPLATE}---\n{FLUX}  values:\n", 4),
    "a helmfile": ("releases: [{name: edge}]\n", 0),
    "an encrypted file": (SOPS, 0),
}


def stored(name, above="", indent=0):
    return above + textwrap.indent((STORED / f"{name}.yaml").read_text(), " " * indent)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
@pytest.mark.parametrize("place", PLACES)
def test_ours_is_upgraded_and_removed_where_we_would_no_longer_install(place, release):
    text = stored(release, *PLACES[place])
    upgraded = merged(text, "--image", "newer")
    assert upgraded.count("image: newer") == 2 and "startupProbe" in upgraded
    for each in (text, upgraded):
        removed = merged(each, "--remove")
        assert "endpointsync" not in removed and "cjson" not in removed
        assert removed.startswith(PLACES[place][0]) and "gzip_vary on;" in removed
        if release != "0.1.0":  # That release kept no comments.
            assert removed == stored("before", *PLACES[place])


def test_ours_is_upgraded_with_a_warning_and_removed_in_another_charts_values():
    text = stored("0.3.0").replace("controller:\n", "controller:\n  nginxplus: true\n")
    result = helm_values(text, "--image", "newer")
    assert result.stdout.count("image: newer") == 2 and "another chart" in result.stderr
    assert "endpointsync" not in merged(text, "--remove")


def test_ours_is_found_under_an_alias_that_is_also_a_key_of_the_chart():
    text = stored("0.2.0", "enabled:\n", 2)
    assert merged(text, "--image", "newer", "--path", "enabled").count("image: newer") == 2
    assert merged(text, "--remove") == stored("before", "enabled:\n", 2)


def test_a_stored_image_that_would_now_be_refused_can_be_replaced():
    text = stored("0.3.0").replace("endpointsync:0.3.0", '":0.3.0"')
    assert yaml.safe_load(merged(text, "--image", "newer")) == yaml.safe_load(
        merged(stored("0.3.0"), "--image", "newer")
    )


def test_a_first_installation_into_flux_1_is_refused_with_the_cause():
    assert "helm.fluxcd.io/v1" in refusal(stored("before", *PLACES["Flux 1"]))


def test_a_file_that_sops_encrypts_in_part_is_left_alone_although_ours_is_readable():
    assert "decrypt" in refusal(stored("0.3.0", SOPS + "  encrypted_regex: ^password$\n"))


def test_a_template_that_has_ours_in_it_is_not_passed_over():
    text = stored("0.3.0", ARGO + "    helm:\n      values: |\n        {{ .a }}: b\n", 8)
    result = helm_values(text, "--remove")
    assert result.returncode == 1 and "With a template" in result.stderr
