"""The states of pods over time."""

import json
import socket
import threading

from tests.lab.cluster import path
from tests.node.node import wait
from tests.smoke.pod import Pod


class History:
    """Every state of a namespace's pods during a block. Polling would miss a short blip."""

    def __init__(self, node, namespace):
        self._node, self._cluster, self._namespace = node, node.cluster, namespace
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
            present = {pod.version for pod in self._node.pods(self._namespace)}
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
