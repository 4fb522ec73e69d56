"""A Helm release of ingress-nginx, in a namespace of the same name."""

import contextlib
import json
import shlex

from tests.smoke import app, wait

SIDECAR, INSTALLER = "endpointsync", "endpointsync-install"


class Release:
    def __init__(self, terminal, name, chart, chart_version, ingress_class):
        self.terminal, self.name, self.ingress_class = terminal, name, ingress_class
        self.chart, self.chart_version = chart, chart_version
        self.controller_name = f"{name}-controller"  # of the Deployment and the Service

    def helm(self, *arguments):
        return self.terminal.shell(shlex.join(["helm", "-n", self.name, *arguments])).stdout

    def install(self, *files):
        """Installs or upgrades it with these values files."""
        flags = [f"--version={self.chart_version}", *(f"--values={file}" for file in files)]
        self.helm("upgrade", "--install", self.name, self.chart, *flags)

    def values(self):
        return json.loads(self.helm("get", "values", self.name, "-o", "json"))

    def pods(self):
        return self.terminal.pods(self.name, f"{self.controller_name}-")

    def await_rollout(self):
        return wait(lambda: self.terminal.rolled_out(self.name, self.controller_name))

    def command(self, pod, *arguments, check=True):
        """Runs one of our commands in the sidecar's container, with `kubectl exec`."""
        return self.terminal.exec(pod, SIDECAR, "endpointsync", *arguments, check=check)

    def document(self, pod, *arguments):
        """What a command prints with --json, or {} if it has nothing to tell."""
        return json.loads(self.command(pod, *arguments, "--json", check=False).stdout or "{}")

    def await_healthy(self, pod, mode="enforce"):
        def is_healthy():
            status = self.document(pod, "status")
            return status.get("healthy") and status["mode"] == mode

        wait(is_healthy)

    @contextlib.contextmanager
    def stuck_controller(self):
        """A controller whose nginx.conf does not load sends nginx no pods, and stays ready.

        The fault is in another host's Ingress, so it covers no request to the application. A fault
        in the ConfigMap would cover every request, and endpointsync would hold new pods back.
        """
        before = {pod: self._failed_reloads(pod) for pod in self.pods()}
        self.terminal.create(app.broken_ingress(self.name, self.ingress_class))
        try:
            wait(lambda: all(self._failed_reloads(pod) > count for pod, count in before.items()))
            yield
        finally:
            self.terminal.kubectl("-n", self.name, "delete", "ingress", "broken")

    def _failed_reloads(self, pod):
        return self.terminal.logs(pod, "controller").count("Unexpected failure reloading")
