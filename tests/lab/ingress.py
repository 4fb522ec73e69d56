"""An ingress pod's nginx, as clients and the controller see it. Subclasses supply the controller,
which is as slow as a test likes: it acts only in sync(), unless it has been set `free`."""

import contextlib
import glob
import json
import signal
import socket
import ssl
import time

from tests.lab import UPSTREAM, nginx, web
from tests.lab.pace import Pace, ParseGate
from tests.lab.process import children, frozen, send, title, until

NAMESPACE = "controllers"
QUICK_SYNCS = "--sync-rate-limit=100"  # without it, a sync begins at most every 3.3 s
# This server runs a test's Lua inside a worker.
_LAB_SNIPPET = """
add_header X-Worker $pid always;
add_header X-Backend $proxy_upstream_name always;
add_header X-Tried $upstream_addr always;
server {
    listen 127.0.0.1:%d reuseport;
    client_body_buffer_size 1m;
    location / { content_by_lua_block {
        ngx.req.read_body()
        ngx.print(require("cjson").encode({ assert(loadstring(ngx.req.get_body_data()))() }))
    } }
}
"""
_COUNT_BUILDS = """
local ingress_lua = require("cjson.endpointsync.ingress_lua.balancer")
if not ingress_lua.builds then
  local sync_backend = ingress_lua.sync_backend
  ingress_lua.builds = {}
  function ingress_lua.sync_backend(backend)
    ingress_lua.builds[backend.name] = (ingress_lua.builds[backend.name] or 0) + 1
    return sync_backend(backend)
  end
end
return ingress_lua.builds
"""
# Each worker starts its own wait when it is first asked, as a reload may replace it meanwhile.
_HAS_POLLED = """
if package.loaded.polled == nil then
  package.loaded.polled = false
  ngx.timer.at(1.05, function() package.loaded.polled = true end)
end
return package.loaded.polled
"""


class Ingress:
    def __init__(self, directory, cluster, slot=0):
        """Ingresses in different slots use different ports, and can run side by side."""
        self.directory, self.cluster, self.slot = directory, cluster, slot
        self.port, self.lua_port = 8000 + 100 * slot, 8001 + 100 * slot
        self.status_port, self.stream_port = 10246 + 100 * slot, 10247 + 100 * slot
        self.mount = directory / "etc/nginx/lua/cjson"
        self.mount.mkdir(parents=True)
        self.snippets, self.worker_count = True, 2
        self.post_limit_mib = 128  # the size of ingress-nginx's dict for posts
        self.env = {}  # for nginx and its workers
        self.streams = {"tcp": {}, "udp": {}}  # listen port -> namespace/service:port
        self.name = f"controller-{slot}"  # of its pod and its ConfigMap
        self.lab_snippet = _LAB_SNIPPET % self.lua_port
        self.config = {}  # what an operator has added to that
        self.flags = [QUICK_SYNCS]
        self.https_port = 8443 + 100 * slot
        self.serves_https = False  # the real controller always does
        self.default_certificate = None  # the namespace/name of a Secret
        self.may_list_classes = True  # with the chart's `rbac.scope`, it may not
        self._parse_gate = None
        self.pace = Pace(directory / "etc/pace", nginx.program(bool(UPSTREAM)))
        self.process = None
        self._is_free = False
        self._posted_in = 0

    @property
    def free(self):
        """Whether the controller syncs by itself, back to back while there is something to sync."""
        return self._is_free

    @free.setter
    def free(self, is_free):
        self._is_free = is_free
        if self.process:
            self._apply_freedom()

    def slow(self, *seconds):
        """Sets how long each later config test takes. Several times are used in turn.

        Only a sync that changes nginx.conf tests it. One that only moves pods stays quick.
        """
        self.pace.slow(*seconds)

    def gate_the_master(self):
        """Call it before the start. Returns a gate that can keep the master from ending a load."""
        self._parse_gate = ParseGate(self.pace.directory / "master.log", self.master)
        return self._parse_gate

    def configure(self, **config):
        """Edits the controller's ConfigMap. The keys have underscores for hyphens."""
        self.config |= {key.replace("_", "-"): value for key, value in config.items()}
        self._put_configmap(self.name, self._own_config() | self.config)

    def _own_config(self):
        return {}

    def _put_configmap(self, name, data):
        metadata = {"namespace": self.cluster.namespace(NAMESPACE), "name": name}
        self.cluster.put({"kind": "ConfigMap", "metadata": metadata, "data": data})

    def configure_streams(self, **tables):
        """Replaces the data of the `tcp` or `udp` ConfigMap."""
        self.streams |= tables
        for protocol, table in self.streams.items():
            self._put_configmap(f"{self.name}-{protocol}", table)

    def watched_objects(self):
        """The controller's flags that name what it reads, apart from Ingresses and Services."""
        flags = [f"--configmap={NAMESPACE}/{self.name}"]
        flags += [f"--{p}-services-configmap={NAMESPACE}/{self.name}-{p}" for p in self.streams]
        if self.default_certificate:
            flags.append(f"--default-ssl-certificate={self.default_certificate}")
        return flags

    def snippet(self, plane, mount):
        if plane == "main":
            gate = f"error_log {mount}/../../../pace/master.log emerg;" if self._parse_gate else ""
            return gate + "".join(f"env {name};" for name in self.env)
        include = f"include {mount}/{plane}*.conf;" if self.snippets else ""
        return include + (self.lab_snippet if plane == "http" else "")

    def stop(self):
        if self.process:
            self.process.stop()
        self.process = None
        self.pace.forget_held_syncs()

    def restart(self):
        self.stop()
        self.sync()

    def crash(self):
        """Restarts a free controller, whose nginx finds the old nginx.conf. It awaits no sync."""
        self.stop()
        self._launch()
        self.process.wait_until(lambda: web.request(self.status_port, "/configuration/backends"))

    def workers(self, state=""):
        wanted = f"nginx: worker process {state}".strip()
        return {pid for pid in children(self.master()) if title(pid) == wanted}

    def reload(self):
        old = self.workers()
        send(self.master(), signal.SIGHUP)
        self.await_new_workers(old)

    def await_new_workers(self, old):
        until(lambda: len(now := self.workers()) == self.worker_count and not now & old, 900)

    def workers_frozen(self, workers=None):
        return frozen(list(workers or self.workers()))

    def get(self, host, target="/", **headers):
        return web.request(self.port, target, headers={"Host": host, **headers}, seconds=90)

    def get_https(self, host, certificate=None):
        """`certificate` is a file with the client's key and certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate:
            context.load_cert_chain(certificate)
        with contextlib.closing(web.connect(self.https_port)) as connection:
            connection.connect()
            connection.sock = context.wrap_socket(connection.sock, server_hostname=host)
            return web.exchange(connection, "/", headers={"Host": host})

    def poke(self, host):
        """Makes a request, but does not wait long for it."""
        with contextlib.suppress(ConnectionError):
            web.request(self.port, "/", headers={"Host": host}, seconds=0.2)

    def post_to(self, host, target):
        return web.request(self.port, target, "data", {"Host": host}, seconds=90)

    def on_each_worker(self, port, *request, times=1):
        """Makes a request `times` times on each worker, and returns the responses by worker."""
        responses = {}
        for attempt in range(1000):
            time.sleep(0.05 if attempt > 50 else 0)  # a worker may still be starting
            with contextlib.closing(web.connect(port)) as connection:
                try:
                    first = web.exchange(connection, *request)
                    if (worker := int(first.headers["X-Worker"])) not in responses:
                        more = [web.exchange(connection, *request) for _ in range(times - 1)]
                        responses[worker] = [first, *more]
                except ConnectionError:
                    if len(self.workers()) == self.worker_count and not self.workers(
                        "is shutting down"
                    ):
                        raise
            if len(responses) >= self.worker_count and responses.keys() >= self.workers():
                return responses
        raise AssertionError(f"only workers {list(responses)} have answered")

    def responses(self, host, times=8, target="/", **headers):
        headers = {"Host": host, **{k.replace("_", "-"): v for k, v in headers.items()}}
        by_worker = self.on_each_worker(self.port, target, None, headers, times=times)
        return [response for each in by_worker.values() for response in each]

    def served(self, host, times=8, **headers):
        """The pods, and the statuses of failures, in the next requests on every worker."""
        return {response.outcome for response in self.responses(host, times, **headers)}

    def cookie_of(self, host, pod):
        """That of a new session on this pod."""
        first = next(each for each in self.responses(host, 40) if each.outcome == pod)
        return first.headers["Set-Cookie"].partition(";")[0]

    def lua(self, code):
        """What a piece of Lua returns in each worker."""
        by_worker = self.on_each_worker(self.lua_port, "/", code)
        assert all(each[0].status == 200 for each in by_worker.values()), self.log()[-2000:]
        return [next(iter(each[0].json), None) for _, each in sorted(by_worker.items())]

    def builds(self):
        """For each worker, how often it has had each backend built since the first call."""
        return self.lua(_COUNT_BUILDS)

    def fake_wall_clock(self, file):
        """Call it before the start. The file then sets the time: "+60", or a date to stop at."""
        (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        file.write_text("+0")
        self.env = {"LD_PRELOAD": library, "FAKETIME_TIMESTAMP_FILE": str(file)}
        self.env |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        return file

    def stop_wall_clock(self, file):
        file.write_text("2100-01-01 00:00:00")
        until(lambda: min(self.wall_clock()) > 4e9)

    def wall_clock(self):
        return self.lua("return ngx.time()")

    def fill_dict(self):
        """Takes all the room that is left in our HTTP dict."""
        code = """
        local dict, count = ngx.shared.endpointsync_http, 0
        for power = 20, 0, -1 do
          while dict:safe_set("filler" .. count, ("x"):rep(2 ^ power)) do count = count + 1 end
        end
        return dict:free_space()
        """
        assert web.request(self.lua_port, "/", code).json == [0]

    def empty_dict(self):
        code = """
        local dict = ngx.shared.endpointsync_http
        for _, key in ipairs(dict:get_keys(0)) do
          if key:find("^filler") then dict:delete(key) end
        end
        """
        assert web.request(self.lua_port, "/", code).status == 200

    def tcp(self, port):
        try:
            return web.request(port, "/", seconds=5).outcome
        except ConnectionError as error:
            return "timeout" if isinstance(error.__cause__, TimeoutError) else "refused"

    def udp(self, port, seconds=2):
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(seconds)
            client.sendto(b"?", ("127.0.0.1", port))
            with contextlib.suppress(TimeoutError):
                return client.recv(100).decode()
        return "refused"

    def backends(self):
        body = web.request(self.status_port, "/configuration/backends").body
        return json.loads(body) if body.startswith(b"[") else []  # upstream prints nil at first

    def await_next_second(self):
        """Stock nginx misses the second of two posts in one second."""
        until(lambda: int(time.time()) != self._posted_in)

    def post(self, backends, wait=True):
        """Posts a list as the controller does, and waits until every worker has polled."""
        if wait:
            self.await_next_second()
        assert web.request(self.status_port, "/configuration/backends", backends).status == 201
        self._posted_in = int(time.time())
        if wait:
            self.await_poll()

    def post_too_much(self):
        """Posts more than ingress-nginx's dict takes, which also destroys the post that it had."""
        body = json.dumps([{"name": "x" * (self.post_limit_mib << 20)}])
        assert web.request(self.status_port, "/configuration/backends", body).status == 400

    def post_streams(self, backends):
        with socket.create_connection(("127.0.0.1", self.stream_port)) as connection:
            connection.sendall(json.dumps(backends, separators=(",", ":")).encode() + b"\r\n")
            connection.recv(1)
        self._posted_in = int(time.time())

    def await_poll(self):
        until(lambda: all(self.lua(_HAS_POLLED)), step=0.05)
        self.lua("package.loaded.polled = nil")

    def complaints(self):
        """Lines in nginx's log that are about Lua or about us."""
        words = ("endpointsync", "lua entry thread", "failed to run", "signal 11", "[alert]")
        lines = [line for line in self.log().splitlines() if any(word in line for word in words)]
        levels = ("[error]", "[crit]", "[alert]", "[emerg]")
        return [line for line in lines if any(level in line for level in levels)]
