"""The application: a blue and a green Deployment, of which one Service selects one."""

from tests.lab.apps import ingress_body
from tests.lab.cluster import path
from tests.node import HOST_IMAGE, PATIENCE
from tests.node.node import wait
from tests.node.pods import list_pods
from tests.node.traffic import HOST

NAMESPACE = "shop"
_OTHER = {"blue": "green", "green": "blue"}
_NGINX_CONF = """
daemon off; pid /tmp/nginx.pid; events {}
http { access_log off; server { listen 8080; return 200 $hostname; } }
"""


def _deployment(colour):
    container = {
        "name": "web",
        "image": HOST_IMAGE,
        "args": ["sh", "-c", 'echo "$CONF" >/tmp/conf && exec /usr/sbin/nginx -c /tmp/conf'],
        "env": [{"name": "CONF", "value": _NGINX_CONF}],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 3, "timeoutSeconds": 30},
        "lifecycle": {"preStop": {"sleep": {"seconds": 15}}},
    }
    labels = {"colour": colour}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": NAMESPACE, "name": colour},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


class App:
    def __init__(self, node):
        self.node, self.cluster = node, node.cluster

    def create(self):
        self.cluster.namespace(NAMESPACE)
        for colour in _OTHER:
            self.cluster.create(_deployment(colour))
        ports = [{"name": "http", "port": 80, "targetPort": 8080}]
        spec = {"selector": {"colour": "blue"}, "ports": ports}
        metadata = {"namespace": NAMESPACE, "name": "web"}
        self.cluster.create({"kind": "Service", "metadata": metadata, "spec": spec})
        ingress = ingress_body(NAMESPACE, "web", HOST, "web", 80)
        ingress["spec"]["ingressClassName"] = "nginx"
        self.cluster.create(ingress)
        self._await_pods()

    @property
    def colour(self):
        return self.cluster.call(path("Service", NAMESPACE, "web"))["spec"]["selector"]["colour"]

    def pod(self):
        """The one that the Service selects."""
        prefix = f"{self.colour}-"
        (pod,) = [p for p in list_pods(self.cluster, NAMESPACE) if p.name.startswith(prefix)]
        return pod

    def switch(self):
        """Selects the other colour, and returns it. The old pod goes on answering."""
        colour = _OTHER[self.colour]
        self.cluster.patch("Service", NAMESPACE, "web", {"spec": {"selector": {"colour": colour}}})
        return colour

    def roll(self):
        """Replaces the selected pod, and returns when the old one is gone."""
        rollout = f"kubectl -n {NAMESPACE} rollout"
        self.node.shell(f"{rollout} restart deployment/{self.colour}")
        self.node.shell(f"{rollout} status deployment/{self.colour} --timeout={PATIENCE}s")
        self._await_pods()

    def _await_pods(self):
        wait(lambda: [pod.ready for pod in list_pods(self.cluster, NAMESPACE)] == [True, True])
