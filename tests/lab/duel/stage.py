"""One application as its operator changes it, with real Pods for the EndpointSlice controller.

It also keeps the truth that the judge needs: which pod had an address, and when it was withdrawn.
"""

import math
import sched
import time
from typing import NamedTuple

from tests.lab.apps import PREFIX, ingress_body
from tests.lab.cluster import path

NAMESPACE = "shop"
EARLY_SECONDS = 0.5  # by which a pod without a readiness probe is ready before it listens


class Death(NamedTuple):
    """A time in which a pod was dead, and Kubernetes did not know."""

    start: float
    end: float
    silent: bool
    alone: bool  # its Service had no other pod


class Pod:
    def __init__(self, name, address, label):
        self.name, self.address, self.label = name, address, label
        self.born_at, self.listens_at = time.monotonic(), math.inf
        self.terminating_at, self.exited_at = math.inf, math.inf
        self.disowned_at = math.inf  # when a new Service took the name of the one that it was in
        self.withdrawals = []  # [from, until, Service]: the operator wants no request to reach it

    @property
    def terminating(self):
        return self.terminating_at < math.inf

    @property
    def exited(self):
        return self.exited_at < math.inf

    def withdraw(self, service=""):
        """From all Services, or from one."""
        if not self.terminating:
            self.withdrawals.append([time.monotonic(), math.inf, service])

    def offer(self):
        for withdrawal in self.withdrawals:
            withdrawal[1] = min(withdrawal[1], time.monotonic())

    def is_withdrawn(self, backend, since, until):
        """Whether it was withdrawn from this backend for all of that time."""
        return any(
            start <= since and until <= end and service in backend
            for start, end, service in self.withdrawals
        )


class Stage:
    def __init__(self, lab, name, addresses, random):
        self.cluster, self.server = lab.cluster, lab.pods
        self.name, self.host, self.random = name, f"{name}.test", random
        self.pods, self.story, self.deaths = [], [], []
        self.deleted_at = {}  # for each Service that has gone, by its cluster IP
        self._addresses, self._names = addresses, 0
        self._timers = sched.scheduler()

    def new_name(self, stem):
        self._names += 1
        return f"{self.name}-{stem}{self._names}"

    def tell(self, text):
        self.story.append((time.monotonic(), text))

    def pause(self, least, most):
        """Waits, while pods start to listen and exit when they are due to."""
        end = time.monotonic() + self.random.uniform(least, most)
        while (now := time.monotonic()) < end:
            time.sleep(min(self._timers.run(blocking=False) or math.inf, end - now))

    def finish(self):
        self._timers.run()

    def pod_at(self, address, at):
        return next((p for p in self.pods[::-1] if p.address == address and p.born_at <= at), None)

    def labelled(self, label):
        return [pod for pod in self.pods if pod.label == label and not pod.terminating]

    def start(self, label, early=False, withdrawn=False, address=None):
        pod = Pod(self.new_name("pod"), address or next(self._addresses), label)
        self.tell(f"start {pod.address} as {label}" + ", early" * early)
        container = {"name": "c", "image": "c", "ports": [{"name": "main", "containerPort": 8080}]}
        metadata = {"namespace": NAMESPACE, "name": pod.name, "labels": {"app": label}}
        spec = {"nodeName": "node", "containers": [container]}
        self.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
        pod.born_at = time.monotonic()
        if withdrawn:
            pod.withdraw()
        self.pods.append(pod)
        if early:
            self.server.stop(pod.address)
            self._timers.enter(EARLY_SECONDS, 0, self._listen, [pod])
        else:
            self._listen(pod)
        self._set_status(pod, True)
        return pod

    def set_ready(self, pod, ready):
        self.tell(f"{pod.address} turns {'ready' if ready else 'unready'}")
        (pod.offer if ready else pod.withdraw)()
        self._set_status(pod, ready)

    def terminate(self, *pods):
        """Each answers on for a while: some exit at once, and some have a long preStop hook."""
        for pod in pods:
            seconds = self.random.choice((0.2, 1, 3, 6, 6))
            self.tell(f"terminate {pod.address}, which answers for {seconds} s")
            pod.terminating_at = time.monotonic()
            target = path("Pod", NAMESPACE, pod.name) + "?gracePeriodSeconds=600"
            self.cluster.call(target, method="DELETE")
            if self.random.random() < 0.3:  # it fails its readiness probe from SIGTERM on
                self._set_status(pod, False)
            self._timers.enter(seconds, 0, self._exit, [pod])

    def kill(self, pod, silent, seconds):
        """Waits for as long as Kubernetes takes to notice."""
        self.tell(f"{pod.address} {'goes silent' if silent else 'crashes'}")
        began = time.monotonic()
        (self.server.silence if silent else self.server.crash)(pod.address)
        self.pause(*seconds)
        alone = len(self.labelled(pod.label)) == 1
        self.deaths.append(Death(began, time.monotonic(), silent, alone))

    def revive(self, pod):
        self.tell(f"{pod.address} listens again")
        self.server.recover(pod.address)

    def evict(self, pod):
        pod.terminating_at = time.monotonic()
        self._exit(pod)

    def create_service(self, name, label, port=80):
        self.tell(f"create Service {name} for {label}")
        ports = [{"name": "http", "port": port, "targetPort": self.random.choice((8080, "main"))}]
        metadata = {"namespace": NAMESPACE, "name": name}
        spec = {"selector": {"app": label}, "ports": ports}
        self.cluster.create({"kind": "Service", "metadata": metadata, "spec": spec})

    def patch_service(self, name, **spec):
        self.tell(f"patch Service {name}: {spec}")
        self.cluster.patch("Service", NAMESPACE, name, {"spec": spec})

    def delete_service(self, name):
        """The lab has no garbage collector, so this deletes its slices too."""
        self.tell(f"delete Service {name}")
        deleted = self.cluster.delete("Service", NAMESPACE, name)
        self.deleted_at[deleted["spec"]["clusterIP"]] = time.monotonic()
        selector = f"?labelSelector=kubernetes.io/service-name%3D{name}"
        self.cluster.call(path("EndpointSlice", NAMESPACE) + selector, method="DELETE")

    def put_ingress(self, name, service, port, annotations):
        self.tell(f"Ingress {name} to {service}:{port} {annotations or ''}")
        body = ingress_body(NAMESPACE, name, self.host, service, port, annotations)
        if self.cluster.send(path("Ingress", NAMESPACE, name), body, "PUT").status == 404:
            self.cluster.create(body)

    def set_weight(self, name, weight):
        self.tell(f"weight {weight}")
        notes = {f"{PREFIX}canary-weight": str(weight)}
        self.cluster.patch("Ingress", NAMESPACE, name, {"metadata": {"annotations": notes}})

    def delete_ingress(self, name):
        self.tell(f"delete Ingress {name}")
        self.cluster.delete("Ingress", NAMESPACE, name)

    def _set_status(self, pod, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": pod.address, "conditions": conditions}
        self.cluster.patch("Pod", NAMESPACE, pod.name + "/status", {"status": status})

    def _listen(self, pod):
        if not pod.exited:
            self.server.start(pod.address)
        pod.listens_at = time.monotonic()

    def _exit(self, pod):
        self.tell(f"{pod.address} exits")
        pod.exited_at = time.monotonic()
        self.server.stop(pod.address)
        self.cluster.delete("Pod", NAMESPACE, pod.name)
