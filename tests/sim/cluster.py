"""Applications as their operators change them, and the truth about their pods."""

import itertools

from endpointsync.model.objects import Kind
from tests.lab.apps import DRAINING, READY, STOPPING, UNREADY, ingress_body, slice_body

_CONDITIONS = {"ready": READY, "unready": UNREADY, "draining": DRAINING, "stopping": STOPPING}
_MOST_PODS = 5


class Pod:
    def __init__(self, app, uid, address):
        self.app, self.uid, self.address, self.state = app, uid, address, "ready"
        self.rule = app.rule  # no request may reach it under an earlier one
        self.born = 0  # a version of its slice

    @property
    def serves(self):
        return self.state in ("ready", "draining")


class App:
    def __init__(self, cluster, namespace, name):
        self.cluster, self.namespace, self.name = cluster, namespace, name
        self.backend = f"{namespace}-{name}-80"
        self.pods, self.port, self.spec = [], 8080, None
        self.is_routed, self.timeout = True, 60
        self.rule = 0  # grows with each change of the Ingress that guards it
        self.rule_versions = [0]
        self.versions = {}  # the last that was written, by kind
        self.last_ready = {}  # the last version of its slice with a ready pod, by address
        self.create_service()
        self.start_pod()
        self._write_ingress()

    def ready_peers(self):
        pods = self.pods if self.spec else ()
        return {f"{pod.address}:{self.port}" for pod in pods if pod.state == "ready"}

    def _write(self, kind, raw, deleted=False):
        self.versions[kind] = self.cluster.write(kind, raw, deleted)
        return self.versions[kind]

    def _write_service(self, deleted=False):
        metadata = {"namespace": self.namespace, "name": self.name}
        self._write(Kind.SERVICE, {"metadata": metadata, "spec": self.spec}, deleted)

    def _write_slice(self, deleted=False):
        endpoints = [
            {
                "addresses": [p.address],
                "conditions": _CONDITIONS[p.state],
                "targetRef": {"uid": p.uid},
            }
            for p in self.pods
        ]
        ports = [{"name": "http", "port": self.port}]
        if self.spec:
            raw = slice_body(self.namespace, self.name, f"{self.name}-1", endpoints, ports)
            version = self._write(Kind.SLICE, raw, deleted)
            for pod in self.pods:
                pod.born = pod.born or version
                if pod.state == "ready":
                    self.last_ready[pod.address] = version

    def _write_ingress(self):
        notes = {"auth-realm": self.rule, "proxy-read-timeout": self.timeout}
        host = f"{self.name}.{self.namespace}.test"
        raw = ingress_body(self.namespace, self.name, host, self.name, 80, notes)
        return self._write(Kind.INGRESS, raw, deleted=not self.is_routed)

    def _change(self, states, new):
        if pods := [pod for pod in self.pods if pod.state in states]:
            pod = self.cluster.random.choice(pods)
            pod.state = new
            if new == "exited":
                self.pods.remove(pod)
                self.cluster.free.append(pod.address)
            self._write_slice()
            return pod.address
        return None

    # The steps. Each returns a false value if it has done nothing.

    def start_pod(self):
        if len(self.pods) < _MOST_PODS:
            self.pods.append(self.cluster.new_pod(self))
            self._write_slice()
            return self.pods[-1].address
        return None

    def terminate_pod(self):
        return self._change(
            ("ready", "unready"), self.cluster.random.choice(("draining", "stopping"))
        )

    def exit_pod(self):
        return self._change(("draining", "stopping"), "exited")

    def fail_probe(self):
        return self._change(("ready",), "unready")

    def pass_probe(self):
        return self._change(("unready",), "ready")

    def select_other_pods(self):
        self.pods = []
        return self.start_pod()

    def guard(self):
        self.rule += 1
        self.is_routed = True
        self.rule_versions.append(self._write_ingress())
        return self.rule

    def delete_ingress(self):
        if self.is_routed:
            self.rule += 1
            self.is_routed = False
            self.rule_versions.append(self._write_ingress())
            return self.rule
        return None

    def set_timeout(self):
        self.timeout += 1
        return self.is_routed and self._write_ingress()

    def move_port(self):
        if self.spec:
            self.port += 1
            self.spec = self.spec | {
                "ports": [{"name": "http", "port": 80, "targetPort": self.port}]
            }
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
            ports = [{"name": "http", "port": 80, "targetPort": self.port}]
            self.spec = {"clusterIP": f"198.19.0.{next(self.cluster.numbers)}", "ports": ports}
            self._write_service()
            self._write_slice()
            return True
        return None


_STEPS = {
    App.start_pod: 20,
    App.terminate_pod: 14,
    App.exit_pod: 16,
    App.fail_probe: 5,
    App.pass_probe: 8,
    App.select_other_pods: 2,
    App.guard: 6,
    App.delete_ingress: 1,
    App.set_timeout: 3,
    App.move_port: 1,
    App.delete_service: 1,
    App.create_service: 6,
}


class Cluster:
    def __init__(self, server, random):
        self.random, self.numbers, self._server = random, itertools.count(1), server
        self.free, self.pod_at, self.on_change = [], {}, lambda: None
        self.apps = [App(self, "shop", "web"), App(self, "shop", "cart"), App(self, "bank", "web")]
        self.bystander = App(self, "shop", "still")

    def write(self, kind, raw, deleted):
        self.on_change()
        return self._server.write(kind, raw, deleted)

    def new_pod(self, app):
        number = next(self.numbers)
        is_reused = self.free and self.random.random() < 0.5
        address = self.free.pop() if is_reused else f"198.18.{number // 250}.{number % 250 + 1}"
        self.pod_at[address] = pod = Pod(app, f"pod-{number}", address)
        return pod

    def step(self):
        """Changes one application. Returns it, the step's name and its result."""
        while True:
            (step,) = self.random.choices(list(_STEPS), list(_STEPS.values()))
            if result := step(app := self.random.choice(self.apps)):
                return app, step.__name__, result
