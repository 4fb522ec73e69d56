"""A stand-in for the controller. It reads real objects, and handles only what the tests use."""

import base64
import contextlib
import functools
import signal
import threading
import time
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.lab import UPSTREAM, UPSTREAM_LUA, nginx, routes, template, web
from tests.lab.cluster import path
from tests.lab.ingress import QUICK_SYNCS, Ingress
from tests.lab.process import Process, frozen, send, until
from tests.lab.tamper import make_certificate

_LOOK_SECONDS = 0.2  # how often a free controller lists the cluster, as it has no watches
_SYNC_SECONDS = 3.3  # from one sync to the next, without a flag that raises the rate limit
_POST_ATTEMPTS = 16


class _Sync(NamedTuple):
    """What one sync gives to nginx."""

    conf: str | None
    checksum: int | None  # of all that needs a reload
    backends: list | None
    streams: list | None
    servers: int | None  # a digest of the hosts and their rules


_NOTHING = _Sync(None, None, None, None, None)


class View:
    """The cluster at one moment."""

    def __init__(self, cluster):
        self.ingresses = cluster.items("Ingress")
        self.specs, self.slices = {}, defaultdict(list)
        for each in cluster.items("Service"):
            self.specs[each["metadata"]["namespace"], each["metadata"]["name"]] = each["spec"]
        for each in cluster.items("EndpointSlice"):
            owner = each["metadata"].get("labels", {}).get("kubernetes.io/service-name", "")
            if each["metadata"]["name"].startswith(owner[:57]):
                self.slices[each["metadata"]["namespace"], owner].append(each)

    def endpoints(self, key, wanted):
        spec = self.specs.get(key, {})
        for port in spec.get("ports", ()):
            if str(wanted) in (str(port["port"]), str(port["targetPort"]), port.get("name")):
                if spec["type"] == "ExternalName":
                    return [{"address": spec["externalName"], "port": str(port["targetPort"])}]
                return [
                    {"address": endpoint["addresses"][0], "port": str(offered["port"])}
                    for each in self.slices[key]
                    for offered in each.get("ports") or ()
                    if offered["name"] == port.get("name", "") and "port" in offered
                    for endpoint in each.get("endpoints") or ()
                    if endpoint.get("conditions", {}).get("ready", True)
                ]
        return []

    def backend(self, name, key, port, notes):
        spec, endpoints = self.specs.get(key), self.endpoints(key, port)
        if notes.get("service-upstream") == "true":
            endpoints = [{"address": spec["clusterIP"], "port": str(port)}]
        hashing = (
            {"upstream-hash-by": notes["upstream-hash-by"]} if "upstream-hash-by" in notes else {}
        )
        if "upstream-hash-by-subset" in notes:
            size = int(notes.get("upstream-hash-by-subset-size", 3))
            hashing |= {"upstream-hash-by-subset": True, "upstream-hash-by-subset-size": size}
        return {
            "name": name,
            **({"service": {"metadata": {}, "spec": spec}} if spec else {}),
            "port": port,
            "sslPassthrough": False,
            **({"endpoints": endpoints} if endpoints else {}),
            "sessionAffinityConfig": {
                "name": notes.get("affinity", ""),
                "mode": notes.get("affinity-mode", ""),
                "cookieSessionAffinity": {
                    "name": "INGRESSCOOKIE",
                    "locations": {},
                    "change_on_failure": notes.get("session-cookie-change-on-failure") == "true",
                },
            },
            "upstreamHashByConfig": hashing,
            **({"load-balance": notes["load-balance"]} if "load-balance" in notes else {}),
            "noServer": notes.get("canary") == "true",
            "trafficShapingPolicy": {
                "weight": int(notes.get("canary-weight", 0)),
                "weightTotal": 100,
                "header": notes.get("canary-by-header", ""),
                "headerValue": notes.get("canary-by-header-value", ""),
                "headerPattern": "",
                "cookie": "",
            },
        }

    def http(self, config):
        """The backends, and the servers by host, of a controller that has only just started."""
        return routes.build(self, routes.Store().update(self.ingresses, config, True))

    def streams(self, wanted):
        for protocol, services in wanted.items():
            for listen, text in services.items():
                service, port = text.split(":")
                key = tuple(service.split("/"))
                backend = self.backend(f"{protocol}-{'-'.join(key)}-{port}", key, port, {})
                if "endpoints" in backend:
                    yield backend | {"port": listen}


class ScriptedIngress(Ingress):
    """Runs the stand-in for ingress-nginx's Lua, or the real Lua if the lab has it.

    A backend's name also works as a host name, so one that is only posted can take traffic.
    """

    host_lua = UPSTREAM_LUA or Path(__file__).with_name("standin")

    def __init__(self, directory, cluster, slot=0):
        super().__init__(directory, cluster, slot)
        self._file = directory / "etc/nginx/nginx.conf"  # where the image has it
        self._synced = _NOTHING  # what the last successful sync has brought
        self._syncing = threading.Lock()  # syncs run one after the other
        self._acting = threading.RLock()  # whoever holds it keeps the controller still
        self._stopped = threading.Event()
        self._loop = None
        self._store, self._starts = routes.Store(), 0
        self._retiring = set()  # the workers that the last reload is to replace
        self.refused_posts = 0
        self._has_checksum, self._old_config = True, None

    def master(self):
        return self.process.pid

    def log(self):
        return (self.directory / "nginx.log").read_text(errors="replace")

    def stop(self):
        self._stopped.set()
        try:
            if self._loop:
                self._loop.result()
        finally:
            self._loop, self._synced, self._retiring = None, _NOTHING, set()
            self._store, self._starts = routes.Store(), self._starts + 1
            self._stopped.clear()
            super().stop()

    @contextlib.contextmanager
    def controller_frozen(self):
        with self._acting:
            yield

    def sync(self, view=None):
        """Runs one sync, and waits until every worker has what it has brought.

        If nothing has changed, it repeats the last post.
        """
        with self._syncing:
            wanted, is_first = self._compute(view), not self.process
            if self._retiring:
                self.await_new_workers(self._retiring)
                self._retiring = set()
            if is_first:
                self._file.write_text(wanted.conf)
                self._start_nginx()
            self.await_next_second()
            if wanted.checksum == self._synced.checksum:
                assert self._post(wanted, _NOTHING)
                self.await_poll()
            else:
                assert is_first or self._passes_test(wanted.conf), "nginx refuses the config"
                old, last_post = self.workers(), None if is_first else self.backends()
                # The post comes before the master is done, so new workers start with it.
                with frozen([self.master()]):
                    self._file.write_text(wanted.conf)
                    send(self.master(), signal.SIGHUP)
                    assert self._post(wanted, _NOTHING._replace(backends=last_post))
                self.await_new_workers(old)
            self._synced = wanted
        self._apply_freedom()

    def _launch(self):
        self._start_nginx()
        self._apply_freedom()

    def _start_nginx(self):
        self.process = nginx.start(self.directory, bool(UPSTREAM), self.env, self._file)
        self.process.wait_until(lambda: web.request(self.status_port, "/configuration"))
        until(lambda: len(self.workers()) == self.worker_count)

    def _apply_freedom(self):
        if self.free and not self._loop:
            pool = ThreadPoolExecutor(1)
            self._loop = pool.submit(self._run)
            pool.shutdown(wait=False)

    def _run(self):
        rest = 0
        while not self._stopped.wait(max(rest, _LOOK_SECONDS)):
            # The real controller also outlives an API server or an nginx that does not answer.
            with self._syncing, contextlib.suppress(ConnectionError):
                began, rest = time.monotonic(), 0
                if self.free and self._sync_if_needed() and QUICK_SYNCS not in self.flags:
                    rest = began + _SYNC_SECONDS - time.monotonic()

    def _sync_if_needed(self):
        """Takes the real controller's steps in its order. Returns whether there was work to do."""
        with self._acting:
            wanted = self._compute()
        if wanted == self._synced:
            return False
        if wanted.checksum != self._synced.checksum:
            if not self._passes_test(wanted.conf):
                self._stopped.wait(1)
                return True
            with self._acting:
                self._file.write_text(wanted.conf)
            self._retiring = self.workers()
            self._run_nginx("-c", self._file, "-s", "reload")
            if self._synced is _NOTHING:
                self._stopped.wait(1)  # the first sync gives nginx a second to listen
        for attempt in range(_POST_ATTEMPTS):
            self.await_next_second()
            with self._acting:
                if self._stopped.is_set():
                    break
                if self._post(wanted, self._synced):
                    self._synced = wanted
                    break
                self.refused_posts += 1
            self._stopped.wait(1.3**attempt)
        return True

    def _compute(self, view=None):
        view, config = view or View(self.cluster), dict(self.config)
        ingresses = self._store.update(view.ingresses, config, self.may_list_classes)
        backends, servers = routes.build(view, ingresses)
        streams = list(view.streams(self.streams))
        defaults = config if self._old_config is None else self._old_config
        conf = template.render(self, servers, streams, defaults, self._write_cas(servers))
        # The real controller also reloads for these, though our nginx.conf does not show them.
        unwritten = (
            [
                (each.notes, host)
                for host in sorted(servers)
                for each in servers[host].locations.values()
            ],
            [each["spec"].get("tls") for each in ingresses if "tls" in each["spec"]],
            [(each["name"], each["port"]) for each in streams],
            self.default_certificate and self._secret(*self.default_certificate.split("/")),
            config,
            self._starts,  # each start makes a new fake certificate
        )
        checksum = zlib.crc32(repr((conf, unwritten)).encode())
        head = f"\n# Configuration checksum: {checksum}\n" * self._has_checksum
        return _Sync(
            head + conf, checksum, backends, streams, zlib.crc32(repr(unwritten[:2]).encode())
        )

    def _secret(self, namespace, name):
        return self.cluster.call(path("Secret", namespace, name))["data"]

    def _write_cas(self, servers):
        files = {}
        for host, server in servers.items():
            if secret := server.note("auth-tls-secret"):
                ca = base64.b64decode(self._secret(*secret.split("/"))["ca.crt"])
                files[host] = self.directory / f"ca-{zlib.crc32(ca)}.crt"
                if not files[host].exists():
                    files[host].write_bytes(ca)
        return files

    @functools.cached_property
    def certificate(self):
        return make_certificate(self.directory, "fake")[1]

    def drop_checksum(self):
        self._has_checksum = False

    @contextlib.contextmanager
    def configmap_half_loaded(self):
        """The real controller takes a new ConfigMap first, and then parses each Ingress again.

        A sync that begins inside this block falls between those steps: its nginx.conf has a new
        checksum, but each location still has the access rules of the old ConfigMap.
        """
        self._old_config = dict(self.config)
        try:
            yield
        finally:
            self._old_config = None

    def _passes_test(self, conf):
        draft = self.directory / "draft.conf"
        draft.write_text(conf)
        return self._run_nginx("-c", draft, "-t")

    def _run_nginx(self, *arguments):
        """Returns whether it has succeeded."""
        command = [self.pace.script, "-p", self.directory, "-e", "stderr", *arguments]
        process = Process(command, self.directory / "controller.log")
        while process.poll() is None and not self._stopped.wait(0.01):
            pass
        process.stop()
        return process.returncode == 0

    def _post(self, wanted, last):
        """Posts the lists that differ from the last. Returns whether nginx has accepted them."""
        is_accepted = True
        if wanted.backends != last.backends:
            response = web.request(self.status_port, "/configuration/backends", wanted.backends)
            is_accepted, self._posted_in = response.status == 201, int(time.time())
        if is_accepted and UPSTREAM and wanted.streams != last.streams:
            self.post_streams(wanted.streams)
        if is_accepted and wanted.servers != last.servers:
            web.request(self.status_port, "/configuration/servers", "[]")
        return is_accepted

    def sync_and_post(self):
        """Runs a sync, and then posts as if a backend of another team had come and gone."""
        self.sync()
        backends = self.backends()
        for each in ([*backends, {"name": "another-teams"}], backends):
            self.post(each)

    def reload_rules(self):
        self.sync()

    @contextlib.contextmanager
    def broken_config(self):
        yield  # a controller whose config does not load posts nothing, which is our usual state
