"""`helm-values`, and the files in manifests/ that must match it."""

import pytest
import yaml

from endpointsync.config import live, settings
from tests.commands.invoke import run
from tests.commands.values import (
    IMAGE,
    MANIFESTS,
    OWN_VALUES,
    STORED,
    VARIANTS,
    containers,
    helm_values,
    installed,
    merged,
    other_warnings,
    refusal,
)

TOKEN = {"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}


def without_mode(text):
    values = yaml.safe_load(text)
    _, sidecar = containers(values)
    sidecar["env"].remove({"name": "ENDPOINTSYNC_MODE", "value": "shadow"})
    return values


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_values_file_is_what_the_command_makes(variant):
    values, flags = VARIANTS[variant]
    text = (MANIFESTS / f"helm/{variant}.yaml").read_text()
    assert yaml.safe_load(text) == without_mode(installed(values, *flags))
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
        ("controller:\n\tkind: x", r"line 2, at '\t'"),
        ("[1]", "does not hold a map"),
        ("null", "--image is needed"),
        ("\n", "is empty"),
        ("controller: *absent", "line 1: no anchor &absent"),
        (b"controller: {name: caf\xe9}", "cannot read standard input"),
        ("COMPUTED VALUES:\ncontroller: {}\n", "put the output without --all before it"),
    ],
)
def test_values_that_cannot_be_merged_are_refused_with_the_cause(values, cause):
    result = helm_values(values)
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


def test_the_component_and_the_values_have_the_same_containers():
    patch = yaml.safe_load((MANIFESTS / "kustomize/endpointsync/deployment.yaml").read_text())
    values = yaml.safe_load((MANIFESTS / "helm/values.yaml").read_text())["controller"]
    assert patch["spec"]["template"]["spec"]["initContainers"] == values["extraInitContainers"]


def test_the_sidecar_has_a_startup_probe_and_no_other():
    for kind in ("native", "plain"):
        _, sidecar = containers(installed("{}", "--sidecar", kind))
        assert [key for key in sidecar if key.endswith("Probe")] == ["startupProbe"]
        assert sidecar["startupProbe"]["exec"]["command"] == ["endpointsync", "started"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_values_that_a_release_wrote_become_todays_and_can_be_removed(release):
    before, stored = ((STORED / f"{name}.yaml").read_text() for name in ("before", release))
    assert merged(stored).count(f"image: endpointsync:{release}") == 2
    upgraded = merged(stored, "--image", "newer")
    assert mode_of(upgraded) == mode_of(stored)  # The first two set none, and go on enforcing.
    fresh = merged(before, "--image", "newer")
    todays = yaml.safe_load(fresh) if mode_of(stored) else without_mode(fresh)
    if release == "0.1.0":  # it ended each snippet with a line break
        todays["controller"]["config"]["http-snippet"] += "\n"
    assert yaml.safe_load(upgraded) == todays
    for text in (stored, upgraded):
        removed = merged(text, "--remove")
        if release != "0.1.0":
            assert removed == before
        else:  # it kept no comments and no empty values
            own = yaml.safe_load(before)
            own["controller"]["config"] = {"http-snippet": "gzip_vary on;\n"}
            del own["controller"]["extraVolumeMounts"]
            assert yaml.safe_load(removed) == own


def test_several_files_are_laid_over_each_other(tmp_path):
    top = tmp_path / "top.yaml"
    top.write_text("controller: {replicaCount: 3, podLabels: {zone: a}, extraVolumes: [{name: b}]}")
    result = run("helm-values", "-", top, "--image", IMAGE, text=OWN_VALUES)
    controller = yaml.safe_load(result.stdout)["controller"]
    assert (controller["replicaCount"], controller["extraVolumes"][0]) == (3, {"name": "b"})
    assert controller["podLabels"] == {"team": "edge", "zone": "a"}
    assert "2 sets of values became one" in result.stderr


@pytest.mark.parametrize("dash", [["-"], []])
def test_standard_input_is_read_with_or_without_a_dash(dash):
    result = run("helm-values", *dash, "--image", IMAGE, text=OWN_VALUES)
    assert result.stdout == installed(OWN_VALUES)
    empty = run("helm-values", *dash, "--image", IMAGE, text="")
    assert (empty.returncode, empty.stdout) == (1, "") and "echo {}" in empty.stderr


def mode_of(text):
    modes = [e["value"] for e in containers(text)[1]["env"] if e["name"] == "ENDPOINTSYNC_MODE"]
    return modes[0] if modes else None


def test_a_first_installation_starts_in_shadow_mode_and_says_so():
    first = helm_values("{}", "--image", IMAGE)
    assert mode_of(first.stdout) == "shadow" and "shadow mode" in first.stderr
    enforcing = helm_values("{}", "--image", IMAGE, "--mode", "enforce")
    again = helm_values(enforcing.stdout, "--image", "newer")
    assert mode_of(again.stdout) == "enforce" and not other_warnings(enforcing) and not again.stderr


@pytest.mark.parametrize("mode", ["shadow", "off"])
def test_the_installed_mode_holds_once_the_live_configmap_is_deleted(tmp_path, mode):
    _, sidecar = containers(merged(installed(installed("{}", "--mode", "enforce"), "--mode", mode)))
    variables = {each["name"]: each.get("value", "") for each in sidecar["env"]}
    base, _ = settings.from_environment(variables | {"ENDPOINTSYNC_CONFIG_DIR": str(tmp_path)})
    (tmp_path / "ENDPOINTSYNC_MODE").write_text("enforce")
    current, _ = live.read(base, base, set())
    (tmp_path / "ENDPOINTSYNC_MODE").unlink()
    assert (current.mode, live.read(base, current, set())[0].mode) == ("enforce", mode)


def test_removing_the_only_values_names_the_flag_that_helm_needs():
    result = helm_values(installed("USER-SUPPLIED VALUES:\nnull\n"), "--remove")
    assert (result.returncode, result.stdout) == (0, "{}\n") and "--reset-values" in result.stderr


def test_removing_what_is_not_there_changes_nothing_and_says_so():
    result = helm_values(OWN_VALUES, "--remove")
    assert result.stdout == OWN_VALUES and "is not in these values" in result.stderr
    assert "goes only with --path" in refusal(OWN_VALUES, "--remove", "--stream")


@pytest.mark.parametrize("where", ["config:", "service:\n    annotations:", "addHeaders:"])
def test_a_large_number_is_quoted_in_helms_output_and_pointed_out_in_a_file(where):
    values = f"controller:\n  image: {{runAsUser: 1000680000}}\n  {where}\n      id: 12345678\n"
    exported = installed("USER-SUPPLIED VALUES:\n" + values)
    assert exported.startswith(values.replace("12345678", '"12345678"'))
    result = helm_values(values, "--image", IMAGE)
    assert result.stdout.startswith(values) and "12345678 as a float" in result.stderr


def test_a_large_number_of_another_subchart_is_pointed_out():
    export = "USER-SUPPLIED VALUES:\ningress-nginx: {}\nother:\n  config: {size: 1048576}\n"
    result = helm_values(export, "--image", IMAGE)
    assert "size: 1048576}" in result.stdout and "1048576 as a float" in result.stderr


@pytest.mark.parametrize(
    ("controller", "flags", "fix"),
    [
        ("config: {service-upstream: 'true'}", [], "remove it from config"),
        ("config: {service-upstream: 'false'}", [], ""),
        ("config: {worker-shutdown-timeout: 1h30m}", [], "DRAIN_SECONDS to 5400"),
        ("config: {worker-shutdown-timeout: 241}", [], "DRAIN_SECONDS to 241"),
        ("config: {worker-shutdown-timeout: 240s}", [], ""),
        ("networkPolicy: {enabled: true}", ["--metrics"], "monitoring/networkpolicy.yaml"),
        ("networkPolicy: {enabled: true}", [], ""),
        ("networkPolicy: {enabled: false}", ["--metrics"], ""),
    ],
)
def test_a_setting_that_works_against_us_gets_a_warning_with_the_fix(controller, flags, fix):
    result = helm_values(f"controller:\n  {controller}", "--image", IMAGE, "--mode", "off", *flags)
    assert containers(result.stdout) and fix in result.stderr
    assert len(other_warnings(result)) == bool(fix)


def test_the_warning_about_old_workers_ends_with_its_fix():
    values = yaml.safe_load(installed("controller: {config: {worker-shutdown-timeout: 1h}}"))
    containers(values)[1]["env"].append({"name": "ENDPOINTSYNC_DRAIN_SECONDS", "value": "3600"})
    result = helm_values(yaml.safe_dump(values))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("tag", "warned"),
    [("v1.8.4", True), ("v1.16.0", True), ("2026.5.3", True), ("v1.12.1-hardened3", False)],
)
def test_an_unsupported_controller_gets_a_warning(tag, warned):
    result = helm_values(f"controller: {{image: {{tag: {tag}}}}}", "--image", IMAGE)
    assert containers(result.stdout)
    assert (f"{tag} is not a supported version" in result.stderr) == warned


@pytest.mark.parametrize(
    ("resources", "quality"),
    [
        ("{requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1000m, memory: 1024Mi}}", "Guaranteed"),
        ("{requests: null, limits: {cpu: 1, memory: 1Gi}}", "Guaranteed"),
        ("{limits: {cpu: 1, memory: 1Gi}}", "Burstable"),  # the chart's requests stay
        ("{requests: {cpu: '${A}'}, limits: {cpu: '${B}', memory: 1Gi}}", "Burstable"),
        (
            "{requests: {cpu: '${A}', memory: 1Gi}, limits: {cpu: '${A}', memory: 1Gi}}",
            "Guaranteed",
        ),
        ("{}", "Burstable"),
        ("null", "BestEffort"),
    ],
)
def test_our_containers_keep_the_pods_qos_class(resources, quality):
    own = f"controller:\n  resources: {resources}\n"
    later = installed("controller:\n  resources: {}\n").replace(
        "resources: {}", f"resources: {resources}"
    )
    for container in (*containers(installed(own)), *containers(merged(later))):
        ours = container.get("resources")
        assert (ours is None) == (quality == "BestEffort")
        assert bool(ours and ours["requests"] == ours["limits"]) == (quality == "Guaranteed")


@pytest.mark.parametrize(
    ("controller", "user"),
    [
        ("{image: {runAsUser: 1000680000}}", (1000680000, 82)),
        ("{image: {runAsUser: null, runAsGroup: null}}", (None, None)),
        ("{containerSecurityContext: {runAsNonRoot: true}}", (None, None)),
        ("{containerSecurityContext: {runAsUser: 7, runAsGroup: 8}}", (7, 8)),
        ("{containerSecurityContext: {runAsUser: 0}}", (101, 82)),
        ("", (101, 82)),
    ],
)
def test_our_containers_run_as_the_controllers_user_unless_that_is_root(controller, user):
    for container in containers(installed(f"controller: {controller}")):
        context = container["securityContext"]
        assert (context.get("runAsUser"), context.get("runAsGroup")) == user


def test_the_sidecar_gets_a_token_that_is_mounted_by_hand():
    values = {"serviceAccount": {"automountServiceAccountToken": False}}
    assert "no ServiceAccount token" in helm_values(yaml.dump(values), "--image", IMAGE).stderr
    values["controller"] = {"extraVolumeMounts": [TOKEN]}
    installer, sidecar = containers(merged(installed(yaml.dump(values))))
    assert sidecar["volumeMounts"].count(TOKEN) == 1 and TOKEN not in installer["volumeMounts"]


def test_the_volume_is_in_memory_which_the_cluster_autoscaler_may_evict():
    volume = yaml.safe_load(installed("{}"))["controller"]["extraVolumes"][0]
    assert volume == {"name": "endpointsync", "emptyDir": {"medium": "Memory"}}


@pytest.mark.parametrize(
    "image",
    [
        "endpointsync",
        "localhost:5000/team/end-point_sync:0.3.0_RC",
        "[::1]:5000/endpointsync",
        f"Registry.example.com/endpointsync:1@sha256:{'0a' * 32}",
        "${REGISTRY}/endpointsync:${TAG}",
        "{{ .image }}",
    ],
)
def test_an_image_may_have_a_registry_a_tag_a_digest_or_a_variable(image):
    assert [each["image"] for each in containers(merged("{}", "--image", image))] == [image] * 2


@pytest.mark.parametrize(
    "image",
    [":0.3.0", "/endpointsync:1", "endpointsync:", "https://example.com/a", "a/B", "a b", ""],
)
def test_what_is_no_images_name_is_refused(image):
    result = run("helm-values", "--image", image, text=installed("{}"))
    assert (result.returncode, result.stdout) == (2, "") and "not an image's name" in result.stderr
