"""Faults that only we could add to a pod."""

import json
import os
import signal
import socket
import subprocess

import pytest

from tests.lab import UPSTREAM, web
from tests.lab.apps import A, B, C, address, slice_body
from tests.lab.kubelet import project
from tests.lab.load import Load
from tests.lab.process import until

NEEDS_STREAM = pytest.mark.skipif(not UPSTREAM, reason="set LAB_UPSTREAM for TCP and UDP")
HEADLESS = {"clusterIP": "None"}
CONTROL = 10272


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("good_post_first", [False, True])
def test_a_post_that_outgrows_the_stock_dict_fails_nothing(
    lab, ingress, sidecar, start, good_post_first
):
    ingress.expect_complaints = True
    ingress.post_limit_mib = 1
    app = lab.app("web", [A])
    clock = ingress.fake_wall_clock(lab.shared / "clock")
    start()
    ingress.stop_wall_clock(clock)  # every post from here on is in the same second
    backends = ingress.backends()
    ingress.post(backends)
    with Load(ingress.port, [app.host]) as load:
        if good_post_first:
            ingress.post(backends, wait=False)
        ingress.post_too_much()
        assert ingress.backends() == []
        ingress.await_poll()
        app.set([B])
        sidecar.acknowledged(app.backend, B)
    assert load.outcomes() == {A, B}


@NEEDS_STREAM
def test_a_stream_post_that_outgrows_the_stock_dict_fails_nothing(lab, ingress, sidecar, start):
    ingress.expect_complaints = True
    app = lab.app("db", [A], exposed=False)
    ingress.streams["tcp"][9001] = "shop/db:80"
    sidecar.set(stream_port=CONTROL).install()
    start()
    ingress.post_streams([{"name": "x" * (6 << 20)}])
    assert sidecar.control("controller-backends", port=CONTROL).body == b""
    ingress.await_poll()
    assert {ingress.tcp(9001) for _ in range(16)} == {A}
    app.set([B])
    sidecar.acknowledged("tcp-shop-db-80", B)
    assert {ingress.tcp(9001) for _ in range(16)} == {B}


@NEEDS_STREAM
@pytest.mark.parametrize("running", [True, False], ids=["with the sidecar", "without it"])
def test_silent_dns_holds_up_no_other_tcp_service(lab, ingress, sidecar, running):
    """The lookup here never returns, so only a later tick of ingress-nginx's Lua can take the
    post."""
    lab.app("db", [A], exposed=False)
    ingress.streams["tcp"][9001] = "shop/db:80"
    sidecar.set(stream_port=CONTROL).install()
    stall = """
    local dns = require("util.dns")
    function dns.lookup()
      ngx.log(ngx.ERR, "silent lookup in worker ", ngx.worker.id())
      ngx.sleep(3600)
    end
    """
    loading = "  local balancer = load_from("
    edit(
        ingress.mount / "safe.lua", loading, f'if subsystem == "stream" then {stall} end {loading}'
    )
    ingress.sync()
    if running:
        sidecar.start()
    (ours,) = sidecar.control("controller-backends", port=CONTROL).json
    del ours["service"]  # so that only a post can move it
    external = {"name": "tcp-shop-far-80", "service": {"spec": {"type": "ExternalName"}}}
    external["endpoints"] = [{"address": "far.lab.test", "port": "80"}]
    for _ in range(2):  # ingress-nginx's Lua looks a name up from its second sync on
        ingress.await_next_second()
        ingress.post_streams([ours, external])
        ingress.await_poll()
    until(lambda: all(f"silent lookup in worker {n}" in ingress.log() for n in (0, 1)))
    ingress.post_streams([ours | {"endpoints": [{"address": B, "port": "8080"}]}, external])
    until(lambda: {ingress.tcp(9001) for _ in range(16)} == {B})


@pytest.mark.parametrize("how", ["paused", "off"])
def test_without_a_lease_a_request_and_a_post_take_the_stock_path(
    lab, ingress, sidecar, start, tmp_path, how
):
    app = lab.app("web", [A])
    start(config_dir=tmp_path)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    if how == "paused":
        sidecar.command("pause")
    else:
        project(tmp_path, {"ENDPOINTSYNC_MODE": "off"})
    until(lambda: not sidecar.control("state").json["lease_ms"])
    ingress.await_poll()
    ingress.lua("""
        local calls = { get = 0, build = 0, decode = 0 }
        package.loaded.calls = calls
        local modules = {
          get = "pick.backends", build = "ingress_lua.balancer",
          decode = "ingress_lua.incremental_decode",
        }
        for name, module in pairs(modules) do
          local owner = require("cjson.endpointsync." .. module)
          local real = owner[name]
          owner[name] = function(...) calls[name] = calls[name] + 1 return real(...) end
        end
    """)
    assert ingress.served(app.host) == {A}
    ingress.sync()
    app.set([C])
    assert ingress.served(app.host) == {B}
    assert ingress.lua("return package.loaded.calls") == [{"get": 0, "build": 0, "decode": 0}] * 2

    sidecar.command("resume")
    project(tmp_path, {})
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host) == {C}
    assert all(each["get"] for each in ingress.lua("return package.loaded.calls"))


@pytest.mark.parametrize("large", ["slices", "annotations"])
def test_large_objects_after_small_ones_are_read_in_small_pages(lab, sidecar, start, large):
    def create(number):
        if large == "annotations":
            notes = {"note": "x" * 250_000 * (number >= 60)}
            lab.app(f"s{number:03}", None, None, HEADLESS, notes, exposed=False)
        else:
            pods = [address(n) for n in range(1000 if number >= 60 else 1)]
            lab.cluster.create(slice_body("shop", "none", f"s{number:03}", pods, []))

    start()
    sidecar.stop()
    lab.cluster.each(create, range(60 + (450 if large == "annotations" else 150)))
    sidecar.prelude("""
        import orjson
        def loads(text, loads=orjson.loads):
            assert len(text) <= 3 << 19, f"{len(text)} bytes were decoded at once"
            return loads(text)
        orjson.loads = loads
    """)
    sidecar.start(audit_seconds=1)
    until(lambda: sidecar.metric("audits_total"), 120, 0.2)
    kind = "Service" if large == "annotations" else "EndpointSlice"
    assert sidecar.status()["watches"][f"{kind.lower()}s"]["objects"] == len(
        lab.cluster.items(kind)
    )
    assert sidecar.peak_mib() < 128


@pytest.mark.parametrize(
    "files", [{"ENDPOINTSYNC_MODE": "shadwo"}, {"ENDPOINTSYNC_ALLOW_NAMESPACES": "staging-*"}]
)
def test_a_mistyped_limit_means_shadow(lab, ingress, sidecar, start, tmp_path, files):
    app = lab.app("web", [A])
    start(config_dir=project(tmp_path, files))
    app.set([B])
    until(lambda: sidecar.metric("backends_differing"))
    assert (sidecar.status()["mode"], ingress.served(app.host)) == ("shadow", {A})
    checks = json.loads(sidecar.command("doctor", "--json").stdout)["checks"]
    (check,) = [each for each in checks if each["name"] == "live settings"]
    assert check["result"] == "failed" and repr(*files.values()) in check["detail"]
    project(tmp_path, {"ENDPOINTSYNC_MODE": "enforce"})
    sidecar.acknowledged(app.backend, B)


def test_a_restart_does_not_bind_the_twin_of_a_deleted_service(lab, ingress, sidecar):
    mine = lab.app("b-c", [A], spec=HEADLESS, namespace="a")
    lab.app("c", [C], spec=HEADLESS, namespace="a-b", exposed=False)
    ingress.sync()
    mine.delete("Service", "EndpointSlice")
    sidecar.start()
    assert sidecar.plane()["left_to_controller"][mine.backend] == "ambiguous"
    assert ingress.served(mine.host) == {A}


def test_an_error_in_the_audit_restarts_only_the_audit(lab, sidecar, start):
    lab.app("web", [A])
    sidecar.expected_error = "injected"
    sidecar.prelude("""
        from endpointsync.runtime.audit import Audit
        check = Audit._check_nginx
        async def fail_once(*_):
            Audit._check_nginx = check
            raise RuntimeError("injected")
        Audit._check_nginx = fail_once
    """)
    start(audit_seconds=1)
    until(lambda: sidecar.metric("audits_total"))
    assert sidecar.metric("task_failures_total") == 1
    assert sidecar.metric("lists_total", kind="services") == 1
    assert sidecar.control("state").json["epoch"] == 1


@NEEDS_STREAM
def test_install_on_a_live_volume_keeps_the_stream_listener(ingress, sidecar):
    sidecar.set(stream_port=CONTROL).install()
    before = (ingress.mount / "stream.conf").read_text()
    ingress.sync()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", CONTROL))
    assert "is taken" not in sidecar.install().stderr
    assert (ingress.mount / "stream.conf").read_text() == before


def test_the_lua_needs_neither_urandom_nor_a_recent_resty_core(lab, ingress, sidecar, start):
    older_image = """
    local open = io.open
    function io.open(path, ...)
      if path:find("^/dev/") then return nil, "No such file or directory" end
      return open(path, ...)
    end
    local time = require("resty.core.time")
    time.monotonic_msec, time.monotonic_time = nil, nil
    """
    edit(ingress.mount / "safe.lua", "local subsystem", f"{older_image}\nlocal subsystem")
    app = lab.app("web", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


def test_it_works_and_ends_while_nobody_reads_its_log(lab, ingress, sidecar):
    app = lab.app("web", [A])
    ingress.sync()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        for _ in range(1 << 20):
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    env = os.environ | sidecar.set(shutdown_seconds=0, log_level="debug").env
    process = subprocess.Popen([*sidecar.program, "run"], env=env, stderr=writer)
    try:
        until(lambda: web.request(sidecar.port, "/healthz").status == 200)
        app.set([B])
        sidecar.acknowledged(app.backend, B)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(reader)
        os.close(writer)
