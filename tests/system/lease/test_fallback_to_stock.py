"""When the sidecar, its view or its Lua fails, nginx does no worse than stock."""

import signal
import socket
import time

import pytest

from tests.lab import UPSTREAM
from tests.lab.apps import A, B, C, D, address
from tests.lab.kubelet import project
from tests.lab.load import Load
from tests.lab.process import send, until
from tests.lab.sidecar import Sidecar


def lease_ms(sidecar):
    return sidecar.control("state").json["lease_ms"]


@pytest.mark.parametrize("cause", ["post", "time"])
def test_a_stale_sidecar_yields_to_an_unexplained_post_or_in_time(
    lab, ingress, sidecar, start, relay, tmp_path, cause
):
    app = lab.app("web", [A])
    start(lease_seconds=4, max_stale_seconds="1h", config_dir=tmp_path)
    app.set([C])
    sidecar.acknowledged(app.backend, C)
    with relay.outage():
        until(lambda: sidecar.status()["watches"]["services"]["age_seconds"] > 4)
        assert ingress.served(app.host) == {C}
        app.set([D])
        if cause == "post":
            ingress.sync()
        else:
            project(tmp_path, {"ENDPOINTSYNC_MAX_STALE_SECONDS": "3"})
        until(lambda: not lease_ms(sidecar))
        assert ingress.served(app.host) == {D if cause == "post" else A}
        app.set([B])
    sidecar.acknowledged(app.backend, B)
    until(lambda: sidecar.health() == "ok")
    assert ingress.served(app.host) == {B}


def test_a_stale_sidecar_makes_no_claim_on_a_new_nginx(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    with relay.outage():
        until(lambda: sidecar.status()["watches"]["services"]["age_seconds"] > 4)
        app.set([B])
        ingress.restart()
        sidecar_saw = lambda: (sidecar.plane()["nginx"] or {}).get("instance")  # noqa: E731
        until(lambda: sidecar_saw() == sidecar.control("state").json["instance"])
        time.sleep(1)
        assert sidecar.control("state").json["epoch"] == 0
        assert ingress.served(app.host) == {B}
    sidecar.acknowledged(app.backend, B)


def test_a_sidecar_that_wakes_after_its_lease_brings_no_old_list(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    with sidecar.process.frozen():
        until(lambda: not lease_ms(sidecar))
        for number in range(50):
            app.set([address(number)])
        app.set([B])
        ingress.sync()
        load = Load(ingress.port, [app.host], pause=0).__enter__()
    sidecar.acknowledged(app.backend, B)
    load.__exit__()
    assert load.outcomes() == {B}


def test_a_fenced_sidecar_waits_for_the_other_ones_lease(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    second = Sidecar(lab.directory(), ingress, lab.token)
    second.port += 10
    try:
        second.start(health_addr=f"127.0.0.1:{second.port}", lease_seconds=4)
        until(lambda: "another writer" in sidecar.health())
        app.set([B])
        second.acknowledged(app.backend, B)
        beats = second.metric("pushes_total")
        until(lambda: second.metric("pushes_total") > beats + 2)
        assert sidecar.control("state").json["epoch"] == 2
    finally:
        second.stop()
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


def test_a_sidecar_that_cannot_take_over_lets_the_lease_end(lab, ingress, sidecar, start):
    ingress.expect_complaints = True
    app = lab.app("web", [A])
    start(lease_seconds=5)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    ingress.lua('require("cjson.endpointsync.shared.store").names = error')
    sidecar.stop()
    sidecar.start(healthy=False)
    until(lambda: "nginx answered 500" in sidecar.health())
    until(lambda: ingress.served(app.host) == {A})
    ingress.reload()
    until(lambda: sidecar.get("/healthz").status == 200)
    sidecar.let_rules_load()  # the new workers may have rules from the time without a sidecar
    app.set([A])
    sidecar.acknowledged(app.backend, A)
    assert ingress.served(app.host) == {A}


def test_a_crashed_worker_comes_back_on_the_new_list(lab, ingress, sidecar, start):
    ingress.expect_complaints = True
    app = lab.app("web", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    old = ingress.workers()
    for pid in old:
        send(pid, signal.SIGKILL)
    until(lambda: len(ingress.workers() - old) == 2)
    assert ingress.served(app.host) == {B}


def remove(mount, *patterns):
    for pattern in patterns:
        for path in mount.glob(pattern):
            if path.is_file():
                path.unlink()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


# Each has what it does to the mount, and what /healthz and nginx's log then say.
HALF_INSTALLED = {
    "snippets only": (lambda mount: mount.rename(mount.with_name("elsewhere")), "no token", ""),
    "mount only": (None, "lacks the http-snippet", "stays passive"),
    "empty mount": (lambda mount: remove(mount, "**/*"), "no token", ""),
    "install cut short": (lambda mount: remove(mount, "safe.lua"), "not loaded", ""),
    "broken module": (
        lambda mount: edit(mount / "endpointsync/pick/backends.lua", "return _M", "return ("),
        "not loaded",
        "stays passive",
    ),
    "another interface": (
        lambda mount: edit(
            mount / "endpointsync/ingress_lua/balancer.lua", '"sync_backend", "f', '"renamed", "f'
        ),
        "unknown ingress-nginx",
        "stays passive",
    ),
    "untested platform": (
        lambda mount: edit(mount / "endpointsync/shared/platform.lua", "ffi.arch", '"ppc"'),
        "untested platform: Linux ppc glibc",
        "stays passive",
    ),
    "protocol mismatch": (
        lambda mount: edit(
            mount / "endpointsync/control/routes.lua", "PROTOCOL = 5", "PROTOCOL = 6"
        ),
        "speaks protocol 6, the sidecar 5",
        "",
    ),
}


@pytest.mark.parametrize("state", HALF_INSTALLED)
def test_a_half_installed_state_serves_stock_traffic(lab, ingress, sidecar, state):
    damage, problem, logged = HALF_INSTALLED[state]
    ingress.expect_complaints = bool(logged)
    if damage:
        damage(ingress.mount)
    else:
        ingress.snippets = False
    app = lab.app("web", [A])
    ingress.sync()
    sidecar.start(healthy=False)
    app.set([B])
    until(lambda: problem in sidecar.health())
    assert ingress.served(app.host) == {A}
    ingress.sync()
    assert ingress.served(app.host) == {B}
    complaints = ingress.complaints()
    if logged:
        assert 1 <= len(complaints) <= 8 and all(logged in each for each in complaints)
    else:
        assert not complaints
    doctor = sidecar.command("doctor")
    assert doctor.returncode == 1 and problem in doctor.stdout and "fix: " in doctor.stdout


def test_a_taken_stream_port_leaves_tcp_and_udp_stock(lab, ingress, sidecar):
    app = lab.app("web", [A])
    ingress.streams["tcp"][9001] = "shop/web:80"
    sidecar.set(stream_port=10272).install()
    assert (ingress.mount / "stream.conf").exists()
    with socket.create_server(("127.0.0.1", 10272)):
        assert "the stream port is taken" in sidecar.install().stderr
        assert not (ingress.mount / "stream.conf").exists()
        ingress.sync()
    sidecar.start(healthy=False)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    assert not UPSTREAM or ingress.tcp(9001) == A
    assert sidecar.health().startswith("stream: cannot reach nginx")


def test_a_lua_error_returns_that_backend_and_does_not_flood(lab, ingress, sidecar, start):
    ingress.expect_complaints = True
    broken, other = lab.app("broken", [A]), lab.app("other", [A])
    start()
    broken.set([B])
    sidecar.acknowledged(broken.backend, B)
    assert ingress.served(broken.host) == {B}
    ingress.lua("""
        local ingress_lua = require("cjson.endpointsync.ingress_lua.balancer")
        local build = ingress_lua.build
        function ingress_lua.build(backend, list, previous)
          assert(not list[1]:find("^198%.18%.1%."), "injected")
          return build(backend, list, previous)
        end
    """)
    other.set([B])
    for pod in map(address, range(10)):
        broken.set([pod])
        sidecar.acknowledged(broken.backend, pod)
        assert (ingress.served(broken.host), ingress.served(other.host)) == ({A}, {B})
    assert 1 <= len(ingress.complaints()) < 20 and "injected" in ingress.complaints()[0]
    until(lambda: sidecar.metric("lua_errors_total") >= 10 * 2 * 8)  # each of those requests
    broken.set([C])
    sidecar.acknowledged(broken.backend, C)
    assert ingress.served(broken.host) == {C}


def test_a_bad_slice_affects_nothing_but_itself(lab, ingress, sidecar, start):
    app = lab.app("web", [A], spec={"ports": [{"name": "http", "port": 80, "targetPort": "http"}]})
    start()
    for name, port in (("zero", 0), ("high", 70000), ("negative", -1), ("numberless", None)):
        app.set([C], [{"name": "http", "port": port}], name=f"web-{name}")
    app.set(["pod.example.test"], name="web-fqdn", addressType="FQDN")
    app.set(["198.018.0.14"], name="web-odd")
    app.set([B])
    sidecar.acknowledged(app.backend, B, "198.018.0.14")
    assert ingress.served(app.host) == {B, D}
    named = {name.rpartition("web-")[2] for name in sidecar.status()["bad_objects"]}
    assert named == {"zero", "high", "negative", "numberless", "fqdn", "odd"}
    assert (sidecar.metric("bad_objects_total"), sidecar.health()) == (6, "ok")


def test_wrong_types_return_only_that_backend(lab, ingress, sidecar, start, tamper):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    start(lease_seconds=4)
    nameless = b'{"type":"ADDED","object":{"metadata":7}}\n'
    tamper.edit_watch(lambda line: [nameless, line.replace(b'["%b"]' % C.encode(), b"13")])
    app.set([C])
    other.set([B])
    sidecar.acknowledged(other.backend, B)
    sidecar.reason(app.backend, "unreadable")
    assert (ingress.served(app.host), ingress.served(other.host)) == ({A}, {B})
    assert sidecar.status()["bad_objects"] == {
        "endpointslices/shop/web-1": "addresses is of the wrong type"
    }


def test_too_many_endpoints_return_only_that_backend(lab, ingress, sidecar, start):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    start()
    for part in range(20):
        app.set([address(1000 * part + n) for n in range(1000)], name=f"web-{part + 1}")
    sidecar.acknowledged(app.backend, *map(address, range(20000)))
    assert A not in ingress.served(app.host)
    app.set([B], name="web-21")
    sidecar.reason(app.backend, "too-large")
    other.set([B])
    sidecar.acknowledged(other.backend, B)
    assert (ingress.served(app.host), ingress.served(other.host)) == ({A}, {B})


def test_an_entry_that_nginx_rejects_holds_up_no_other(lab, ingress, sidecar, start):
    edit(ingress.mount / "endpointsync/control/messages.lua", "MAX_PEERS = 20000", "MAX_PEERS = 1")
    app, other = lab.app("web", [A]), lab.app("other", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    with sidecar.process.frozen():
        app.set([C, D])
        other.set([B])
    sidecar.reason(app.backend, "rejected")
    sidecar.acknowledged(other.backend, B)
    assert (ingress.served(app.host), ingress.served(other.host)) == ({A}, {B})
    app.set([C])
    sidecar.acknowledged(app.backend, C)
    assert sidecar.health() == "ok"


def test_near_its_memory_limit_it_hands_back_and_stays_up(lab, ingress, sidecar, start, tmp_path):
    app = lab.app("web", [A])
    project(tmp_path, {"mib": "84"})
    sidecar.prelude(f"""
        from endpointsync.runtime import memory
        memory.resident = lambda: int(open("{tmp_path}/mib").read()) << 20
    """)
    start(memory_limit="100Mi")
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    project(tmp_path, {"mib": "86"})
    until(lambda: "near the memory limit" in sidecar.health() and not lease_ms(sidecar))
    assert ingress.served(app.host) == {A}
    project(tmp_path, {"mib": "84"})
    until(lambda: sidecar.holds(app.backend, B), 60)


def test_after_sigterm_it_syncs_until_nginx_stops(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    sidecar.process.terminate()
    time.sleep(1)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    send(ingress.master(), signal.SIGQUIT)
    assert sidecar.process.wait(30) == 0
    assert sidecar.logs()[-1]["reason"] == "nginx has stopped listening"


@pytest.mark.parametrize(
    ("signals", "bound", "reason"),
    [
        ([signal.SIGTERM], 1, "the time for shutdown is up"),
        ([signal.SIGTERM, signal.SIGTERM], 290, "a second signal"),
        ([signal.SIGINT], 290, "interrupted"),
    ],
)
def test_it_also_ends_while_nginx_runs(sidecar, start, signals, bound, reason):
    start(shutdown_seconds=bound)
    for number in signals:
        seen = len(sidecar.logs())
        sidecar.process.send_signal(number)
        until(lambda: len(sidecar.logs()) > seen)  # noqa: B023
    assert sidecar.process.wait(30) == 0
    assert sidecar.logs()[-1]["reason"] == reason


def test_it_waits_for_nginx_to_start(lab, ingress, sidecar):
    app = lab.app("web", [A])
    sidecar.start(healthy=False)
    until(lambda: "cannot reach nginx" in sidecar.health())
    ingress.sync()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
