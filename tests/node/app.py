"""The application: a blue and a green Deployment, of which one Service selects one."""

from tests.lab.cluster import path
from tests.node import NGINX_IMAGE
from tests.smoke import app

NAMESPACE = "shop"
_OTHER = {"blue": "green", "green": "blue"}


class App:
    def __init__(self, node):
        self.node, self.cluster = node, node.cluster

    def create(self):
        self.cluster.namespace(NAMESPACE)
        deployments = [app.deployment(NAMESPACE, colour, NGINX_IMAGE) for colour in _OTHER]
        self.node.create(
            *deployments, app.service(NAMESPACE, "blue"), app.ingress(NAMESPACE, "nginx")
        )
        for colour in _OTHER:
            app.await_pods(self.node, NAMESPACE, colour)

    @property
    def colour(self):
        return self.cluster.call(path("Service", NAMESPACE, "web"))["spec"]["selector"]["colour"]

    def pod(self):
        """The one that the Service selects."""
        (pod,) = self.node.pods(NAMESPACE, f"{self.colour}-")
        return pod

    def switch(self):
        """Selects the other colour, and returns it. The old pod goes on answering."""
        colour = _OTHER[self.colour]
        self.cluster.patch("Service", NAMESPACE, "web", {"spec": {"selector": {"colour": colour}}})
        return colour

    def roll(self):
        """Replaces the selected pod, and returns when the old one is gone."""
        app.roll(self.node, NAMESPACE, self.colour)
