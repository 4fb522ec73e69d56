"""The Helm release of the ingress controller, with two replicas."""

import json

import yaml

from tests.lab import UPSTREAM
from tests.lab.cluster import path
from tests.node import HOST_IMAGE
from tests.node.hosts import NAME, NAMESPACE
from tests.node.node import wait
from tests.node.pods import list_pods
from tests.node.traffic import TCP_PORT

REPLICAS = 2
SIDECAR, INSTALLER = "endpointsync", "endpointsync-install"
# Helm takes a directory of this name before it looks for a repository.
CHART_NAME = "ingress-nginx/ingress-nginx"
HELM = f"helm -n {NAMESPACE}"


def stock_values():
    """What the operator had before endpointsync."""
    repository, _, tag = HOST_IMAGE.rpartition(":")
    controller = {
        "replicaCount": REPLICAS,
        "image": {"repository": repository, "tag": tag, "digest": ""},
        "config": {"worker-processes": "1", "disable-access-log": "true"},
        "service": {"type": "ClusterIP"},
        # Without it, stock nginx stops before kube-proxy has dropped the pod.
        "extraArgs": {"shutdown-grace-period": "15"},
        # The emulated processor is slow. The sidecar's own probe is left as it comes.
        # The controller passes as soon as it has posted, before nginx has reloaded or polled.
        "readinessProbe": {
            "timeoutSeconds": 30,
            "initialDelaySeconds": 1,
            "periodSeconds": 3,
            "successThreshold": 4,
        },
        "livenessProbe": {"timeoutSeconds": 30, "initialDelaySeconds": 120},
        # The prepared directory has neither.
        "admissionWebhooks": {"enabled": False},
        "enableMimalloc": False,
    }
    return {"controller": controller} | (
        {"tcp": {str(TCP_PORT): "shop/web:80"}} if UPSTREAM else {}
    )


def container(containers, name):
    (found,) = [each for each in containers if each["name"] == name]
    return found


def set_variable(container, name, value):
    others = [each for each in container.get("env", ()) if each["name"] != name]
    container["env"] = [*others, {"name": name, "value": value}]


def set_image(values, image):
    for name in (INSTALLER, SIDECAR):
        container(values["controller"]["extraInitContainers"], name)["image"] = image


class Release:
    def __init__(self, node, host):
        self.node, self.cluster, self.host = node, node.cluster, host

    def create(self):
        self.cluster.namespace(NAMESPACE)
        self.host.copy_chart(self.node.home / CHART_NAME)
        self.roll_out(stock_values())

    @property
    def chart_version(self):
        return yaml.safe_load((self.node.home / CHART_NAME / "Chart.yaml").read_text())["version"]

    @property
    def address(self):
        """The Service's."""
        return self.cluster.call(path("Service", NAMESPACE, NAME))["spec"]["clusterIP"]

    def deployment(self):
        return self.cluster.call(path("Deployment", NAMESPACE, NAME, "apps/v1"))

    def pods(self):
        return list_pods(self.cluster, NAMESPACE)

    def values(self):
        return json.loads(self.node.shell(f"{HELM} get values ingress-nginx -o json").stdout)

    def with_sidecar(self, image, *flags):
        """The stock values, after that image's `helm-values`."""
        arguments = ["helm-values", "-", "--image", image, *flags]
        stock = yaml.safe_dump(stock_values())
        done = self.node.images.run(image, arguments, input=stock, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return yaml.safe_load(done.stdout)

    def upgrade(self, values):
        (self.node.home / "values.yaml").write_text(yaml.safe_dump(values))
        self.node.shell(f"{HELM} upgrade --install ingress-nginx {CHART_NAME} -f values.yaml")

    def roll_out(self, values):
        self.upgrade(values)
        return self.await_rollout()

    def await_rollout(self):
        """Returns the pods, once they are all current and ready and the old ones are gone."""

        def finished():
            deployment, pods = self.deployment(), self.pods()
            status = deployment["status"]
            if status.get("observedGeneration") != deployment["metadata"]["generation"]:
                return None
            if not status.get("updatedReplicas") == status.get("replicas") == len(pods) == REPLICAS:
                return None
            return pods if all(pod.ready and not pod.leaving for pod in pods) else None

        return wait(finished)

    def command(self, pod, *arguments, check=True):
        """Runs one of our commands in the sidecar's container, with `kubectl exec`."""
        return self.node.exec(pod, SIDECAR, "endpointsync", *arguments, check=check)

    def document(self, pod, *arguments):
        """What a command prints with --json, or {} if it has nothing to tell."""
        return json.loads(self.command(pod, *arguments, "--json", check=False).stdout or "{}")

    def await_healthy(self, pod, mode="enforce"):
        def is_healthy():
            status = self.document(pod, "status")
            return status.get("healthy") and status["mode"] == mode

        wait(is_healthy)
