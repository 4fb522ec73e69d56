"""A cluster of one real node, and an operator's shell to use it from."""

import os
import shlex
import subprocess

from tests.lab import TOOLS
from tests.lab.assembly import Assembly
from tests.lab.cluster import path
from tests.lab.process import until
from tests.node import CACHE, HOST_IMAGE, PATIENCE, agents, docker
from tests.node.control import ControlPlane
from tests.node.guest import Guest, connect_network
from tests.node.images import Images


def wait(condition):
    return until(condition, PATIENCE, step=0.2)


class Node(Assembly):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.cluster = ControlPlane(directory)
        self.guest = Guest(directory)
        self.images = Images(directory)
        self.home = directory / "home"  # the operator's, and where `shell` starts

    def _start(self):
        connect_network()
        self.callback(self.guest.stop)
        self.guest.start()
        self.push(self.cluster)
        self.cluster.__enter__()
        (self.home / "bin").mkdir(parents=True)
        docker.install(self.home / "bin", self.directory)
        self.images.make_base()
        self.images.make_host()
        self.guest.await_shell()
        self.callback(self._keep_logs)
        agents.start_containerd(self.guest)
        self.images.push(HOST_IMAGE, self.guest)
        agents.start_kubernetes(self.guest, self.cluster)
        wait(self._is_ready)

    def _keep_logs(self):
        (CACHE / "last-run.log").write_text(self.guest.run("tail -n +1 /var/log/*.log"))

    def _is_ready(self):
        conditions = self.cluster.call(path("Node", name="node"))["status"].get("conditions", ())
        return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

    def provide(self, image, context):
        """Builds the image and gives it to the node, unless that has been done."""
        if not self.images.has(image):
            self.images.build(image, context)
            self.images.push(image, self.guest)
        return image

    def shell(self, script, check=True):
        """Runs bash with kubectl, helm and docker. The first command that fails ends it."""
        environment = {
            "PATH": f"{self.home}/bin:{TOOLS}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "KUBECONFIG": str(self.cluster.kubeconfig),
        }
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0 or not check, f"{script}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, check=True):
        return self.shell(shlex.join(["kubectl", *arguments]), check)

    def exec(self, pod, container, *command, check=True):
        where = ["-n", pod.namespace, pod.name, "-c", container]
        return self.kubectl("exec", *where, "--", *command, check=check)

    def logs(self, pod, container):
        return self.kubectl("logs", "-n", pod.namespace, pod.name, "-c", container).stdout

    def first_process(self, pod, container):
        """The guest's id of the container's PID 1."""
        listing = self.guest.run("ctr --namespace k8s.io tasks list").splitlines()
        (line,) = [each for each in listing if each.startswith(pod.container_id(container))]
        return int(line.split()[1])

    def children(self, pid):
        return [int(each) for each in self.guest.run(f"pgrep --parent {pid} || true").split()]

    def cgroup_file(self, pod, container, name):
        """Such as memory.peak."""
        pattern = f"*/{pod.container_id(container)}/{name}"
        return self.guest.run(f"cat $(find /sys/fs/cgroup/kubepods -path '{pattern}') </dev/null")
