"""HAProxy in front of the lab's Services, fed through its runtime API by a bare watcher.

Neither Debian nor conda-forge has an ingress controller for HAProxy. The watcher only replaces
addresses, so it does far less work than such a controller would.
"""

import contextlib
import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import orjson

from benchmarks import proxies
from benchmarks.rig import Figures, Rig
from tests.lab.cluster import path
from tests.lab.process import Process

_CONFIG = """
frontend ingress
    bind 127.0.0.1:%(port)d
    use_backend %%[req.hdr(host),map_str(%(hosts)s)]
%(backends)s
"""


def _pods(endpoint_slice: Figures) -> list[str]:
    return [each["addresses"][0] for each in endpoint_slice["endpoints"]]


def _feed(rig: Rig, admin_socket: Path, resource_version: str) -> None:
    """Each slice is a backend. Its number of pods never changes."""
    cluster, connection = rig.lab.cluster, rig.lab.cluster.connect()
    query = f"?watch=true&resourceVersion={resource_version}"
    headers = {"Authorization": f"Bearer {cluster.token}"}
    connection.request("GET", path("EndpointSlice", rig.namespace) + query, headers=headers)
    for line in connection.getresponse():
        changed = orjson.loads(line)["object"]
        name, pods = changed["metadata"]["name"], enumerate(_pods(changed))
        commands = (f"set server {name}/pod{number} addr {pod}" for number, pod in pods)
        proxies.tell_haproxy(admin_socket, ";".join(commands))


@contextlib.contextmanager
def running(rig: Rig, port: int) -> Iterator[proxies.Proxy]:
    here, admin_socket = rig.lab.directory(), rig.lab.shared / f"haproxy-{port}"
    slices, lines = rig.lab.cluster.call(path("EndpointSlice", rig.namespace)), []
    for each in slices["items"]:
        lines.append(f"backend {each['metadata']['name']}")
        lines += [f"    server pod{number} {pod}:8080" for number, pod in enumerate(_pods(each))]
    (here / "hosts").write_text("".join(f"{app.host} {app.name}-1\n" for app in rig.apps))
    values = {"socket": admin_socket, "port": port, "hosts": here / "hosts"}
    values["backends"] = "\n".join(lines)
    (here / "haproxy.cfg").write_text((proxies.HAPROXY_DEFAULTS + _CONFIG) % values)
    process = Process(["haproxy", "-db", "-f", here / "haproxy.cfg"], here / "log")
    with proxies.serving(process, port, rig.apps[0].host):
        arguments = (rig, admin_socket, slices["metadata"]["resourceVersion"])
        watcher = multiprocessing.get_context("fork").Process(target=_feed, args=arguments)
        watcher.start()
        try:
            yield proxies.Proxy(port, [process.pid, watcher.pid])
        finally:
            watcher.kill()
            watcher.join()
