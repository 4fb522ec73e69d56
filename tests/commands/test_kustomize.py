"""The Kustomize components find the controller, keep what it has, or fail the build."""

import pytest
import yaml

from tests.commands.kustomize import SKELETON, kustomize, only
from tests.commands.values import containers, installed
from tests.lab import CHART

HTTP, STREAM = (f"include /etc/nginx/lua/cjson/{plane}*.conf;" for plane in ("http", "stream"))
LABELS = {"app.kubernetes.io/name": "ingress-nginx", "app.kubernetes.io/component": "controller"}
PORTS = [{"name": "http", "containerPort": 80}, {"name": "https", "containerPort": 80}]
EVERY = "stream metrics shadow guaranteed chroot host-network plain-sidecar"
STATIC = sorted(CHART.glob("../../deploy/static/**/deploy.yaml")) if CHART else []


def release(name="edge-controller", kind="Deployment", labels=LABELS, data=None, **controller):
    metadata = {"name": name, "labels": labels}
    own = {"name": "controller", "image": "controller", "ports": PORTS, **controller}
    template = {"spec": {"containers": [{"name": "logs", "image": "logs"}, own]}}
    objects = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
        {
            "apiVersion": "apps/v1",
            "kind": kind,
            "metadata": metadata,
            "spec": {"template": template},
        },
    ]
    return yaml.safe_dump_all(objects, explicit_start=True)


def pod_of(objects, kind="Deployment"):
    spec = only(objects, kind)["spec"]["template"]["spec"]
    return {each["name"]: each for each in spec["containers"] + spec["initContainers"]}


@pytest.mark.parametrize("kind", ["Deployment", "DaemonSet"])
def test_any_release_gets_the_sidecar_and_keeps_its_snippets_and_ports(tmp_path, kind):
    data = {"http-snippet": "server {\n  listen 2443;\n}\n", "stream-snippet": "a; # mine"}
    objects = kustomize(tmp_path, release(kind=kind, data=data), EVERY)
    assert [each["metadata"]["name"] for each in objects] == ["edge-controller"] * 2
    assert only(objects, "ConfigMap")["data"] == {
        "http-snippet": f"{data['http-snippet']}\n{HTTP}\n",
        "stream-snippet": f"a; # mine\n{STREAM}\n",
    }
    pod = pod_of(objects, kind)
    assert list(pod) == ["logs", "controller", "endpointsync", "endpointsync-install"]
    assert pod["controller"]["ports"] == PORTS
    assert pod["controller"]["volumeMounts"][0]["mountPath"] == "/chroot/etc/nginx/lua/cjson"
    assert {"name": "ENDPOINTSYNC_MODE", "value": "shadow"} in pod["endpointsync"]["env"]
    guaranteed = "controller: {resources: {requests: null, limits: {cpu: 1, memory: 1Gi}}}"
    for container in containers(installed(guaranteed)):
        assert pod[container["name"]]["resources"] == container["resources"]


def test_each_controller_is_patched_and_nothing_else(tmp_path):
    unrelated = release("other-controller", labels=LABELS | {"app.kubernetes.io/name": "other"})
    tcp = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "edge-tcp", "labels": LABELS},
    }
    unrelated += "---\n" + yaml.dump(tcp)
    objects = kustomize(tmp_path, release() + release("inner-controller") + unrelated)
    untouched = [each for each in objects if "endpointsync" not in str(each)]
    assert len(objects) == 7 and len(untouched) == 3
    assert all(each in untouched for each in yaml.safe_load_all(unrelated))


def test_an_include_is_never_there_twice(tmp_path):
    data = {"http-snippet": f"a;\n  {HTTP}\nb;\n"}
    assert only(kustomize(tmp_path, release(data=data)), "ConfigMap")["data"] == data


def test_a_patch_and_an_image_work_as_in_the_first_release(tmp_path):
    patch = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"http-snippet": f"a;\n{HTTP}"}}
    patch["metadata"] = {"name": "ingress-nginx-controller"}
    images = [{"name": "endpointsync", "newName": "mine", "newTag": "2"}]
    patches = [{"patch": yaml.dump(patch)}]
    objects = kustomize(tmp_path, SKELETON, patches=patches, images=images, namePrefix="a-")
    assert only(objects, "ConfigMap")["data"] == patch["data"]
    assert only(objects, "Deployment")["metadata"]["name"] == "a-ingress-nginx-controller"
    assert [each["image"] for each in pod_of(objects).values()] == [
        "controller",
        "mine:2",
        "mine:2",
    ]


def test_an_annotation_marks_a_controller_with_other_labels(tmp_path):
    base = release(labels={}).replace("  labels: {}", "  annotations: {endpointsync: target}")
    assert "endpointsync" in pod_of(kustomize(tmp_path, base))


@pytest.mark.parametrize(
    ("own", "ours"),
    [({"runAsUser": 1000680000}, 1000680000), (None, None), ({"runAsUser": 0}, 101)],
)
def test_our_containers_run_as_the_controllers_user_unless_that_is_root(tmp_path, own, ours):
    base = release(securityContext=own) if own else release()
    pod = pod_of(kustomize(tmp_path, base))
    for name in ("endpointsync", "endpointsync-install"):
        assert pod[name]["securityContext"].get("runAsUser") == ours


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (release(kind="StatefulSet"), "annotated-endpointsync-target does not match.*DaemonSet"),
        (release("edge"), "annotated-endpointsync-target does not match.*ConfigMap"),
        (release().replace("name: controller", "name: proxy"), "name=controller"),
        (release(data={"http-snippet": f"# {HTTP}"}), "include-is-commented-out"),
    ],
    ids=["no controller", "no configmap", "another container name", "commented out"],
)
def test_the_build_fails_where_the_component_cannot_apply(tmp_path, base, cause):
    with pytest.raises(AssertionError, match=cause):
        kustomize(tmp_path, base)


@pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")
@pytest.mark.parametrize("file", STATIC, ids=lambda file: file.parent.name)
def test_each_static_manifest_gains_our_part_and_loses_nothing(tmp_path, file):
    before = list(yaml.safe_load_all(file.read_text()))
    after = kustomize(tmp_path, file.read_text(), "stream metrics")
    (kind,) = {each["kind"] for each in before} & {"Deployment", "DaemonSet"}
    others = [each for each in before if each["kind"] not in (kind, "ConfigMap")]
    assert len(after) == len(before) and all(each in after for each in others)
    data = only(after, "ConfigMap")["data"]
    assert HTTP in data["http-snippet"]
    for key, value in (only(before, "ConfigMap")["data"] or {}).items():
        assert data[key].startswith(value)
    (controller,) = only(before, kind)["spec"]["template"]["spec"]["containers"]
    pod = pod_of(after, kind)
    assert pod["controller"]["volumeMounts"].pop()["name"] == "endpointsync"
    assert pod["controller"] == controller
    assert pod["endpointsync"]["securityContext"]["runAsUser"] == 101
