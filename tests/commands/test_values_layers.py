"""Values that Helm gets from several files, and the ways to install beside a template."""

import pytest
import yaml

from tests.commands.invoke import run
from tests.commands.values import (
    ARGO,
    IMAGE,
    LISTS_WARNING,
    containers,
    helm_values,
    installed,
    merged,
    refusal,
)

LOGGING = "controller:\n  extraVolumes: [{name: logs, emptyDir: {}}]\n"
# What `helm get values --all` prints for a release with the chroot image.
COMPUTED = """\
COMPUTED VALUES:
controller:
  electionID: ""
  image: {{chroot: true, runAsUser: 7, runAsGroup: 8}}
  extraVolumes: [{{name: logs, emptyDir: {{}}}}]
  {resources}
"""
RESOURCES = {
    "Guaranteed": "resources: {limits: {cpu: 1, memory: 1Gi}}",
    "Burstable": "resources: {requests: {cpu: 1}}",
    "BestEffort": "",
}
HELM_CHART = """\
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: edge
spec:
  chart: ingress-nginx
  valuesContent: |-
    ${values}
"""


@pytest.mark.parametrize("values", ["controller: {replicaCount: 2}", LOGGING, ARGO])
def test_adding_to_a_list_says_that_another_files_list_would_replace_it(values):
    first = helm_values(values, "--image", IMAGE)
    assert f"{LISTS_WARNING} extraVolumes, extraVolumeMounts, extraInitContainers:" in first.stderr
    assert helm_values(first.stdout, "--image", "newer").stderr == ""
    plain = helm_values(first.stdout, "--sidecar", "plain")
    assert f"{LISTS_WARNING} extraContainers:" in plain.stderr


def test_a_merge_names_the_files_to_drop(tmp_path):
    base, logging = tmp_path / "base.yaml", tmp_path / "logging.yaml"
    base.write_text("controller: {replicaCount: 2}\n")
    logging.write_text(LOGGING)
    result = run("helm-values", base, logging, "--image", IMAGE)
    volumes = yaml.safe_load(result.stdout)["controller"]["extraVolumes"]
    assert [each["name"] for each in volumes] == ["logs", "endpointsync", "endpointsync-config"]
    assert f"give Helm the result alone, and drop {base}, {logging}:" in result.stderr


@pytest.mark.parametrize("qos_class", RESOURCES)
def test_a_second_run_keeps_what_the_first_has_learnt_from_the_release(qos_class):
    first = installed("{}\n" + COMPUTED.format(resources=RESOURCES[qos_class]))
    resources = containers(first)[1].get("resources", {})
    assert (not resources, "cpu" in resources.get("limits", {})) == (
        qos_class == "BestEffort",
        qos_class == "Guaranteed",
    )
    second = helm_values(first, "--mode", "enforce")
    assert "/chroot/etc" in first and second.stdout == first.replace("shadow", "enforce")
    assert "our mount stays under /chroot" in second.stderr


def test_a_later_run_follows_values_that_say_otherwise():
    first = installed("{}\n" + COMPUTED.format(resources=RESOURCES["Guaranteed"]))
    own = "controller:\n  image: {chroot: false}\n  resources: {requests: {cpu: 1}}\n"
    later = helm_values(first.replace("controller:\n", own))
    assert "/chroot" not in later.stdout + later.stderr and "500m" not in later.stdout
    exported = merged(first + COMPUTED.format(resources=RESOURCES["BestEffort"]))
    assert not any("resources" in each for each in containers(exported))


def test_a_templated_helm_chart_gets_a_helm_chart_config():
    assert "keep ours in a HelmChartConfig" in refusal(HELM_CHART)
    config = HELM_CHART[: HELM_CHART.index("spec:")].replace("HelmChart", "HelmChartConfig")
    first = installed(config + COMPUTED.format(resources=RESOURCES["Guaranteed"]))
    values = yaml.safe_load(yaml.safe_load(first)["spec"]["valuesContent"])
    assert containers(values) and values["controller"]["extraVolumes"][0]["name"] == "logs"
    assert merged(first, "--mode", "enforce") == first.replace("shadow", "enforce")


def test_a_variable_in_argo_cds_values_moves_to_the_parameters():
    values = ARGO + "    helm:\n      values: |\n        controller:\n          kind: DaemonSet\n"
    said = refusal(values + "          replicaCount: {{ .replicas }}\n")
    assert "helm.parameters" in said and "second values file" not in said
    parameters = "      parameters: [{name: controller.replicaCount, value: '{{ .replicas }}'}]\n"
    helm = yaml.safe_load(installed(values + parameters))["spec"]["source"]["helm"]
    assert containers(helm["values"]) and helm["parameters"][0]["value"] == "{{ .replicas }}"


@pytest.mark.parametrize("style", ["values: |", "valuesObject:"])
def test_a_block_of_a_template_is_commented_out_for_the_run(style):
    above = f"{ARGO}    helm:\n      {style}\n        controller:\n"
    block = "          {{- if .big }}\n          replicaCount: 9\n          {{- end }}\n"
    text = above + block + "          kind: Deployment\n"
    assert "comment out the template's lines" in refusal(text)
    restored = installed(text.replace("{{-", "# {{-")).replace("# {{-", "{{-")
    assert restored.startswith(text) and "endpointsync-install" in restored
