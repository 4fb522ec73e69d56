"""The lasting connection for pushes."""

import contextlib
import json
import socket

from endpointsync.nginx.channel import PROTOCOL
from tests.lab.apps import A, B, C, address
from tests.lab.process import until

COUNT = """
local control = require("cjson.endpointsync.control.routes")
if not control.lines then
  local serve_push_connection = control.serve_push_connection
  control.lines = 0
  function control.serve_push_connection(...)
    control.lines = control.lines + 1
    serve_push_connection(...)
    control.lines = control.lines - 1
  end
end
return control.lines
"""


@contextlib.contextmanager
def push_connection(ingress, token):
    with socket.create_connection(("127.0.0.1", ingress.status_port), 30) as connection:
        stream = connection.makefile("rwb", 0)
        stream.write(b"GET /configuration/endpointsync/push-connection HTTP/1.0\r\n")
        stream.write(f"Endpointsync-Protocol: {PROTOCOL}\r\n".encode())
        stream.write(f"Authorization: Bearer {token}\r\n\r\n".encode())
        head = b"".join(iter(stream.readline, b"\r\n"))
        yield int(head.split()[1]), stream


def push(stream, message):
    body = json.dumps(message).encode()
    stream.write(b"%04x%b" % (len(body), body))
    return int(stream.readline()[:3])


def test_it_checks_pushes_as_the_route_does_and_ends_with_its_worker(ingress, writer):
    with push_connection(ingress, "wrong") as (status, _):
        assert status == 401
    token = (ingress.mount / "token").read_text().strip()
    with push_connection(ingress, token) as (status, stream):
        draft = writer.draft(C)
        assert status == 101
        assert [push(stream, each) for each in (draft, draft, {})] == [200, 409, 400]
        assert ingress.served(writer.app.host) == {C}
        ingress.reload()
        assert stream.read() == b""
        until(lambda: not ingress.workers("is shutting down"))


def test_a_frozen_worker_holds_up_no_change(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    ingress.sync()
    ingress.lua(COUNT)
    sidecar.start()
    counts = until(lambda: sum(found := ingress.lua(COUNT)) == 1 and found)
    with ingress.workers_frozen([sorted(ingress.workers())[counts.index(1)]]):
        app.set([B])
        sidecar.acknowledged(app.backend, B)
    for pod in map(address, range(5)):
        app.set([pod])
        sidecar.acknowledged(app.backend, pod)
        assert ingress.served(app.host, 1) == {pod}
    assert not [each for each in sidecar.logs() if each["level"] == "warning"]
