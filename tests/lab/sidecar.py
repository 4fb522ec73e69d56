"""The product, run as its users run it."""

import contextlib
import functools
import json
import math
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.lab import ROOT, web
from tests.lab.cluster import write_kubeconfig
from tests.lab.process import (
    Process,
    age_seconds,
    children,
    cpu_seconds,
    descendants,
    memory_mib,
    title,
    until,
)

NAMESPACE = "ingress"
USER = f"system:serviceaccount:{NAMESPACE}:sidecar"
PROTOCOL = "Endpointsync-Protocol"
_READ = ["get", "list", "watch"]
CLUSTER_RULES = [
    {"apiGroups": [""], "resources": ["services"], "verbs": _READ},
    {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": _READ},
    {"apiGroups": ["networking.k8s.io"], "resources": ["ingresses"], "verbs": _READ},
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
    {"apiGroups": ["networking.k8s.io"], "resources": ["ingressclasses"], "verbs": _READ},
    {"apiGroups": [""], "resources": ["configmaps"], "verbs": _READ},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]},
]
OWN_RULES = [{"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": _READ}]


@functools.cache
def _protocol_of(tree):
    lua = "".join(file.read_text() for file in Path(tree, "lua").rglob("*.lua"))
    return re.search(r"local PROTOCOL = (\d+)", lua)[1]


def account(cluster, name, cluster_rules, own_rules):
    """Makes a ServiceAccount with these permissions, and returns a real token of it."""
    here = {"namespace": cluster.namespace(NAMESPACE), "name": name}
    cluster.create({"kind": "ServiceAccount", "metadata": here})
    for kind, metadata, rules in (
        ("ClusterRole", {"name": name}, cluster_rules),
        ("Role", here, own_rules),
    ):
        cluster.create({"kind": kind, "metadata": metadata, "rules": rules})
        binding = {"subjects": [{"kind": "ServiceAccount", **here}]}
        binding["roleRef"] = {"kind": kind, "name": name}
        cluster.create({"kind": f"{kind}Binding", "metadata": metadata, **binding})
    return cluster.account_token(NAMESPACE, name)


def own_pod(lab, sidecar, *flags, tag="v1.15.1", namespace=NAMESPACE, container=None):
    field = {"fieldRef": {"fieldPath": "metadata.namespace"}}
    container = container or {
        "name": "proxy",
        "image": f"images.test:5000/controller:{tag}@sha256:{'0' * 64}",
        "args": ["/nginx-ingress-controller", *flags],
        "env": [{"name": "POD_NAMESPACE", "valueFrom": field}],
    }
    spec = {"nodeName": "node", "containers": [{"name": "other", "image": "other"}, container]}
    metadata = {"namespace": namespace, "name": "own"}
    lab.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
    sidecar.env |= {"POD_NAME": "own", "POD_NAMESPACE": namespace}


class Sidecar:
    program = (sys.executable, "-m", "endpointsync")
    patience = 60  # seconds, for it to start

    def __init__(self, directory, ingress, token):
        self.directory, self.ingress, self.token = directory, ingress, token
        self.port, self.process = 10271 + 100 * ingress.slot, None
        self.expected_error = None  # a text that the errors in its log must have
        self.env = {"PYTHONPATH": str(ROOT), "POD_NAME": "", "POD_NAMESPACE": ""}
        self.set(lua_dir=ingress.mount, health_addr=f"127.0.0.1:{self.port}")
        if ingress.slot:
            self.set(nginx_url=f"127.0.0.1:{ingress.status_port}")
        # As in a pod, no log lies beside the credentials: each line would have them read again.
        self.kubeconfig = directory / "kube/config"
        self.kubeconfig.parent.mkdir()
        self.use(ingress.cluster.url, ingress.cluster.ca)

    def use(self, server, ca, **user):
        write_kubeconfig(self.kubeconfig, server, ca, **user or {"token": self.token})
        self.env["KUBECONFIG"] = str(self.kubeconfig)

    def set(self, **settings):
        self.env |= {f"ENDPOINTSYNC_{name.upper()}": str(value) for name, value in settings.items()}
        return self

    def prelude(self, code):
        """Has the process run this Python first."""
        self.program = (
            sys.executable,
            "-c",
            f"{textwrap.dedent(code)}\nimport endpointsync.__main__",
        )

    def rely_on_file_events(self):
        """Turns off the timed rereading that would cover for them."""
        self.prelude("""
            from endpointsync.cluster import credentials
            from endpointsync.runtime import sidecar
            credentials._REREAD_SECONDS = sidecar._REREAD_FILES_SECONDS = 3600
        """)

    def command(self, *arguments):
        return subprocess.run(
            [*self.program, *arguments],
            env=os.environ | self.env,
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=90,
        )

    def install(self):
        result = self.command("install")
        assert result.returncode == 0, result.stderr
        return result

    def launch(self):
        log = self.directory / "sidecar.log"
        self.process = Process([*self.program, "run"], log, self.env, cwd=self.directory)

    def start(self, healthy=True, **settings):
        # A sidecar that restarts or loses a watch cannot know the rules of workers that are less
        # than a second older than that, and withholds pods. No test may depend on such luck.
        nginx = descendants(self.ingress.process.pid) if self.ingress.process else ()
        workers = [pid for pid in nginx if "worker process" in title(pid)]
        time.sleep(max([0, *(1 - age_seconds(pid) for pid in workers)]))
        self.set(**settings).launch()
        route = "/healthz" if healthy else "/livez"
        self.process.wait_until(lambda: self.get(route).status == 200, self.patience)
        return self

    def stop(self):
        if self.process:
            self.process.stop()

    @property
    def child(self):
        """The id of the supervisor's child, which does the work, or its own while it has none."""
        return next(iter(children(self.process.pid)), self.process.pid)

    def cpu_seconds(self):
        return sum(map(cpu_seconds, {self.child, self.process.pid}))

    def peak_mib(self):
        """The child's, and the pages that the supervisor does not share with it."""
        rollup = Path(f"/proc/{self.process.pid}/smaps_rollup").read_text()
        own = int(rollup.split("Private_Dirty:")[1].split()[0]) / 1024
        return memory_mib(self.child, "VmHWM") + own * (self.child != self.process.pid)

    def get(self, path, **options):
        return web.request(self.port, path, **options)

    def status(self):
        return self.get("/status").json

    def plane(self, name="http"):
        return self.status()["planes"][name]

    def health(self):
        return self.get("/healthz").text.strip()

    def explain(self, backend):
        response = self.get(f"/explain?backend={backend}")
        return response.json if response.status == 200 else {}

    def holds(self, backend, *peers):
        """Whether nginx has acknowledged this list. A peer without a port is on 8080."""
        explanation = self.explain(backend)
        wanted = {f"[{p}]:8080" if "::" in p else p if ":" in p else f"{p}:8080" for p in peers}
        in_use = explanation.get("in_use")
        return explanation.get("state") == "held" and in_use is not None and set(in_use) == wanted

    def acknowledged(self, backend, *peers):
        try:
            until(lambda: self.holds(backend, *peers), step=0.005)
        except TimeoutError:
            raise AssertionError(
                f"{peers} never came: {self.explain(backend)}, {self.health()}"
            ) from None

    def caught_up(self):
        """Waits until it has read the controller's last post and pushed what follows from it."""
        last_post = "{instance}.{posts}".format_map
        until(lambda: last_post(self.control("state").json) == self.plane()["catalog"])
        until(lambda: self.health() == "ok")

    def reason(self, backend, reason):
        until(lambda: self.explain(backend).get("reason") == reason)
        until(lambda: not any(plane["pending"] for plane in self.status()["planes"].values()))

    def pending_changes(self):
        """The objects of the changes in nginx's table that the newest workers have yet to load."""
        table = map(json.loads, self.control("changes").json["changes"].splitlines()[1:])
        current_at = self.control("state").json["current_at"]
        return {e["label"] for e in table if e.get("applied_at", math.inf) >= current_at}

    def knows_of(self, label):
        """Waits until nginx has a pending change of this object."""
        until(lambda: label in self.pending_changes())

    def knows_of_service(self, backend, **where):
        """Waits until nginx's entry says that the backend's Service differs from the post."""

        def entry():
            rows = map(json.loads, self.control("entries", **where).body.splitlines())
            return next((fields for name, fields in rows if name == backend), None) or {}

        until(lambda: "cutoff" in entry())

    def sees(self, backend, *pods):
        """Waits until its slices have these pods, and nginx has what follows from that."""

        def addresses():
            slices = self.explain(backend)["slices"]
            return {pod for each in slices for pod in (*each["used"], *each["left_out"])}

        until(lambda: addresses() >= set(pods))
        until(lambda: not any(plane["pending"] for plane in self.status()["planes"].values()))

    def let_rules_load(self):
        """Lets the controller sync until no change is pending. One sync may have begun too early,
        so it takes two that post something new."""
        for _ in range(8):
            self.ingress.sync_and_post()
            with contextlib.suppress(TimeoutError):
                until(lambda: not self.pending_changes(), 1.5)
                return self.caught_up()
        raise AssertionError(f"these are still pending: {self.pending_changes()}")

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"endpointsync_{name}" and sample.labels.items() >= labels.items()
        )

    def protocol(self):
        """That of the version which this sidecar runs."""
        return _protocol_of(self.env["PYTHONPATH"])

    def control(self, route, body=None, port=None, **headers):
        """A request to the Lua module, as a sidecar would make it."""
        token = (self.ingress.mount / "token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}", PROTOCOL: self.protocol()} | headers
        headers = {name: value for name, value in headers.items() if value is not None}
        target = f"/configuration/endpointsync/{route}"
        return web.request(port or self.ingress.status_port, target, body, headers)

    def logs(self):
        log = self.directory / "sidecar.log"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
