"""A stand-in for the controller. It reads real objects, and handles only what the tests use."""

import contextlib
import signal
import threading
import time
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.lab import UPSTREAM, UPSTREAM_LUA, nginx, web
from tests.lab.apps import PREFIX
from tests.lab.ingress import Ingress
from tests.lab.process import Process, frozen, send, until

_LOOK_SECONDS = 0.2  # how often a free controller lists the cluster, as it has no watches
_SYNC_SECONDS = 3.3  # from one sync to the next, without a flag that raises the rate limit
_POST_ATTEMPTS = 16

_CONF = """
%(main)s
worker_processes %(workers)d;
worker_shutdown_timeout 240s;
error_log stderr;
http {
    %(temp)s
    access_log off;
    keepalive_requests 1000000;
    uninitialized_variable_warn off;
    map_hash_max_size 262144;
    map_hash_bucket_size 256;
    lua_package_path "%(path)s";
    lua_shared_dict configuration_data %(post_limit)dm;
    lua_shared_dict balancer_ewma 4m;
    lua_shared_dict balancer_ewma_last_touched_at 4m;
    lua_shared_dict balancer_ewma_locks 1m;
    init_by_lua_block {
        require("lua_ingress").set_config({}) require("configuration") require("balancer")
    }
    init_worker_by_lua_block {
        math.randomseed(ngx.worker.pid())
        require("balancer").init_worker()
    }
    %(snippet)s
    map $host $root_route { default $host; %(routes)s }
    map $host$uri $route { default $root_route; %(paths)s }
    map $route $backend { ~^([^!]*) $1; }
    map $host $error_backend { default "-"; %(error_routes)s }
    map $backend $namespace { ~^([^-]+)- $1; }
    map $backend $service_name { ~^[^-]+-(.+)-[^-]+$ $1; }
    map $backend $service_port { ~([^-]+)$ $1; }
    upstream pods {
        server 0.0.0.1;
        balancer_by_lua_block { require("balancer").balance() }
        keepalive 320;
    }
    server {
        listen 127.0.0.1:%(port)d reuseport backlog=4096;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_next_upstream_tries 3;
        proxy_connect_timeout 5s;
        location / {
            set $proxy_upstream_name $backend;
            set $proxy_alternative_upstream_name "";
            set $balancer_ewma_score -1;
            set $location_path /;
            if ($route ~ !401) { return 401; }
            if ($route ~ !403) { return 403; }
            if ($route ~ !grpc) { rewrite ^ /grpc last; }
            if ($route ~ !tls) { rewrite ^ /tls last; }
            if ($route ~ !once) { rewrite ^ /once last; }
            header_filter_by_lua_block { require("lua_ingress").header() }
            rewrite_by_lua_block { require("balancer").rewrite() }
            log_by_lua_block { require("balancer").log() }
            %(error_page)s
            proxy_pass http://pods;
        }
        location = /grpc {
            internal;
            rewrite_by_lua_block { require("balancer").rewrite() }
            grpc_pass grpc://pods;
        }
        location = /tls {
            internal;
            header_filter_by_lua_block { require("lua_ingress").header() }
            rewrite_by_lua_block { require("balancer").rewrite() }
            log_by_lua_block { require("balancer").log() }
            proxy_pass https://pods;
        }
        location = /once {
            internal;
            header_filter_by_lua_block { require("lua_ingress").header() }
            rewrite_by_lua_block { require("balancer").rewrite() }
            log_by_lua_block { require("balancer").log() }
            proxy_next_upstream off;
            proxy_read_timeout 1s;
            proxy_pass http://pods;
        }
        location @error {
            set $proxy_upstream_name $error_backend;
            proxy_pass http://pods;
        }
    }
    server {
        listen 127.0.0.1:%(status_port)d;
        keepalive_timeout 0;
        client_max_body_size 128m;
        client_body_buffer_size 128m;
        location /configuration { content_by_lua_block { require("configuration").call() } }
    }
}
"""
_ERROR_PAGE = "proxy_intercept_errors on; error_page 404 502 503 = @error;"
_STREAM_CONF = """
stream {
    lua_package_path "%(path)s";
    lua_shared_dict tcp_udp_configuration_data 5m;
    lua_add_variable $proxy_upstream_name;
    init_by_lua_block {
        require("configuration") require("tcp_udp_configuration") require("tcp_udp_balancer")
    }
    init_worker_by_lua_block { require("tcp_udp_balancer").init_worker() }
    upstream pods {
        server 0.0.0.1:1;
        balancer_by_lua_block { require("tcp_udp_balancer").balance() }
    }
    server {
        listen 127.0.0.1:%(port)d;
        content_by_lua_block { require("tcp_udp_configuration").call() }
    }
    proxy_responses 1;
    proxy_next_upstream_tries 3;
    %(servers)s
    %(snippet)s
}
"""
_STREAM_SERVER = """
server {
    listen 127.0.0.1:%d %s reuseport;
    preread_by_lua_block { ngx.var.proxy_upstream_name = "%s" }
    proxy_pass pods;
}
"""


class _Sync(NamedTuple):
    """What one sync gives to nginx."""

    conf: str | None
    backends: list | None
    streams: list | None


_NOTHING = _Sync(None, None, None)


class View:
    """The cluster at one moment."""

    def __init__(self, cluster):
        self.ingresses = sorted(
            cluster.items("Ingress"), key=lambda each: int(each["metadata"]["resourceVersion"])
        )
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
        """The backends, the route of each host and path, and each host's backend for errors.

        A route is a backend's name, then "!" and a protocol or a status that keeps our client out.
        """
        backends, routes, error_routes = {}, {}, {}
        for each in self.ingresses:
            namespace, rule = each["metadata"]["namespace"], each["spec"]["rules"][0]
            notes = each["metadata"].get("annotations", {})
            notes = {key.removeprefix(PREFIX): value for key, value in notes.items()}
            route, host = rule["http"]["paths"][0], rule["host"]
            service, where = route["backend"]["service"], (host, route["path"])
            (port,) = service["port"].values()
            name, key = f"{namespace}-{service['name']}-{port}", (namespace, service["name"])
            backend = backends.setdefault(name, self.backend(name, key, port, notes))
            backend["sessionAffinityConfig"]["cookieSessionAffinity"]["locations"][host] = ["/"]
            refusal = "!401" * ("auth-url" in notes or "global-auth-url" in config)
            refusal += "!403" * ("127." not in notes.get("whitelist-source-range", "127."))
            refusal += {"GRPC": "!grpc", "HTTPS": "!tls"}.get(notes.get("backend-protocol"), "")
            refusal += "!once" * (notes.get("proxy-read-timeout") == "1")
            if not backend["noServer"]:
                routes[where] = name + refusal
            if fallback := notes.get("default-backend"):
                custom = f"custom-default-backend-{namespace}-{fallback}"
                pods = self.endpoints((namespace, fallback), 80)
                backends[custom] = backend | {"name": custom, "endpoints": pods}
                if "endpoints" not in backend:
                    routes[where] = custom + refusal
                if "custom-http-errors" in notes:
                    error_routes[host] = custom
        for name, backend in list(backends.items()):
            if backend["noServer"]:
                (host,) = backend["sessionAffinityConfig"]["cookieSessionAffinity"]["locations"]
                if primary := routes.get((host, "/"), "").partition("!")[0]:
                    backends[primary]["alternativeBackends"] = [name]
                else:
                    del backends[name]
        return [backends[name] for name in sorted(backends)], routes, error_routes

    def annotations(self):
        """Those that the real controller has to reload for."""
        return [
            (each["metadata"]["name"], key, value)
            for each in sorted(self.ingresses, key=lambda each: each["metadata"]["name"])
            for key, value in sorted(each["metadata"].get("annotations", {}).items())
            if key.startswith(PREFIX) and not key.startswith(f"{PREFIX}canary")
        ]

    def streams(self, wanted):
        for protocol, services in wanted.items():
            for listen, text in services.items():
                service, port = text.split(":")
                key = tuple(service.split("/"))
                backend = self.backend(f"{protocol}-{'-'.join(key)}-{port}", key, port, {})
                if "endpoints" in backend:
                    yield backend | {"port": listen}


class ScriptedIngress(Ingress):
    """Runs the stand-in host, or upstream's Lua if the lab has it.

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
            self._loop, self._synced = None, _NOTHING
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
            if is_first:
                self._file.write_text(wanted.conf)
                self._start_nginx()
            self.await_next_second()
            if wanted.conf == self._synced.conf:
                assert self._post(wanted, _NOTHING)
                self.await_poll()
            else:
                assert is_first or self._passes_test(wanted.conf), "nginx refuses the config"
                old, last_post = self.workers(), None if is_first else self.backends()
                # The post comes before the master is done, so new workers start with it.
                with frozen([self.master()]):
                    self._file.write_text(wanted.conf)
                    send(self.master(), signal.SIGHUP)
                    assert self._post(wanted, _Sync(None, last_post, None))
                self.await_new_workers(old)
            self._synced = wanted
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
                if self.free and self._sync_if_needed() and not self.flags:
                    rest = began + _SYNC_SECONDS - time.monotonic()

    def _sync_if_needed(self):
        """Takes the real controller's steps in its order. Returns whether there was work to do."""
        with self._acting:
            wanted = self._compute()
        if wanted == self._synced:
            return False
        if wanted.conf != self._synced.conf:
            if not self._passes_test(wanted.conf):
                self._stopped.wait(1)
                return True
            with self._acting:
                self._file.write_text(wanted.conf)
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
            self._stopped.wait(1.3**attempt)
        return True

    def _compute(self, view=None):
        view = view or View(self.cluster)
        backends, routes, error_routes = view.http(self.config)
        streams = list(view.streams(self.streams))
        conf = nginx.preamble(bool(UPSTREAM)) + self._render(routes, error_routes, streams)
        checksum = zlib.crc32(repr((conf, self.config, view.annotations())).encode())
        return _Sync(f"\n# Configuration checksum: {checksum}\n{conf}", backends, streams)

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
        return is_accepted

    def reload_rules(self):
        self.sync()

    @contextlib.contextmanager
    def broken_config(self):
        yield  # a controller whose config does not load posts nothing, which is our usual state

    def _render(self, routes, error_routes, streams):
        shared = {"path": f"{self.mount.parent}/?.lua;{self.host_lua}/?.lua;;"}
        ordered = sorted(routes.items(), reverse=True)  # a longer path before its beginning
        conf = _CONF % {
            **shared,
            "main": self.snippet("main", self.mount),
            "workers": self.worker_count,
            "post_limit": self.post_limit_mib,
            "temp": nginx.temp_paths(bool(UPSTREAM)),
            "snippet": self.snippet("http", self.mount),
            "routes": "".join(f"{h} {name};\n" for (h, path), name in ordered if path == "/"),
            "paths": "".join(
                f"~^{h}{path} {name};\n" for (h, path), name in ordered if path != "/"
            ),
            "error_routes": "\n".join(f"{host} {name};" for host, name in error_routes.items()),
            "error_page": _ERROR_PAGE if error_routes else "",
            "port": self.port,
            "status_port": self.status_port,
        }
        if not UPSTREAM:
            return conf
        servers = "".join(
            _STREAM_SERVER % (each["port"], "udp" * each["name"].startswith("udp"), each["name"])
            for each in streams
        )
        snippet = self.snippet("stream", self.mount)
        return conf + _STREAM_CONF % {
            **shared,
            "port": self.stream_port,
            "servers": servers,
            "snippet": snippet,
        }
