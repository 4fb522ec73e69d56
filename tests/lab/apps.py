"""What users deploy: a Service, its slices or Pods, and an Ingress."""

import ipaddress
import time

from tests.lab.cluster import path

PREFIX = "nginx.ingress.kubernetes.io/"
CLASS = "kubernetes.io/ingress.class"
A, B, C, D = (f"198.18.0.{n}" for n in (11, 12, 13, 14))
V6_A, V6_B = "fd00:18::a", "fd00:18::b"
READY = {"ready": True}
UNREADY = {"ready": False}
DRAINING = {"ready": False, "serving": True, "terminating": True}
STOPPING = DRAINING | {"serving": False}


def address(number):
    """The addresses of 65,000 pods."""
    return str(ipaddress.ip_address("198.18.1.0") + number % 65000)


def address_number(pod):
    return int(ipaddress.ip_address(pod)) - int(ipaddress.ip_address(address(0)))


def endpoint(address, conditions=READY, zone=None):
    hints = {"hints": {"forZones": [{"name": zone}]}} if zone else {}
    return {"addresses": [address], "conditions": conditions, **hints}


def slice_body(namespace, service, name, pods, ports):
    endpoints = [endpoint(pod) if isinstance(pod, str) else pod for pod in pods]
    is_v6 = bool(endpoints) and ":" in endpoints[0]["addresses"][0]
    labels = {"kubernetes.io/service-name": service}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "addressType": "IPv6" if is_v6 else "IPv4",
        "endpoints": endpoints,
        "ports": ports,
    }


def service_backend(service, port):
    return {"service": {"name": service, "port": {"number" if type(port) is int else "name": port}}}


def rule(host, service, port=80, prefix="/", path_type="Prefix"):
    """One of an Ingress's rules. Without a host, it is for the catch-all server."""
    route = {"path": prefix, "pathType": path_type, "backend": service_backend(service, port)}
    return {**({"host": host} if host else {}), "http": {"paths": [route]}}


def ingress_with(namespace, name, rules, annotations=None):
    notes = {PREFIX + key: str(value) for key, value in (annotations or {}).items()}
    return {
        "kind": "Ingress",
        "metadata": {"namespace": namespace, "name": name, "annotations": notes},
        "spec": {"rules": rules},
    }


def ingress_body(namespace, name, host, service, port, annotations=None, prefix="/"):
    return ingress_with(namespace, name, [rule(host, service, port, prefix)], annotations)


class App:
    """Without a selector in `spec`, its slices are written by hand."""

    def __init__(self, cluster, name, namespace="shop", port=80, host=None):
        self.cluster, self.namespace, self.name, self.port = cluster, namespace, name, port
        self.host = host or f"{name}.{namespace}.test"
        self.backend = f"{namespace}-{name}-{port}"
        self.slice_ports = [{"name": "http", "port": 8080}]

    def create(self, pods=(), annotations=None, spec=None, notes=None, exposed=True):
        self.create_service(spec, notes)
        if pods is not None:
            name = f"{self.name}-1"
            body = slice_body(self.namespace, self.name, name, pods, self.slice_ports)
            if self.cluster.send(path("EndpointSlice", self.namespace), body).status != 201:
                self.set(pods)
        if exposed:
            self.expose(annotations)
        return self

    def create_service(self, spec=None, notes=None):
        spec = {"ports": [{"name": "http", "port": 80, "targetPort": 8080}], **(spec or {})}
        metadata = {"namespace": self.namespace, "name": self.name, "annotations": notes}
        self.service = self.cluster.create({"kind": "Service", "metadata": metadata, "spec": spec})

    def expose(self, annotations=None):
        where = (self.namespace, self.name, self.host)
        self.cluster.create(ingress_body(*where, self.name, self.port, annotations))

    def set(self, pods, ports=None, name=None, **fields):
        """Writes one slice, in one request if it exists."""
        name = name or f"{self.name}-1"
        ports = self.slice_ports if ports is None else ports
        body = slice_body(self.namespace, self.name, name, pods, ports) | fields
        response = self.cluster.send(path("EndpointSlice", self.namespace, name), body, "PUT")
        if response.status == 404:
            return self.cluster.create(body)
        assert response.status == 200, response.text
        return response.json

    def patch(self, kind, body):
        return self.cluster.patch(kind, self.namespace, self.name, body)

    def route_to(self, other):
        """Points this application's Ingress at the other one's Service."""
        spec = ingress_body(self.namespace, self.name, self.host, other.name, other.port)["spec"]
        self.patch("Ingress", {"spec": spec})

    def annotate(self, annotations):
        """None removes an annotation."""
        notes = {
            PREFIX + key: None if value is None else str(value)
            for key, value in annotations.items()
        }
        self.patch("Ingress", {"metadata": {"annotations": notes}})

    def delete(self, *kinds):
        for kind in kinds or ("Ingress", "Service", "EndpointSlice"):
            name = f"{self.name}-1" if kind == "EndpointSlice" else self.name
            self.cluster.delete(kind, self.namespace, name)

    def start_pod(self, address, port_name="http"):
        """A ready Pod labelled app=NAME, for the EndpointSlice controller to find.

        Returns when the write that made it ready began.
        """
        container = {
            "name": "c",
            "image": "c",
            "ports": [{"name": port_name, "containerPort": 8080}],
        }
        metadata = {"namespace": self.namespace, "name": self._pod(address)}
        metadata["labels"] = {"app": self.name}
        spec = {"nodeName": "node", "containers": [container]}
        self.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
        began = time.monotonic()
        self.set_ready(address, True)
        return began

    def set_ready(self, address, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": address, "conditions": conditions}
        self.cluster.patch(
            "Pod", self.namespace, self._pod(address) + "/status", {"status": status}
        )

    def terminate_pod(self, address):
        """With no kubelet to end it, the Pod stays terminating until it is removed."""
        self.cluster.call(path("Pod", self.namespace, self._pod(address)), method="DELETE")

    def remove_pod(self, address):
        self.cluster.delete("Pod", self.namespace, self._pod(address))

    def _pod(self, address):
        return f"{self.name}-{address.replace('.', '-')}"
