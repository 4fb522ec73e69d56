"""A cluster of one real node, and an operator's shell to use it from."""

import os

from tests import smoke
from tests.lab import TOOLS
from tests.lab.assembly import Assembly
from tests.lab.cluster import path
from tests.node import CACHE, COMMIT, NGINX_IMAGE, agents, docker
from tests.node.control import ControlPlane
from tests.node.guest import Guest, connect_network
from tests.node.images import Images
from tests.smoke.terminal import Terminal


def wait(condition):
    return smoke.wait(condition, step=0.2)


class Node(Assembly, Terminal):
    def __init__(self, directory):
        Assembly.__init__(self)
        home = directory / "home"
        programs = f"{home}/bin:{TOOLS}:{os.environ['PATH']}"
        Terminal.__init__(self, home, {"PATH": programs, "HOME": str(home)})
        self.directory = directory
        self.cluster = ControlPlane(directory)
        self.guest = Guest(directory)
        self.images = Images(directory)

    def _start(self):
        connect_network()
        self.callback(self.guest.stop)
        self.guest.start()
        self.push(self.cluster)
        self.cluster.__enter__()
        self.environment["KUBECONFIG"] = str(self.cluster.kubeconfig)
        (self.home / "bin").mkdir(parents=True)
        docker.install(self.home / "bin", self.directory)
        self.images.make_base()
        self.images.make_nginx()
        self.guest.await_shell()
        self.callback(self._keep_logs)
        agents.start_containerd(self.guest)
        self.images.push(NGINX_IMAGE, self.guest)
        agents.start_kubernetes(self.guest, self.cluster)
        wait(self._is_ready)

    def _keep_logs(self):
        (CACHE / "last-run.log").write_text(self.guest.run("tail -n +1 /var/log/*.log"))

    def _is_ready(self):
        conditions = self.cluster.call(path("Node", name="node"))["status"].get("conditions", ())
        return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

    def provide(self, image, context, commit=COMMIT):
        """Builds the image and gives it to the node, unless that has been done."""
        if not self.images.has(image):
            self.images.build(image, context, [f"COMMIT={commit}"])
            self.images.push(image, self.guest)
        return image

    def read(self, target):
        """The guest needs both cores, so the tests poll without starting kubectl."""
        return self.cluster.call(target)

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
