"""One nginx answers as every pod, and says in X-Pod which address was asked."""

import contextlib
import selectors
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.lab import firewall, nginx, web
from tests.lab.process import until
from tests.lab.tamper import make_certificate

CONTROL = 7999
UDP_PORT, TLS_PORT = 5353, 9443
_CONF = """
error_log stderr;
http {
    %(temp)s
    access_log off;
    keepalive_requests 1000000;
    lua_shared_dict pods 16m;
    server {
        %(listen)s
        ssl_certificate %(certificate)s;
        ssl_certificate_key %(certificate)s;
        add_header X-Pod $server_addr;
        add_header X-Port $server_port;
        location / { content_by_lua_block {
            local pods, hold, pod = ngx.shared.pods, ngx.var.arg_hold, ngx.var.server_addr
            if pods:get("counted " .. pod) then pods:incr("count " .. pod, 1, 0) end
            if ngx.var.arg_crash then pods:set("dead " .. pod, true) end
            -- To the requests with one Side header, a pod is another pod than to the rest.
            local twin = ngx.var.http_side and pod .. " " .. ngx.var.http_side
            if twin then
                local down_for, capacity = ngx.var.arg_down_for, pods:get("capacity " .. pod)
                if down_for then pods:add("down " .. twin, true, tonumber(down_for)) end
                if pods:get("down " .. twin) then return ngx.exit(444) end
                if capacity and pods:incr(twin .. " " .. ngx.time(), 1, 0, 2) > capacity then
                    return ngx.exit(503)
                end
            end
            local function await(name)
                for _ = 1, 12000 do
                    if pods:get("drop " .. name) then break end
                    ngx.sleep(0.005)
                end
            end
            if hold and pods:add("held " .. hold, true) then
                await(hold)
                return ngx.exit(444)
            elseif pods:get("dead " .. pod)
                or pods:get("dead " .. pod .. ":" .. ngx.var.server_port)
                or pods:get("closing " .. pod) and ngx.var.connection_requests ~= "1" then
                return ngx.exit(444)
            end
            if ngx.var.arg_stream then
                ngx.print("o")
                ngx.flush(true)
                await(ngx.var.arg_stream)
                return ngx.print("k")
            end
            while pods:get("hung " .. pod) do ngx.sleep(0.05) end
            if ngx.var.arg_threads then -- four, for each Side
                local threads = package.loaded[twin] or { 0, 0, 0, 0, served = 0 }
                package.loaded[twin], threads.served = threads, threads.served + 1
                table.sort(threads)
                local is_cold = threads.served <= (pods:get("cold " .. pod) or 0)
                threads[1] = math.max(threads[1], ngx.now()) + (is_cold and 0.4 or 0.005)
                if not pods:get("failing " .. pod) then ngx.sleep(threads[1] - ngx.now()) end
            end
            if ngx.var.arg_late then await(ngx.var.arg_late) end
            if ngx.var.arg_sleep then ngx.sleep(tonumber(ngx.var.arg_sleep)) end
            if ngx.var.arg_takes then -- seconds, and so many requests at a time for each Side
                local at_a_time = tonumber(ngx.var.arg_at_a_time) or math.huge
                local is_shed = pods:incr("busy " .. twin, 1, 0) > at_a_time
                if not is_shed then ngx.sleep(tonumber(ngx.var.arg_takes)) end
                pods:incr("busy " .. twin, -1)
                if is_shed then return ngx.exit(503) end
                if pods:get("dead " .. pod) then return ngx.exit(444) end -- it has exited meanwhile
            end
            ngx.header["X-Accel-Redirect"] = ngx.var.arg_redirect
            ngx.status = pods:get("failing " .. pod) and 503 or tonumber(ngx.var.arg_status) or 200
            ngx.header.content_length = 2
            ngx.print("ok")
        } }
    }
    server {
        listen 127.0.0.1:%(control)d;
        location / { content_by_lua_block {
            ngx.req.read_body()
            local pods, key = ngx.shared.pods, ngx.req.get_body_data()
            if ngx.var.uri == "/set" then pods:set(key, tonumber(ngx.var.args) or true) end
            if ngx.var.uri == "/delete" then pods:delete(key) end
            if ngx.var.uri == "/clear" then pods:flush_all() end
            ngx.print(tostring(key and pods:get(key) or ""))
        } }
    }
}
"""


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def dns_name(address):
    """A name that the lab's name server resolves to this address."""
    return address.replace(".", "-") + ".lab.test"


def _answer_dns(query):
    end = query.index(0, 12) + 5
    label, wants_ipv4 = query[13 : 13 + query[12]].decode(), query[end - 3] == 1
    record = b""
    if wants_ipv4 and label.startswith("198-18-"):
        record = bytes.fromhex("c00c 0001 0001 00000001 0004")
        record += socket.inet_aton(label.replace("-", "."))
    return (
        query[:2] + bytes([0x81, 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0]) + query[12:end] + record
    )


class Pods:
    def __init__(self, directory):
        self.directory = directory
        self._sockets, self._stopped = selectors.DefaultSelector(), threading.Event()
        self._udp_pods = set()

    def __enter__(self):
        hosts = ["0.0.0.0", *(["[::]"] if has_ipv6() else [])]
        listen = "".join(f"listen {h}:{p} backlog=4096;" for h in hosts for p in (80, 8080, 9090))
        listen += f"listen {TLS_PORT} ssl;"
        values = {"temp": nginx.temp_paths(), "listen": listen, "control": CONTROL}
        values["certificate"] = make_certificate(self.directory, "pods")[1]
        nginx.write_conf(self.directory, _CONF % values)
        self._process = nginx.start(self.directory)
        self._process.wait_until(lambda: web.request(CONTROL, "/"))
        firewall.reset()
        self._listen_udp("127.0.0.1", 53, _answer_dns)
        self._thread = threading.Thread(target=self._serve_udp, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        for key in self._sockets.get_map().values():
            key.fileobj.close()
        self._process.stop()

    def _listen_udp(self, address, port, answer):
        listener = socket.socket(type=socket.SOCK_DGRAM)
        listener.bind((address, port))
        self._sockets.register(listener, selectors.EVENT_READ, answer)

    def _serve_udp(self):
        while not self._stopped.is_set():
            for key, _ in self._sockets.select(0.2):
                data, sender = key.fileobj.recvfrom(2048)
                key.fileobj.sendto(key.data(data), sender)

    def serve_udp(self, *addresses):
        """Each of these pods answers a datagram with its address."""
        for address in set(addresses) - self._udp_pods:
            self._listen_udp(address, UDP_PORT, lambda _, own=address: own.encode())
        self._udp_pods.update(addresses)

    def stop(self, address):
        """From now on this pod, or this "address:port" of it, drops every request."""
        web.request(CONTROL, "/set", f"dead {address}")

    def start(self, address):
        web.request(CONTROL, "/delete", f"dead {address}")

    def fail(self, *addresses, failing=True):
        """From now on these pods answer 503, as when they are cold or their database is down."""
        for address in addresses:
            web.request(CONTROL, "/set" if failing else "/delete", f"failing {address}")

    def hang(self, address, hung=True):
        """From now on this pod takes requests, and answers them only when that ends."""
        web.request(CONTROL, "/set" if hung else "/delete", f"hung {address}")

    def chill(self, address, requests):
        """So many requests for `/?threads=1` from each Side take this pod 400 ms in place of 5."""
        web.request(CONTROL, f"/set?{requests}", f"cold {address}")

    def limit(self, address, per_second):
        """From now on this pod answers 503 to any further request in a second, for each Side."""
        web.request(CONTROL, f"/set?{per_second}", f"capacity {address}")

    def close_idle(self, address):
        """From now on this pod closes each connection just as it is used again."""
        web.request(CONTROL, "/set", f"closing {address}")

    def count(self, *addresses):
        """Returns a function that tells how many requests have reached each of these pods since."""
        for address in addresses:
            web.request(CONTROL, "/set", f"counted {address}")
            web.request(CONTROL, "/delete", f"count {address}")
        return lambda: [int(web.request(CONTROL, "/", f"count {a}").body or 0) for a in addresses]

    def release(self, name):
        """Ends the response to `/?late=NAME`, or to `/?stream=NAME`, whose header comes at once."""
        web.request(CONTROL, "/set", f"drop {name}")

    def crash(self, *addresses):
        """From now on these pods refuse connections, and reset those that they have."""
        firewall.add("refusing", addresses)

    def silence(self, *addresses):
        """From now on no packet reaches these pods, as when their node is lost."""
        firewall.add("silent", addresses)

    def recover(self, *addresses):
        firewall.remove(addresses)

    def reset(self):
        web.request(CONTROL, "/clear")
        firewall.reset()

    def hold(self, send):
        """Has a pod sit on the request that `send(path)` makes. Returns a function that makes
        the pod drop it, so that nginx tries again, and gives the final response."""
        name, pool = uuid.uuid4().hex, ThreadPoolExecutor(1)
        response = pool.submit(send, f"/?hold={name}")
        pool.shutdown(wait=False)
        until(lambda: web.request(CONTROL, "/", f"held {name}").body)

        def drop():
            self.release(name)
            return response.result(30)

        return drop
