"""An operator's shell, with kubectl, helm and docker for one cluster."""

import json
import shlex
import subprocess

from tests.lab.cluster import path
from tests.smoke import PATIENCE
from tests.smoke.pod import Pod


class Terminal:
    def __init__(self, home, environment):
        self.home, self.environment = home, environment

    def shell(self, script, check=True, feed=""):
        """Runs bash in the home directory. The first command that fails ends it."""
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.home,
            env=self.environment,
            input=feed,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0 or not check, f"{script}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, **options):
        return self.shell(shlex.join(["kubectl", *arguments]), **options)

    def create(self, *bodies):
        self.kubectl("create", "-f", "-", feed="\n".join(map(json.dumps, bodies)))

    def read(self, target):
        """Returns what the API server has at that path."""
        return json.loads(self.kubectl("get", "--raw", target).stdout)

    def deployment(self, namespace, name):
        return self.read(path("Deployment", namespace, name, "apps/v1"))

    def pods(self, namespace, prefix=""):
        pods = map(Pod, self.read(path("Pod", namespace))["items"])
        return [pod for pod in pods if pod.name.startswith(prefix)]

    def rolled_out(self, namespace, name):
        """Returns a Deployment's pods if all are current and ready, and the old ones are gone."""
        deployment, pods = self.deployment(namespace, name), self.pods(namespace, f"{name}-")
        status, wanted = deployment["status"], deployment["spec"]["replicas"]
        if status.get("observedGeneration") != deployment["metadata"]["generation"]:
            return None
        if not status.get("updatedReplicas") == status.get("replicas") == len(pods) == wanted:
            return None
        return pods if all(pod.ready and not pod.leaving for pod in pods) else None

    def exec(self, pod, container, *command, check=True):
        where = ["-n", pod.namespace, pod.name, "-c", container]
        return self.kubectl("exec", *where, "--", *command, check=check)

    def logs(self, pod, container):
        return self.kubectl("logs", "-n", pod.namespace, pod.name, "-c", container).stdout
