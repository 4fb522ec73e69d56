"""A real etcd, kube-apiserver and EndpointSlice controller."""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.lab import ROOT, TOOLS, web
from tests.lab.process import Process, until

PORT, ETCD_PORT = 6443, 2379
ETCD = shutil.which("etcd", path=ROOT / ".lab/etcd/usr/bin") or "etcd"  # see tests/setup
_FLOW_CONTROL = "flowcontrol.apiserver.k8s.io/v1"
_GROUPS = {
    "EndpointSlice": "discovery.k8s.io/v1",
    "Ingress": "networking.k8s.io/v1",
    "FlowSchema": _FLOW_CONTROL,
    "PriorityLevelConfiguration": _FLOW_CONTROL,
    "IngressClass": "networking.k8s.io/v1",
    **dict.fromkeys(
        ("Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"), "rbac.authorization.k8s.io/v1"
    ),
}


def path(kind, namespace=None, name=None, group=None):
    group = group or _GROUPS.get(kind, "v1")
    plural = kind.lower().removesuffix("y") + {"s": "es", "y": "ies"}.get(kind[-1], "s")
    parts = ["/api/v1" if group == "v1" else f"/apis/{group}"]
    parts += ["namespaces", namespace] if namespace else []
    return "/".join([*parts, plural, *([name] if name else [])])


def write_kubeconfig(file, server, ca, **user):
    entry = {"server": server, "certificate-authority": str(ca)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": entry}],
        "users": [{"name": "lab", "user": user}],
    }
    file.write_text(json.dumps(config))
    return file


class Cluster:
    def __init__(self, directory):
        self.directory, self.token = directory, secrets.token_hex(16)
        self.ca, self.url = directory / "certs/apiserver.crt", f"https://127.0.0.1:{PORT}"
        self.etcd = self.apiserver = self.manager = None
        self._local = threading.local()

    def __enter__(self):
        here = self.directory
        users = f"{self.token},admin,admin,system:masters\n{self.token}-neighbour,neighbour,n\n"
        (here / "tokens").write_text(users)
        subprocess.run(
            ["openssl", "genrsa", "-out", here / "accounts.key", "2048"],
            check=True,
            capture_output=True,
        )
        self.kubeconfig = write_kubeconfig(here / "admin", self.url, self.ca, token=self.token)
        self.etcd = Process(
            [
                *(ETCD, f"--data-dir={here}/etcd", "--quota-backend-bytes=8000000000"),
                *("--listen-client-urls=http://127.0.0.1:2379", "--listen-peer-urls"),
                *("http://127.0.0.1:2380", "--advertise-client-urls=http://127.0.0.1:2379"),
            ],
            here / "etcd.log",
        )
        self.start_apiserver()
        labels = {"topology.kubernetes.io/zone": "zone-a"}
        self.create({"kind": "Node", "metadata": {"name": "node", "labels": labels}})
        return self

    def __exit__(self, *_):
        for process in filter(None, (self.manager, self.apiserver, self.etcd)):
            process.stop()

    def start_apiserver(self):
        self.apiserver = self._launch_apiserver(PORT, ETCD_PORT)
        self.apiserver.wait_until(lambda: self.send("/readyz").status == 200, 120)

    @contextlib.contextmanager
    def second_apiserver(self, etcd_port):
        """Another one for the same cluster. Gives its port."""
        process = self._launch_apiserver(PORT + 1, etcd_port)
        try:
            headers = {"Authorization": f"Bearer {self.token}"}
            ready = lambda: web.exchange(self.connect(PORT + 1), "/readyz", None, headers)  # noqa: E731
            process.wait_until(lambda: ready().status == 200, 120)
            yield PORT + 1
        finally:
            process.stop()

    def node_flags(self):
        """The API server's flags that depend on whether pods really run. Here none does."""
        return [
            *("--bind-address=127.0.0.1", "--advertise-address=198.18.255.254"),
            "--service-cluster-ip-range=198.19.0.0/16,fd00:19::/112",
            *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
        ]

    def _launch_apiserver(self, port, etcd_port):
        here = self.directory
        return Process(
            [
                *(TOOLS / "kube-apiserver", f"--etcd-servers=http://127.0.0.1:{etcd_port}"),
                *(f"--secure-port={port}", f"--cert-dir={here}/certs", *self.node_flags()),
                *(f"--token-auth-file={here}/tokens", "--authorization-mode=RBAC"),
                *(f"--service-account-key-file={here}/accounts.key", "--profiling=false"),
                *(f"--service-account-signing-key-file={here}/accounts.key",),
                *("--delete-collection-workers=8", "--service-account-issuer=lab"),
            ],
            here / f"apiserver-{port}.log",
        )

    def restart_apiserver(self):
        """Its watch cache starts empty, so every watch that resumes gets 410."""
        self.apiserver.stop()
        self.start_apiserver()

    def start_slice_controller(self):
        """Makes slices for Services with a selector, as in any cluster."""
        self.manager = self.manager or Process(
            [
                *(TOOLS / "kube-controller-manager", f"--kubeconfig={self.kubeconfig}"),
                *("--controllers=endpointslice-controller", "--leader-elect=false"),
                *("--secure-port=0", "--kube-api-qps=1000", "--kube-api-burst=1000"),
            ],
            self.directory / "manager.log",
        )

    def stop_slice_controller(self):
        if self.manager:
            self.manager.stop()
        self.manager = None

    def connect(self, port=PORT):
        context = ssl.create_default_context(cafile=self.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return http.client.HTTPSConnection("127.0.0.1", port, timeout=300, context=context)

    def send(self, target, body=None, method=None):
        if getattr(self._local, "owner", None) != (owner := (os.getpid(), self.apiserver.pid)):
            self._local.connection, self._local.owner = self.connect(), owner
        form = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{form}"}
        try:
            return web.exchange(self._local.connection, target, body, headers, method)
        except ConnectionError:  # the server closes a connection that has been idle for long
            return web.exchange(self._local.connection, target, body, headers, method)

    def call(self, target, body=None, method=None):
        response = self.send(target, body, method)
        assert response.status < 300, f"{target}: {response.text}"
        return response.json

    def create(self, body, query=""):
        kind, group = body["kind"], body.get("apiVersion") or _GROUPS.get(body["kind"], "v1")
        target = path(kind, body["metadata"].get("namespace"), group=group)
        return self.call(target + query, {"apiVersion": group, **body})

    def put(self, body):
        """Replaces the object, or creates it."""
        target = path(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])
        if (response := self.send(target, body, "PUT")).status == 404:
            return self.create(body)
        assert response.status == 200, response.text
        return response.json

    def put_secret(self, namespace, name, data):
        metadata = {"namespace": self.namespace(namespace), "name": name}
        return self.put({"kind": "Secret", "metadata": metadata, "stringData": data})

    def patch(self, kind, namespace, name, body):
        return self.call(path(kind, namespace, name), body, "PATCH")

    def delete(self, kind, namespace, name=None):
        """Without a name, deletes all of that kind in the namespace."""
        target = path(kind, namespace, name) + "?gracePeriodSeconds=0"
        return self.call(target, method="DELETE")

    def items(self, kind, namespace=None):
        return self.call(path(kind, namespace))["items"]

    def namespace(self, name):
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        assert self.send(path("Namespace"), body).status in (201, 409)
        return name

    def each(self, action, items, threads=8):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(action, items))

    def account_token(self, namespace, name):
        target = path("ServiceAccount", namespace, name) + "/token"
        return self.call(target, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    @contextlib.contextmanager
    def throttled(self, user):
        """Puts the user in a priority level whose one seat another account has taken."""
        limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0}
        limited["limitResponse"] = {"type": "Reject"}
        everything = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
        subjects = [{"kind": "User", "user": {"name": name}} for name in (user, "neighbour")]
        rule = {"subjects": subjects, "resourceRules": [everything | {"clusterScope": True}]}
        schema = {"priorityLevelConfiguration": {"name": "full"}, "matchingPrecedence": 2}
        specs = {
            "PriorityLevelConfiguration": {"type": "Limited", "limited": limited},
            "FlowSchema": schema | {"rules": [rule]},
        }
        for kind, spec in specs.items():
            self.create({"kind": kind, "metadata": {"name": "full"}, "spec": spec})
        seats = []

        def is_full():
            """A request whose body never comes keeps its seat."""
            headers = {"Authorization": f"Bearer {self.token}-neighbour"}
            seats.append(seat := self.connect())
            review = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            seat.request("POST", review, headers=headers | {"Content-Length": "2"})
            with contextlib.closing(self.connect()) as connection:
                return web.exchange(connection, path("Service"), None, headers).status == 429

        try:
            until(is_full, step=0.2)
            yield
        finally:
            for kind in specs:
                self.delete(kind, None, "full")
            for seat in seats:
                seat.close()

    def clear(self):
        """Deletes what tests create. Namespaces stay, since no controller finishes them off."""
        for kind in ("Ingress", "Service", "Pod", "EndpointSlice"):
            for namespace in {each["metadata"]["namespace"] for each in self.items(kind)}:
                if namespace != "default":
                    until(lambda: self.delete(kind, namespace))  # noqa: B023
