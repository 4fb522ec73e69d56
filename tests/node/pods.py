"""Pods as the kubelet reports them, now and over time."""

import json
import socket
import threading

from tests.lab.cluster import path
from tests.node.node import wait


class Pod:
    """One pod at one moment."""

    def __init__(self, body):
        self.body = body
        self.name = body["metadata"]["name"]
        self.namespace = body["metadata"]["namespace"]
        self.version = body["metadata"]["resourceVersion"]
        self.leaving = "deletionTimestamp" in body["metadata"]
        status = body["status"]
        self.address = status.get("podIP")
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        self.ready = conditions.get("Ready") == "True"
        self._statuses = [
            *status.get("initContainerStatuses", ()),
            *status.get("containerStatuses", ()),
        ]
        self.restarts = sum(each["restartCount"] for each in self._statuses)

    def __repr__(self):
        states = ", ".join(f"{each['name']} {self.state(each['name'])}" for each in self._statuses)
        marks = ("ready" if self.ready else "unready") + (", leaving" if self.leaving else "")
        return f"<{self.name}: {marks}, {self.restarts} restarts; {states}>"

    def status(self, container):
        return next((each for each in self._statuses if each["name"] == container), {})

    def container_id(self, container):
        return self.status(container).get("containerID", "").removeprefix("containerd://")

    def state(self, container):
        """`running`, `started` once its startup probe has passed, or the kubelet's reason."""
        status = self.status(container)
        for kind, details in status.get("state", {}).items():
            if kind == "running":
                return "started" if status["started"] else "running"
            return details.get("reason")
        return None

    def exit_code(self, container):
        return self.status(container).get("state", {}).get("terminated", {}).get("exitCode")

    def finished_at(self, container):
        return self.status(container)["state"]["terminated"]["finishedAt"]

    @property
    def images(self):
        """The image of each container, by its name."""
        spec = self.body["spec"]
        return {c["name"]: c["image"] for c in spec.get("initContainers", []) + spec["containers"]}


def list_pods(cluster, namespace):
    return [Pod(body) for body in cluster.items("Pod", namespace)]


class History:
    """Every state of a namespace's pods during a block. Polling would miss a short blip."""

    def __init__(self, cluster, namespace):
        self._cluster, self._namespace = cluster, namespace
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self.moments = []  # after each change, all pods by name
        self.states = {}  # for each pod's name, its states in order

    def __enter__(self):
        target = path("Pod", self._namespace)
        listing = self._cluster.call(target)
        pods = [Pod(body) for body in listing["items"]]
        self.moments.append({pod.name: pod for pod in pods})
        self.states.update({pod.name: [pod] for pod in pods})
        self._connection = self._cluster.connect()
        since = listing["metadata"]["resourceVersion"]
        self._connection.request(
            "GET",
            f"{target}?watch=true&timeoutSeconds=7200&resourceVersion={since}",
            headers={"Authorization": f"Bearer {self._cluster.token}"},
        )
        self._events = self._connection.getresponse()
        self._connection.sock.settimeout(None)
        self._thread.start()
        return self

    def __exit__(self, *_):
        socket.socket.shutdown(self._connection.sock, socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()
        for name, states in self.states.items():
            print(name, *dict.fromkeys(map(repr, states)), sep="\n  ")

    def _follow(self):
        while line := self._events.readline():
            event = json.loads(line)
            pod = Pod(event["object"])
            self.states.setdefault(pod.name, []).append(pod)
            pods = self.moments[-1] | {pod.name: pod}
            if event["type"] == "DELETED":
                del pods[pod.name]
            self.moments.append(pods)

    def catch_up(self):
        """Returns once the history reaches the present."""

        def is_current():
            assert self._thread.is_alive(), "the watch has ended"
            present = {pod.version for pod in list_pods(self._cluster, self._namespace)}
            return present == {pod.version for pod in self.moments[-1].values()}

        wait(is_current)

    def of(self, name):
        self.catch_up()
        return list(self.states[name])

    def fewest_serving(self):
        self.catch_up()
        return min(sum(p.ready and not p.leaving for p in pods.values()) for pods in self.moments)

    def disturbances(self, pods):
        """The states since these in which a pod was unready, leaving or had restarted."""
        found = []
        for pod in pods:
            states = self.of(pod.name)
            start = [each.version for each in states].index(pod.version)
            found += [
                each
                for each in states[start:]
                if not each.ready or each.leaving or each.restarts != pod.restarts
            ]
        return found
