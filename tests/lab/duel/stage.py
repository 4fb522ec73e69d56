"""One application as its operator changes it, with real Pods for the EndpointSlice controller."""

import contextlib
import math
import sched
import time
from urllib.parse import quote

from tests.lab.apps import PREFIX, ingress_body
from tests.lab.cluster import path
from tests.lab.duel.truth import Pod, Spans, Truth
from tests.lab.process import until

NAMESPACE = "shop"
DEAF_SECONDS = 0.5  # by which a pod without a readiness probe is ready before it listens
COLD_SECONDS = 2  # in which a cold one answers 503
_DOWN_SECONDS = 3  # after a request that crashes it
_SESSION_SECONDS = 2  # in which each session sends a request
_MOST_WAIT_SECONDS = 200


def clear(cluster, stages):
    """Deletes the objects of these stages. A slice has the labels of its Service."""
    selector = quote(f"stage in ({','.join(each.name for each in stages)})")
    for kind in ("Ingress", "Service", "Pod", "EndpointSlice"):
        target = f"{path(kind, NAMESPACE)}?gracePeriodSeconds=0&labelSelector={selector}"
        until(lambda target=target: cluster.send(target, method="DELETE").status == 200)


def _without(times, start, end):
    before = [(first, min(last, start)) for first, last in times.spans if first < start]
    after = [(max(first, end), last) for first, last in times.spans if last > end]
    return Spans(*before, *after)


class Stage:
    def __init__(self, lab, name, addresses, random):
        self.cluster, self.server = lab.cluster, lab.pods
        self.slow_syncs = 0  # how many have begun in this round
        self.name, self.host, self.random = name, f"{name}.test", random
        self.truth, self.steps = Truth(), []
        # Takes a target to ask for in place of "/", `once` or `always`, or for an `other` client.
        self.tell_client = None
        self._selectors, self._routed = {}, None  # by Service, and the one in the Ingress
        self._addresses, self._names = addresses, 0
        self._timers = sched.scheduler()

    def new_name(self, stem):
        self._names += 1
        return f"{self.name}-{stem}{self._names}"

    def tell(self, text):
        self.steps.append((time.monotonic(), text))

    def pause(self, least, most):
        """Waits, while pods start to work and exit when they are due to."""
        end = time.monotonic() + self.random.uniform(least, most)
        while (now := time.monotonic()) < end:
            time.sleep(min(self._timers.run(blocking=False) or math.inf, end - now))

    def begin_slow_sync(self):
        self.slow_syncs += 1
        self.tell(f".. slow sync {self.slow_syncs} has read the cluster")

    def await_slow_sync(self, number):
        """Waits until so many slow syncs have begun. The last of them has read the cluster then."""
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while self.slow_syncs < number:
            assert time.monotonic() < deadline, f"sync {number} has not begun"
            self.pause(0.1, 0.1)

    def finish(self):
        self._timers.run()

    # Pods

    def labelled(self, label):
        return [
            pod for pod in self.truth.pods if pod.label == label and pod.terminating_at == math.inf
        ]

    def start(self, label, flaw=None, private=False, address=None, only_port=None):
        """A `flaw` is "deaf" or "cold". With `only_port`, another pod has the address too."""
        name, address = self.new_name("pod"), address or next(self._addresses)
        self.tell(f"start {address} as {label}" + f", {flaw}" * bool(flaw) + ", private" * private)
        container = {"name": "c", "image": "c", "ports": [{"name": "main", "containerPort": 8080}]}
        metadata = self._metadata(name, app=label)
        spec = {"nodeName": "node", "containers": [container]}
        self.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
        pod = Pod(name, address, label, time.monotonic(), only_port)
        pod.private.set(private)
        pod.too_soon = bool(flaw)
        self.truth.pods.append(pod)
        if flaw:
            (self.server.stop if flaw == "deaf" else self.server.fail)(address)
            seconds = DEAF_SECONDS if flaw == "deaf" else COLD_SECONDS
            self._timers.enter(seconds, 0, self.repair, [pod])
        else:
            pod.working = Spans((pod.born_at, math.inf))
            self.server.start(address)
        self._set_status(pod, True)
        return pod

    def set_ready(self, pod, ready):
        self.tell(f"{pod.address} turns {'ready' if ready else 'unready'}")
        self._set_status(pod, ready)

    def terminate(self, *pods, seconds=None):
        """Each answers on for a while: some exit at once, and some have a long preStop hook."""
        for pod in pods:
            lasts = seconds or self.random.choice((0.2, 1, 3, 6, 6))
            self.tell(f"terminate {pod.address}, which answers for {lasts} s")
            self._begin_to_delete(pod)
            if self.random.random() < 0.3:  # it fails its readiness probe from SIGTERM on
                self._set_status(pod, False)
            pod.ready.set(False)
            self._timers.enter(lasts, 0, self.remove, [pod])

    def drain(self, pod):
        """It terminates and fails its readiness probe, but answers until the end of the round."""
        self.tell(f"terminate {pod.address}, which turns unready and answers on")
        self._begin_to_delete(pod)
        self._set_status(pod, False)

    def remove(self, pod):
        self.tell(f"{pod.address} exits")
        pod.terminating_at, pod.exited = min(pod.terminating_at, time.monotonic()), True
        pod.working.set(False)
        self.server.stop(f"{pod.address}:{pod.only_port}" if pod.only_port else pod.address)
        self.cluster.delete("Pod", NAMESPACE, pod.name)
        pod.ready.set(False)

    def harm(self, pod, how, *arguments):
        """`how` is a method of the lab's pods, such as crash."""
        self.tell(f"{pod.address}: {how} {arguments or ''}")
        pod.working.set(False)
        getattr(self.server, how)(pod.address, *arguments)

    def close_port(self, pod, port, is_the_services):
        pod.working.set(not is_the_services and pod.working.cover(time.monotonic(), math.inf))
        self.server.stop(f"{pod.address}:{port}")

    def revive(self, pod):
        self.server.recover(pod.address)
        self.repair(pod)

    def repair(self, pod):
        if not pod.exited:
            self.tell(f"{pod.address} works")
            self.server.start(pod.address)
            self.server.fail(pod.address, failing=False)
            pod.working.set(True)

    def send_poison(self, pods):
        """One request that crashes each pod which takes it, for a while."""
        self.tell("a request crashes its pod")
        for pod in pods:
            pod.working.set(False)
        self.tell_client(once=f"/?down_for={_DOWN_SECONDS}")
        self.pause(_DOWN_SECONDS + 1, _DOWN_SECONDS + 1)
        for pod in pods:
            self.repair(pod)

    @contextlib.contextmanager
    def slow_answers(self, seconds, at_a_time=""):
        """Meanwhile a pod answers 503 past its limit, and cuts off what it holds when it exits.

        That can happen behind any ingress, so no single answer is owed and only the sums judge.
        """
        self.tell(f"answers take {seconds} s, with {at_a_time or 'any number'} at a time in a pod")
        began = time.monotonic()
        self.tell_client(always=f"/?takes={seconds}&at_a_time={at_a_time}")
        self.pause(seconds, seconds)
        yield
        self.tell_client(always=None)
        # A request that was cut off and retried takes twice as long. Its answer then replaces the
        # cookie that its session has got meanwhile, and that move is the client's doing.
        settling = 2 * seconds + _SESSION_SECONDS
        self.pause(settling, settling)
        self.tell("answers are quick again")
        for pod in self.truth.pods:
            pod.working = _without(pod.working, began, time.monotonic())

    def _begin_to_delete(self, pod):
        pod.terminating_at = time.monotonic()
        target = path("Pod", NAMESPACE, pod.name) + "?gracePeriodSeconds=600"
        self.cluster.call(target, method="DELETE")

    def _set_status(self, pod, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": pod.address, "conditions": conditions}
        self.cluster.patch("Pod", NAMESPACE, pod.name + "/status", {"status": status})
        pod.ready.set(ready)

    # Services and Ingresses

    def create_service(self, name, label, port=80):
        self.tell(f"create Service {name} for {label}")
        self._create_service(name, label, port, self.random.choice((8080, "main")))
        self._change_rule()
        self._select(name, label)

    def create_neighbour(self, target):
        """The Service of another tenant. Returns the label that it selects."""
        name = self.new_name("neighbour")
        self._create_service(name, name, 80, target)
        return name

    def set_selector(self, name, label):
        self.tell(f"Service {name} selects {label}")
        self.cluster.patch("Service", NAMESPACE, name, {"spec": {"selector": {"app": label}}})
        self._select(name, label)

    def set_ports(self, name, ports):
        self.tell(f"Service {name} has {ports}")
        self.cluster.patch("Service", NAMESPACE, name, {"spec": {"ports": ports}})
        self._change_rule()

    def delete_service(self, name):
        """The lab has no garbage collector, so this deletes its slices too."""
        self.tell(f"delete Service {name}")
        self.cluster.delete("Service", NAMESPACE, name)
        selector = f"?labelSelector=kubernetes.io/service-name%3D{name}"
        self.cluster.call(path("EndpointSlice", NAMESPACE) + selector, method="DELETE")
        self._change_rule()

    def route(self, service, port, annotations):
        self.put_ingress(self.name, service, port, annotations)
        self.truth.public.set("whitelist-source-range" not in annotations)
        self._routed = service
        self._note_selectors()

    def unroute(self):
        self.tell("delete the Ingress")
        self.truth.public.set(False)
        self.cluster.delete("Ingress", NAMESPACE, self.name)
        self._change_rule()

    def put_ingress(self, name, service, port, annotations):
        self.tell(f"Ingress {name} to {service}:{port} {annotations or ''}")
        body = ingress_body(NAMESPACE, name, self.host, service, port, annotations)
        body["metadata"] |= self._metadata(name)
        if self.cluster.send(path("Ingress", NAMESPACE, name), body, "PUT").status == 404:
            self.cluster.create(body)
        self._change_rule()

    def set_weight(self, name, weight):
        self.tell(f"weight {weight}")
        notes = {f"{PREFIX}canary-weight": str(weight)}
        self.cluster.patch("Ingress", NAMESPACE, name, {"metadata": {"annotations": notes}})
        self._change_rule()

    def _create_service(self, name, label, port, target):
        ports = [{"name": "http", "port": port, "targetPort": target}]
        spec = {"selector": {"app": label}, "ports": ports}
        self.cluster.create({"kind": "Service", "metadata": self._metadata(name), "spec": spec})

    def _metadata(self, name, **labels):
        return {"namespace": NAMESPACE, "name": name, "labels": {"stage": self.name, **labels}}

    def _change_rule(self):
        self.truth.rule_changes.append(time.monotonic())

    def _select(self, service, label):
        self._selectors[service] = label
        self._note_selectors()

    def _note_selectors(self):
        truth, selectors = self.truth, self._selectors
        for label in {*truth.selected, *selectors.values()}:
            truth.selected.setdefault(label, Spans()).set(label in selectors.values())
            truth.routed.setdefault(label, Spans()).set(label == selectors.get(self._routed))
