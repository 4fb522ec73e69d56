"""Services and pods as their operators change them, and the truth about those pods."""

import itertools
import math
import time

from tests.lab.apps import DRAINING, READY, STOPPING, UNREADY, slice_body

_CONDITIONS = {"ready": READY, "unready": UNREADY, "draining": DRAINING, "stopping": STOPPING}
_MOST_PODS = 4


class Pod:
    def __init__(self, app, uid, address, heir_of):
        self.app, self.uid, self.address = app, uid, address
        self.state = "ready"  # one of _CONDITIONS, or "gone" from the slice
        self.heir_of = heir_of  # the backends of the earlier pods that have had its address
        self.born = 0  # the version of the first slice that has it
        self.stopped_at = math.inf  # when it stopped serving
        self.overtook = None  # the writes of rules that the sidecar lacked when it heard of this

    @property
    def serves(self):
        return self.state in ("ready", "draining")

    def turn(self, state):
        self.state = state
        self.stopped_at = math.inf if self.serves else min(self.stopped_at, time.monotonic())


class App:
    def __init__(self, apps, namespace, name):
        self._apps, self.namespace, self.name = apps, namespace, name
        self.backend = f"{namespace}-{name}-80"
        self.pods, self.port, self.spec = [], 8080, None
        self.ready = frozenset()  # the peers that the controller would list now
        self.slice_key = "endpointslices", namespace, f"{name}-1"
        self.version = 0  # of its slice
        self.last_ready, self.last_serving = {}, {}  # the last version with such a pod, by address
        self.create_service()
        self.start_pod()

    def _write_service(self, deleted=False):
        metadata = {"namespace": self.namespace, "name": self.name}
        self._apps.write("services", {"metadata": metadata, "spec": self.spec}, deleted)
        self._apps.on_service(self)

    def _write_slice(self, deleted=False):
        if not self.spec:
            return
        endpoints = [
            {
                "addresses": [p.address],
                "conditions": _CONDITIONS[p.state],
                "targetRef": {"uid": p.uid},
            }
            for p in self.pods
        ]
        ports = [{"name": "http", "port": self.port}]
        raw = slice_body(self.namespace, self.name, self.slice_key[2], endpoints, ports)
        self.version = self._apps.write("endpointslices", raw, deleted)
        ready = [pod.address for pod in self.pods if pod.state == "ready" and not deleted]
        self.ready = frozenset(f"{address}:{self.port}" for address in ready)
        self.last_ready |= dict.fromkeys(ready, self.version)
        for pod in self.pods:
            pod.born = pod.born or self.version
            if pod.serves:
                self.last_serving[pod.address] = self.version

    def _change(self, states, new):
        if pods := [pod for pod in self.pods if pod.state in states]:
            pod = self._apps.random.choice(pods)
            pod.turn(new)
            if new == "gone":
                self.pods.remove(pod)
                self._apps.free.append(pod.address)
            self._write_slice()
            return f"{pod.address} is {new}"
        return None

    # The steps. Each returns what it has done, or a false value if it has done nothing.

    def start_pod(self):
        if len(self.pods) < _MOST_PODS:
            self.pods.append(self._apps.new_pod(self))
            self._write_slice()
            return self.pods[-1].address
        return None

    def terminate_pod(self):
        state = self._apps.random.choice(("draining", "stopping"))
        return self._change(("ready", "unready"), state)

    def exit_pod(self):
        return self._change(("draining", "stopping"), "gone")

    def fail_probe(self):
        return self._change(("ready",), "unready")

    def pass_probe(self):
        return self._change(("unready",), "ready")

    def select_other_pods(self):
        for pod in self.pods:
            pod.turn("gone")
        self.pods = []
        return self.start_pod()

    def move_port(self):
        if self.spec:
            self.port += 1
            self.spec = self.spec | {"ports": self._ports()}
            self._write_service()
            self._write_slice()
        return self.spec and self.port

    def delete_service(self):
        if self.spec:
            self._write_service(deleted=True)
            self._write_slice(deleted=True)
            self.spec = None
            return True
        return None

    def create_service(self):
        if not self.spec:
            address = f"198.19.0.{next(self._apps.numbers) % 250}"
            self.spec = {"clusterIP": address, "ports": self._ports()}
            self._write_service()
            self._write_slice()
            return address
        return None

    def _ports(self):
        return [{"name": "http", "port": 80, "targetPort": self.port}]


STEPS = {
    App.start_pod: 22,
    App.terminate_pod: 14,
    App.exit_pod: 18,
    App.fail_probe: 5,
    App.pass_probe: 8,
    App.select_other_pods: 4,
    App.move_port: 1,
    App.delete_service: 1,
    App.create_service: 8,
}


class Apps:
    """`write` is the API server's. `on_service` is given each App whose Service has changed."""

    def __init__(self, write, random, has_canary):
        self.write, self.random, self.numbers = write, random, itertools.count(1)
        self.free, self.pod_at, self._owners = [], {}, set()
        self.on_service = lambda app: None
        names = [("shop", "web"), ("shop", "cart"), ("bank", "web")]
        self.changing = [App(self, *each) for each in names + [("shop", "next")] * has_canary]
        self.by_backend = {e.backend: e for e in (*self.changing, App(self, "shop", "still"))}

    def new_pod(self, app):
        number = next(self.numbers)
        is_reused = self.free and self.random.random() < 0.5
        address = self.free.pop() if is_reused else f"198.18.{number // 250}.{number % 250 + 1}"
        earlier = {each.backend for each, owned in self._owners if owned == address}
        pod = Pod(app, f"pod-{number}", address, earlier)
        self.pod_at[address] = pod
        self._owners.add((app, address))
        return pod

    def pod_of(self, peer):
        """The last pod that has had this peer's address."""
        return self.pod_at[peer.partition(":")[0]]
