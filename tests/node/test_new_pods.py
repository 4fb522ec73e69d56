"""Single ingress pods that start in a bad place, or are deleted."""

import contextlib
import socket
import uuid

import pytest

from tests.lab.cluster import path
from tests.node import CONTROL_ADDRESS
from tests.node.checks import assert_controllers_move_traffic
from tests.node.node import wait
from tests.node.release import NAMESPACE, container, set_variable
from tests.smoke.release import INSTALLER, SIDECAR

_KILLED = 137  # the exit code of a container that outlived the grace period
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class ThirdPod(contextlib.AbstractContextManager):
    """A pod from the Deployment's template. It joins the Service, and nothing replaces it."""

    def __init__(self, release):
        self.release, self.name = release, f"third-{uuid.uuid4().hex[:5]}"
        template = release.node.deployment(NAMESPACE, release.controller_name)["spec"]["template"]
        self._metadata = template["metadata"] | {"namespace": NAMESPACE, "name": self.name}
        self.spec = template["spec"]
        self.sidecar = container(self.spec["initContainers"], SIDECAR)

    def __exit__(self, *_):
        self.delete()

    def now(self):
        return next((pod for pod in self.release.pods() if pod.name == self.name), None)

    def create(self):
        self.release.cluster.create({"kind": "Pod", "metadata": self._metadata, "spec": self.spec})

    def start(self):
        """Returns the pod once it is ready, which it must be without a restart."""
        self.create()
        pod = wait(lambda: (pod := self.now()) and (pod.ready or pod.restarts) and pod)
        assert pod.ready and not pod.restarts, pod
        return pod

    def delete(self):
        self.release.cluster.send(path("Pod", NAMESPACE, self.name), method="DELETE")
        wait(lambda: not self.now())


@pytest.fixture
def third(release, enforcing):
    with ThirdPod(release) as third:
        yield third


def test_a_pod_serves_although_its_sidecar_cannot_reach_the_api_server(
    release, app, third, history, traffic
):
    with socket.create_server((CONTROL_ADDRESS, 0)) as silent:
        set_variable(third.sidecar, "KUBERNETES_SERVICE_HOST", CONTROL_ADDRESS)
        set_variable(third.sidecar, "KUBERNETES_SERVICE_PORT", str(silent.getsockname()[1]))
        pod = third.start()
        assert_controllers_move_traffic([pod], app)
        silent.settimeout(1)
        connection, (caller, _) = wait(silent.accept)
        with connection:
            assert caller == pod.address
            assert not wait(lambda: release.document(pod, "status"))["healthy"]
    assert history.disturbances([pod]) == []
    assert traffic.failures() == []


def test_a_pod_serves_although_its_sidecar_lacks_permissions(release, app, third, history, traffic):
    cluster = release.cluster
    token = cluster.account_token(NAMESPACE, "default")
    files = {"token": token, "ca.crt": cluster.ca.read_text(), "namespace": NAMESPACE}
    metadata = {"namespace": NAMESPACE, "name": third.name}
    cluster.create({"kind": "Secret", "metadata": metadata, "stringData": files})
    third.spec["volumes"].append({"name": "powerless", "secret": {"secretName": third.name}})
    third.sidecar["volumeMounts"].append({"name": "powerless", "mountPath": _ACCOUNT})
    pod = third.start()
    assert_controllers_move_traffic([pod], app)
    wait(lambda: "403" in release.document(pod, "status").get("problem", ""))
    assert history.disturbances([pod]) == []
    assert traffic.failures() == []


def test_doctor_fits_beside_the_sidecar_in_80_mib(node, release, third, history, traffic):
    third.sidecar["resources"] = {"limits": {"memory": "80Mi"}}
    pod = third.start()
    assert node.cgroup_file(pod, SIDECAR, "memory.max") == str(80 << 20)
    release.await_healthy(pod)
    report = release.document(pod, "doctor")
    print("peak bytes:", node.cgroup_file(pod, SIDECAR, "memory.peak"), report)
    assert report.get("checks")
    assert "oom_kill 0" in node.cgroup_file(pod, SIDECAR, "memory.events").splitlines()
    release.await_healthy(pod)
    assert history.disturbances([pod]) == []
    assert traffic.failures() == []


@pytest.mark.parametrize("starting", [INSTALLER, SIDECAR])
def test_a_pod_deleted_as_it_starts_ends_without_being_killed(third, history, starting):
    third.create()
    wait(lambda: third.now().container_id(starting))
    third.delete()
    states = history.of(third.name)
    assert states[-1].exit_code(starting) is not None
    assert _KILLED not in {pod.exit_code(name) for pod in states for name in (INSTALLER, SIDECAR)}


def test_a_deleted_replica_ends_cleanly_and_is_replaced(release, enforcing, history, traffic):
    deleted, kept = enforcing
    release.node.kubectl("delete", "pod", "-n", NAMESPACE, deleted.name)
    release.await_rollout()
    last = history.of(deleted.name)[-1]
    assert last.exit_code(SIDECAR) == 0
    assert last.finished_at("controller") <= last.finished_at(SIDECAR)
    assert history.disturbances([kept]) == []
    assert traffic.failures() == []
