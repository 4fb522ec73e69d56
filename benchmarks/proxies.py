"""The alternatives: Debian's nginx and HAProxy in front of fixed pods, with ingress-nginx's
time-outs and tries, and Traefik on the lab's cluster."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tests.lab import ROOT, nginx, web
from tests.lab.process import Process
from tests.lab.session import Lab

# max_fails and fail_timeout keep their defaults: out for 10 s after one failure.
_NGINX = """
worker_processes 2;
error_log stderr crit;
http {
    %(temp)s
    access_log off;
    upstream pods { %(servers)s keepalive 320; }
    server {
        listen 127.0.0.1:%(port)d reuseport;
        add_header X-Tried $upstream_addr always;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_connect_timeout 5s;
        proxy_next_upstream_tries 3;
        location / { proxy_pass http://pods; }
    }
}
"""
HAPROXY_DEFAULTS = """
global
    maxconn 4000
    stats socket %(socket)s level admin
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    http-reuse always
    balance roundrobin
"""
# As eager as `observe` gets: out after one error. It needs `check`, which connects every 2 s.
_HAPROXY = """
listen pods
    bind 127.0.0.1:%(port)d
    retries 2
    retry-on conn-failure empty-response response-timeout
    option redispatch 1
    balance %(balance)s
    default-server check observe layer4 error-limit 1 on-error mark-down %(options)s
%(servers)s
"""


class Proxy(NamedTuple):
    port: int
    pids: list[int]  # these processes and their descendants are the proxy


@contextlib.contextmanager
def serving(process: Process, port: int, host: str = "any") -> Iterator[Proxy]:
    try:
        process.wait_until(lambda: web.request(port, "/", None, {"Host": host}).status == 200, 300)
        yield Proxy(port, [process.pid])
    finally:
        process.stop()


def plain_nginx(lab: Lab, pods: list[str], port: int) -> contextlib.AbstractContextManager[Proxy]:
    directory, servers = lab.directory(), "".join(f"server {pod}:8080;" for pod in pods)
    values = {"temp": nginx.temp_paths(), "servers": servers, "port": port}
    nginx.write_conf(directory, _NGINX % values)
    return serving(nginx.start(directory), port)


def haproxy(
    lab: Lab, pods: list[str], port: int, balance: str = "roundrobin", options: str = ""
) -> contextlib.AbstractContextManager[Proxy]:
    conf = lab.directory() / "haproxy.cfg"
    servers = "\n".join(f"    server {pod} {pod}:8080" for pod in pods)
    values = {"port": port, "servers": servers, "balance": balance, "options": options}
    values["socket"] = lab.shared / f"haproxy-{port}"
    conf.write_text((HAPROXY_DEFAULTS + _HAPROXY) % values)
    return serving(Process(["haproxy", "-db", "-f", conf], conf.with_name("log")), port)


def tell_haproxy(admin_socket: Path, commands: str) -> str:
    """Returns the answer of HAProxy's runtime API."""
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(admin_socket))
        admin.sendall(f"{commands}\n".encode())
        with admin.makefile() as answer:
            return answer.read().strip()


def set_haproxy_pod(lab: Lab, port: int, pod: str, is_in: bool) -> None:
    command = f"set server pods/{pod} state {'ready' if is_in else 'maint'}"
    assert not tell_haproxy(lab.shared / f"haproxy-{port}", command)


def traefik(
    lab: Lab, host: str, port: int, throttled: bool
) -> contextlib.AbstractContextManager[Proxy]:
    """It is ready when it serves this host. Its default throttle is 2 s."""
    command = [
        *(ROOT / ".lab/traefik/bin/traefik", "--providers.kubernetesingress"),
        *("--global.checknewversion=false", "--global.sendanonymoususage=false"),
        f"--entrypoints.web.address=127.0.0.1:{port}",
        *([] if throttled else ["--providers.providersthrottleduration=0"]),
    ]
    env = {"KUBECONFIG": str(lab.cluster.kubeconfig)}
    return serving(Process(command, lab.directory() / "log", env), port, host)
