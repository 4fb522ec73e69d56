"""`helm-values`, and the files in manifests/ that must match it."""

import pytest
import yaml

from tests.commands.values import IMAGE, MANIFESTS, OWN_VALUES, VARIANTS, helm_values, merged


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


def test_the_component_and_the_values_have_the_same_containers():
    patch = yaml.safe_load((MANIFESTS / "kustomize/endpointsync/deployment.yaml").read_text())
    values = yaml.safe_load((MANIFESTS / "helm/values.yaml").read_text())["controller"]
    assert patch["spec"]["template"]["spec"]["initContainers"] == values["extraInitContainers"]
