"""The files in manifests/wait, with a preStop hook that the kubelet runs."""

import json

import pytest
import yaml

from tests.lab import ROOT, UPSTREAM, web
from tests.node import NGINX_IMAGE
from tests.node.checks import end_pending_changes
from tests.node.history import History
from tests.node.node import wait
from tests.node.release import NAMESPACE, REPLICAS, set_variable
from tests.smoke.app import NGINX_CONF

EXAMPLE = "example"  # its namespace
_PORT = 10271
# The image has no curl. This one leaves the response where the pod's status will show it.
_CURL = r"""#!/bin/bash
[[ ${!#} =~ ^http://([^:]+):([0-9]+)(/.*) ]] || exit 3
exec 3<>"/dev/tcp/${BASH_REMATCH[1]}/${BASH_REMATCH[2]}" || exit 7
printf 'GET %s HTTP/1.0\r\n\r\n' "${BASH_REMATCH[3]}" >&3
cat <&3 >/dev/termination-log
grep -q '^HTTP/1.. 200' /dev/termination-log
"""


def _load(name, namespace):
    objects = list(yaml.safe_load_all((ROOT / f"manifests/wait/{name}.yaml").read_text()))
    for each in objects:
        each["metadata"]["namespace"] = namespace
    return objects


def _example(service_address):
    """As shipped, but for the image, and an address in place of the Service's name."""
    deployment, *rest = _load("example", EXAMPLE)
    spec = deployment["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    container["image"] = NGINX_IMAGE
    container["args"] = ["nginx", "-e", "stderr", "-c", "/tools/nginx.conf"]
    container["readinessProbe"] |= {"periodSeconds": 3, "timeoutSeconds": 30}
    container["volumeMounts"] = [{"name": "tools", "mountPath": "/tools"}]
    spec["volumes"] = [{"name": "tools", "configMap": {"name": "tools", "defaultMode": 0o755}}]
    set_variable(container, "PATH", "/tools:/usr/bin:/usr/sbin")
    set_variable(container, "WAIT_URL", f"http://{service_address}:{_PORT}/wait")
    tools = {"kind": "ConfigMap", "metadata": {"namespace": EXAMPLE, "name": "tools"}}
    return [tools | {"data": {"curl": _CURL, "nginx.conf": NGINX_CONF}}, deployment, *rest]


@pytest.fixture
def service_address(node, release, image):
    """Of the shipped Service, before replicas whose port is open. This node enforces no policy."""
    for pod in release.roll_out(release.with_sidecar(image, "--mode", "enforce", "--metrics")):
        release.await_healthy(pod)
    (service,) = _load("service", NAMESPACE)
    if not UPSTREAM:  # the stand-in chart has only this label
        service["spec"]["selector"] = {"app.kubernetes.io/component": "controller"}
    yield node.cluster.create(service)["spec"]["clusterIP"]
    node.cluster.delete("Service", NAMESPACE, service["metadata"]["name"])


@pytest.fixture
def example_pods(node, service_address):
    def both_ready():
        pods = node.pods(EXAMPLE)
        return pods if [pod.ready for pod in pods] == [True, True] else None

    node.cluster.namespace(EXAMPLE)
    try:
        for each in _example(service_address):
            node.cluster.create(each)
        yield wait(both_ready)
    finally:
        node.kubectl("delete", "ingress,service,deployment", "hello", "-n", EXAMPLE, check=False)
        wait(lambda: not node.pods(EXAMPLE))


def test_a_hook_hears_from_every_replica_while_the_controller_is_stuck(
    node, release, app, service_address, example_pods
):
    leaving = example_pods[0]
    is_in = f"/wait?address={leaving.address}&state=in&replicas=all&timeout=10"

    def is_in_everywhere():
        response = web.request(_PORT, is_in, host=service_address)
        return response.status == 200 and response.json["replicas"] == REPLICAS

    wait(is_in_everywhere)
    # While the new Ingress is pending, a terminating pod stays in full use and is never `out`.
    end_pending_changes(release, release.pods(), app)

    with release.stuck_controller(), History(node, EXAMPLE) as history:
        node.kubectl("delete", "pod", "-n", EXAMPLE, leaving.name)
        ended = history.of(leaving.name)[-1].status("web")["state"]["terminated"]
    head, _, body = ended["message"].partition("\r\n\r\n")
    assert head.split()[1] == "200", ended
    answer = json.loads(body)
    assert (answer["address"], answer["state"]) == (leaving.address, "out")
    assert (answer["replicas"], answer["remaining_traffic"]) == (REPLICAS, ["last-resort"])
    assert ended["exitCode"] == 0
