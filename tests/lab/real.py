"""The real controller from the prepared directory, in a sandbox that gives it its usual paths."""

import contextlib
import os
import re
import shutil
import signal
import time
import uuid

from tests.lab import UPSTREAM, nginx
from tests.lab.apps import CLASS, App, address
from tests.lab.cluster import path, write_kubeconfig
from tests.lab.ingress import NAMESPACE, Ingress
from tests.lab.process import Process, children, descendants, frozen, send, suspend, title, until
from tests.lab.sidecar import account

_MOUNT = "/etc/nginx/lua/cjson"
# Also where a location has an add_header of its own, or passes on another worker's answer.
_WORKER_HEADER = 'more_set_headers "X-Worker: $pid";'


class RealIngress(Ingress):
    """Between calls of sync() the controller is frozen, unless it has been set `free`."""

    def __init__(self, directory, cluster, slot=0):
        super().__init__(directory, cluster, slot)
        self.patience = 60
        self._round = 0
        self._marker = App(cluster, f"marker-{slot}", cluster.namespace(NAMESPACE))
        shutil.copytree(UPSTREAM / "etc/nginx", directory / "etc/nginx", dirs_exist_ok=True)
        for name in ("etc/ingress-controller/telemetry", "tmp/nginx", "log/nginx"):
            (directory / name).mkdir(parents=True)

    def master(self):
        family = descendants(self.process.pid)
        return next((pid for pid in family if title(pid).startswith("nginx: master")), 0)

    def log(self):
        files = (self.directory / "controller.log", self.directory / "log/nginx/error.log")
        return "".join(file.read_text(errors="replace") for file in files if file.exists())

    def _put(self, kind, name, **fields):
        self.cluster.send(path(kind, NAMESPACE, name) + "?gracePeriodSeconds=0", method="DELETE")
        self.cluster.create(
            {"kind": kind, "metadata": {"namespace": NAMESPACE, "name": name}, **fields}
        )

    def _own_config(self):
        return {
            "main-snippet": self.snippet("main", _MOUNT),
            "worker-processes": str(self.worker_count),
            "disable-access-log": "true",
            "keep-alive-requests": "1000000",
            "error-log-level": "warn",
            "lua-shared-dicts": f"configuration_data: {self.post_limit_mib * 1024:.0f}k",
            "http-snippet": self.snippet("http", _MOUNT) + _WORKER_HEADER,
            "stream-snippet": self.snippet("stream", _MOUNT),
        }

    def _sandbox(self):
        here = self.directory
        return [
            *("bwrap", "--dev-bind", "/", "/", "--bind", here / "etc", "/etc"),
            *("--bind", here / "log", "/var/log", "--bind", here / "tmp", "/tmp"),
            *("--ro-bind", UPSTREAM, UPSTREAM),
        ]

    def _launch(self):
        here, offset = self.directory, 100 * self.slot
        self._put(
            "Pod", self.name, spec={"nodeName": "node", "containers": [{"name": "c", "image": "c"}]}
        )
        if self.cluster.send(path("Service", NAMESPACE, self._marker.name)).status == 404:
            self._marker.create(annotations={"enable-global-auth": "false"})
            self._marker.patch("Ingress", {"metadata": {"annotations": {CLASS: "nginx"}}})
        (here / "tmp/nginx/nginx.pid").unlink(missing_ok=True)  # or an early reload signals that
        shutil.copy(self.cluster.ca, here / "etc/ca.crt")
        shutil.copyfile("/etc/resolv.conf", here / "etc/resolv.conf")
        write_kubeconfig(
            here / "etc/kubeconfig", self.cluster.url, "/etc/ca.crt", token=self._token()
        )
        self.process = Process(
            [
                *(*self._sandbox(), UPSTREAM / "nginx-ingress-controller"),
                *("--kubeconfig=/etc/kubeconfig", *self.watched_objects()),
                *(f"--http-port={self.port}", f"--https-port={self.https_port}"),
                *(f"--status-port={self.status_port}", f"--stream-port={self.stream_port}"),
                *(f"--default-server-port={8082 + offset}", f"--healthz-port={10254 + offset}"),
                *("--healthz-host=127.0.0.1", "--profiling=false", "--update-status=false"),
                *("--watch-ingress-without-class", "--disable-leader-election"),
                *("--disable-sync-events", *self.flags),
            ],
            here / "controller.log",
            nginx.upstream_environment()
            | self.env
            | {
                "POD_NAME": self.name,
                "POD_NAMESPACE": NAMESPACE,
                "NGINX_BINARY": f"/{self.pace.script.relative_to(here)}",
                "PATH": f"{UPSTREAM}/usr/bin:{os.environ['PATH']}",
            },
        )

    def _token(self):
        if self.may_list_classes:
            return self.cluster.token
        rules = [
            {"apiGroups": ["", "discovery.k8s.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": ["networking.k8s.io"], "resources": ["ingresses"], "verbs": ["*"]},
        ]
        return account(self.cluster, f"controller-{uuid.uuid4().hex}", rules, [])

    def drop_checksum(self):
        """Call it before the start. It makes the template a custom one without the first line."""
        file = self.directory / "etc/nginx/template/nginx.tmpl"
        text, count = re.subn(r"# Configuration checksum.*", "", file.read_text())
        assert count == 1
        file.write_text(text)

    @property
    def refused_posts(self):
        return self.log().count("Dynamic reconfiguration failed")

    def _signal(self, number):
        for pid in children(self.process.pid):
            suspend(pid) if number == signal.SIGSTOP else send(pid, number)

    def _apply_freedom(self):
        self._signal(signal.SIGCONT if self.free else signal.SIGSTOP)

    def controller_frozen(self):
        return frozen(children(self.process.pid))

    def _await_marker(self):
        """Moves a pod of our own, and waits for the controller to post that."""
        self._round += 1
        marker = address(60000 + self._round % 1000)
        self._marker.set([marker])

        def posted():
            (ours,) = [b for b in self.backends() if b["name"] == self._marker.backend] or [{}]
            return [each["address"] for each in ours.get("endpoints", ())] == [
                marker
            ] or time.sleep(0.1)

        self.process.wait_until(posted, self.patience + 2 * self.pace.longest)
        self._posted_in = int(time.time())
        return marker

    @contextlib.contextmanager
    def broken_config(self):
        """Lets the controller run, with a config that nginx refuses."""
        self.cluster.patch("ConfigMap", NAMESPACE, self.name, {"data": {"http-snippet": "broken;"}})
        self._signal(signal.SIGCONT)
        until(lambda: "Unexpected failure reloading" in self.log())
        yield
        self._signal(signal.SIGSTOP)

    def sync_and_post(self):
        self.sync()  # which moves a pod of its own

    def reload_rules(self):
        """Lets the controller run until it has reloaded, and gives it no pod to post."""
        old = self.workers()
        self._signal(signal.SIGCONT)
        until(lambda: len(now := self.workers()) == self.worker_count and not now & old)
        self._signal(signal.SIGSTOP)

    def sync(self):
        self.configure()
        self.configure_streams()
        if self.process:
            self._signal(signal.SIGCONT)
        else:
            self._launch()
        self._await_marker()
        self.await_next_second()  # by then, its other watches have caught up too
        marker = self._await_marker()
        # A busy controller posts several times a second, and a worker may miss the last of those.
        self.process.wait_until(
            lambda: self.served(self._marker.host, 1) == {marker}, self.patience
        )
        self._apply_freedom()
        if any(self.streams.values()):
            self.await_poll()
