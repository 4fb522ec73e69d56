"""The Helm release of the ingress controller, with two replicas."""

import contextlib
import shutil

import yaml

from tests.lab import CHART, ROOT, UPSTREAM
from tests.lab.cluster import path
from tests.node import HERE, NGINX_IMAGE
from tests.node.standin_controller import StandinController
from tests.node.traffic import TCP_PORT
from tests.smoke import recipes
from tests.smoke.release import INSTALLER, SIDECAR, Release

NAMESPACE = "ingress-nginx"  # and the release's name
REPLICAS = 2


def stock_values():
    """What the operator had before endpointsync."""
    repository, _, tag = NGINX_IMAGE.rpartition(":")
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


class NodeRelease(Release):
    """It has the names that the documentation uses, so the recipes run as they are written."""

    def __init__(self, node, *charts):
        # Helm takes a directory of the chart's name before it looks for a repository.
        directory = node.home / recipes.CHART
        for each in charts:
            shutil.copytree(each, directory, dirs_exist_ok=True)
        version = yaml.safe_load((directory / "Chart.yaml").read_text())["version"]
        super().__init__(node, NAMESPACE, recipes.CHART, version, ingress_class="nginx")
        self.node, self.cluster = node, node.cluster

    @property
    def address(self):
        """The Service's."""
        return self.node.read(path("Service", NAMESPACE, self.controller_name))["spec"]["clusterIP"]

    def pods(self):
        """With any that a test has made beside the Deployment's."""
        return self.node.pods(NAMESPACE)

    def with_sidecar(self, image, *flags):
        """The stock values, after that image's `helm-values`."""
        arguments = ["helm-values", "-", "--image", image, *flags]
        stock = yaml.safe_dump(stock_values())
        done = self.node.images.run(image, arguments, input=stock, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return yaml.safe_load(done.stdout)

    def upgrade(self, values):
        (self.node.home / "values.yaml").write_text(yaml.safe_dump(values))
        self.install("values.yaml")

    def roll_out(self, values):
        self.upgrade(values)
        return self.await_rollout()


class StandinRelease(NodeRelease):
    def __init__(self, node, controller):
        super().__init__(node, HERE / "standin", ROOT / "tests/lab/standin")
        self._controller = controller

    def stuck_controller(self):
        return self._controller.posting


@contextlib.contextmanager
def stock_release(node):
    """Installs the real chart if the lab has it, or else the stand-in."""
    with contextlib.ExitStack() as stack:
        if UPSTREAM:
            release = NodeRelease(node, CHART)
        else:
            release = StandinRelease(node, stack.enter_context(StandinController(node, NAMESPACE)))
        node.cluster.namespace(NAMESPACE)
        release.roll_out(stock_values())
        yield release
