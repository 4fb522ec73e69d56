"""ENDPOINTSYNC_EJECT, with pods that really refuse or drop packets. unit/ has the deadlines."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import UPSTREAM, firewall, kubelet, web
from tests.lab.apps import V6_A, V6_B, A, B, C, D, address
from tests.lab.pods import has_ipv6
from tests.lab.process import until


@pytest.fixture
def start(start, ingress):
    def start_watching(**settings):
        start(**{"eject": "true", "lease_seconds": 60} | settings)
        ingress.await_poll()  # workers notice the sidecar's socket within a second

    return start_watching


def ejected(sidecar, plane="http"):
    return {each["peer"]: each["cause"] for each in sidecar.plane(plane)["ejected"]}


def await_ejection(ingress, sidecar, app, *rest):
    until(lambda: ingress.poke(app.host) or sidecar.holds(app.backend, *rest), 60)


def tried(ingress, app, **headers):
    return {pod for each in ingress.responses(app.host, 12, **headers) for pod in each.tried}


def logged(sidecar, message):
    return [line for line in sidecar.logs() if line["message"].startswith(message)]


@pytest.mark.parametrize(("fault", "cause"), [("crash", "refused"), ("silence", "silent")])
def test_a_dead_pod_is_out_until_it_accepts_again(lab, ingress, sidecar, start, fault, cause):
    app, sharing = lab.app("web", [A, B, C]), lab.app("sharing", [A, D])
    start()
    assert tried(ingress, app) == {A, B, C}  # which leaves connections that are kept alive
    getattr(lab.pods, fault)(A)
    await_ejection(ingress, sidecar, app, B, C)
    assert (tried(ingress, app), tried(ingress, sharing)) == ({B, C}, {D})
    ingress.reload()
    assert tried(ingress, app) == {B, C}

    (out,) = sidecar.plane()["ejected"]
    assert (out["peer"], out["cause"], out["in_effect"]) == (f"{A}:8080", cause, True)
    for command in (["status"], ["explain", app.backend]):
        text = sidecar.command(*command).stdout
        assert f"{A}:8080" in text and out["meaning"] in text and "is out since 20" in text
    assert sidecar.metric("ejected_seconds", peer=f"{A}:8080", cause=cause, mode="enforce") > 0
    assert sidecar.metric("ejections_total", cause=cause) == 1
    assert [(e["peer"], e["cause"]) for e in logged(sidecar, "ejected")] == [(out["peer"], cause)]
    for state in ("in", "out"):
        query = f"backend={app.backend}&address={A}&state={state}&timeout=0"
        assert sidecar.get(f"/wait?{query}").status == 504

    lab.pods.recover(A)
    sidecar.acknowledged(app.backend, A, B, C)  # without any request
    assert tried(ingress, app) == {A, B, C}
    assert not ejected(sidecar)


def test_one_request_on_a_kept_alive_connection_is_enough(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B], {"upstream-hash-by": "$host"})
    start()
    (pod,) = tried(ingress, app)
    lab.pods.silence(pod)
    ingress.poke(app.host)
    sidecar.acknowledged(app.backend, *{A, B} - {pod})


def test_sticky_sessions_and_canaries_leave_an_ejected_pod(lab, ingress, sidecar, start):
    sticky = lab.app("sticky", [A, B], {"affinity": "cookie", "affinity-mode": "persistent"})
    main = lab.app("main", [B])
    canary = lab.app("canary", [C, D], {"canary": "true", "canary-weight": 100}, host=main.host)
    start()
    first = next(each for each in ingress.responses(sticky.host, 40) if each.outcome == A)
    lab.pods.crash(A, C)
    await_ejection(ingress, sidecar, sticky, B)
    assert tried(ingress, sticky, Cookie=first.headers["Set-Cookie"].partition(";")[0]) == {B}
    await_ejection(ingress, sidecar, canary, D)
    assert tried(ingress, canary) == {D}


@pytest.mark.skipif(not has_ipv6(), reason="this kernel has no IPv6")
def test_a_pod_with_an_ipv6_address_is_ejected(lab, ingress, sidecar, start):
    app = lab.app("web", [V6_A, V6_B])
    start()
    lab.pods.silence(V6_A)
    await_ejection(ingress, sidecar, app, V6_B)
    assert tried(ingress, app) == {V6_B}


def test_a_slow_pod_an_error_and_a_lost_syn_eject_nothing(lab, ingress, sidecar, start):
    app, lossy = lab.app("web", [A, B]), lab.app("lossy", [C, D])
    idle, unheld = lab.app("idle", [address(0), address(1)]), address(2)
    connects = [firewall.count_connects(pod) for pod in (address(0), address(1), unheld)]
    start()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as worker:
        report = f"failed {idle.backend} {unheld}:8080\nfailed nothing {address(0)}:8080\n\xff"
        worker.sendto(report.encode("latin-1"), str(ingress.mount / "suspects-http"))
    lost = firewall.lose_one_syn(C)
    assert tried(ingress, lossy) == {C, D} and lost() == 1
    for status in (500, 502, 503, 504):
        assert {ingress.get(app.host, f"/?status={status}").status for _ in range(4)} == {status}
    test_connects = sidecar.metric("pod_probes_total")
    with ThreadPoolExecutor(4) as pool:
        polls = pool.map(lambda _: ingress.get(app.host, "/?sleep=2.5"), range(4))
    assert {each.status for each in polls} == {200}
    assert sidecar.metric("pod_probes_total") > test_connects
    assert sidecar.metric("ejections_total") == 0
    assert [count() for count in connects] == [0, 0, 0]


def test_workers_report_only_tries_without_an_answer(lab, ingress, sidecar, start):
    """The test listens in the sidecar's place."""
    app = lab.app("web", [A, B])
    ingress.sync()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sidecar_socket:
        sidecar_socket.bind(str(ingress.mount / "suspects-http"))
        sidecar_socket.settimeout(30)
        ingress.await_poll()
        for status in (200, 404, 500, 502, 504):
            assert ingress.get(app.host, f"/?status={status}").status == status
        lab.pods.crash(A)
        assert tried(ingress, app) == {A, B}
        reports = set()
        while f"failed {app.backend} {A}:8080" not in reports:
            reports |= set(sidecar_socket.recv(65536).decode().splitlines())
    assert not any(each.startswith("failed") and B in each for each in reports)


def test_nobody_is_ejected_when_our_own_network_fails(lab, ingress, sidecar, start):
    far = list(map(address, range(4)))
    app = lab.app("web", [A, B, C])
    for number, pod in enumerate(far):
        lab.app(f"far{number}", [pod])
    start()
    lab.pods.silence(A, B, *far)  # C is on our own node
    until(lambda: ingress.poke(app.host) or len(logged(sidecar, "not ejected")) >= 2, 60)
    assert sidecar.metric("ejections_total") == 0


def test_the_last_pod_is_never_out(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    start()
    lab.pods.crash(A)
    await_ejection(ingress, sidecar, app, B)
    lab.pods.crash(B)
    until(lambda: ingress.poke(app.host) or logged(sidecar, "not ejected"))
    assert {tuple(each.tried[:2]) for each in ingress.responses(app.host)} == {(B, A)}
    app.set([A])
    sidecar.acknowledged(app.backend, A)
    assert tried(ingress, app) == {A}


def test_an_ejection_lasts_as_long_as_the_lease(lab, ingress, sidecar, start, tmp_path):
    app = lab.app("web", [A, B])
    start(config_dir=kubelet.project(tmp_path, {}))
    lab.pods.crash(A)
    await_ejection(ingress, sidecar, app, B)
    sidecar.stop()
    sidecar.start()
    assert ejected(sidecar) == {f"{A}:8080": "inherited"}
    assert tried(ingress, app) == {B}

    assert sidecar.command("pause").returncode == 0
    assert tried(ingress, app) == {A, B}
    until(lambda: not ejected(sidecar))
    assert sidecar.command("resume").returncode == 0
    await_ejection(ingress, sidecar, app, B)

    kubelet.project(tmp_path, {"ENDPOINTSYNC_EJECT": "false"})
    sidecar.acknowledged(app.backend, A, B)
    kubelet.project(tmp_path, {"ENDPOINTSYNC_LEASE_SECONDS": "4"})
    await_ejection(ingress, sidecar, app, B)
    until(lambda: sidecar.control("state").json["lease_ms"] <= 4000)
    with sidecar.process.frozen():
        until(lambda: not sidecar.control("state").json["lease_ms"])
        assert A in tried(ingress, app)
    until(lambda: len(logged(sidecar, "every ejection has ended")) >= 3)


def test_shadow_mode_says_what_it_would_have_ejected(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    start(mode="shadow")
    lab.pods.crash(A)
    until(lambda: ingress.poke(app.host) or logged(sidecar, "would have ejected"))
    assert f"{A}:8080: would be out since" in sidecar.command("status").stdout
    assert sidecar.metric("ejected_seconds", peer=f"{A}:8080", mode="shadow") > 0
    assert tried(ingress, app) == {A, B}


def test_without_the_setting_nothing_is_watched(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    start(eject="false")
    lab.pods.crash(A)
    assert tried(ingress, app) == {A, B}
    where = 'return debug.getinfo(require("ngx.balancer").set_current_peer, "S").source'
    assert not any("endpointsync" in each.partition("cjson")[2] for each in ingress.lua(where))
    assert sidecar.metric("pod_probes_total") == 0


def test_a_socket_that_cannot_be_made_is_reported(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    (ingress.mount / "suspects-http").mkdir()
    start(healthy=False)
    until(lambda: "cannot watch for dead pods" in sidecar.health())
    app.set([B])
    sidecar.acknowledged(app.backend, B)


@pytest.mark.skipif(not UPSTREAM, reason="Debian's nginx has no stream Lua module")
@pytest.mark.parametrize(("fault", "cause"), [("crash", "refused"), ("silence", "silent")])
def test_a_tcp_service_ejects_but_makes_no_test_connect_for_an_open_session(
    lab, ingress, sidecar, start, fault, cause
):
    port, backend = 9001, "tcp-shop-db-80"
    sidecar.set(stream_port=10272).install()
    lab.app("db", [A, B], exposed=False)
    ingress.streams = {"tcp": {port: "shop/db:80"}, "udp": {}}
    start()
    with ThreadPoolExecutor(4) as pool:
        sessions = pool.map(lambda _: web.request(port, "/?sleep=2"), range(4))
    assert {each.status for each in sessions} == {200}
    assert sidecar.metric("pod_probes_total") == 0

    def is_out():
        with contextlib.suppress(ConnectionError):
            web.request(port, "/", seconds=0.2)
        return sidecar.holds(backend, B)

    getattr(lab.pods, fault)(A)
    until(is_out, 60)
    assert ejected(sidecar, "stream") == {f"{A}:8080": cause}
    assert {ingress.tcp(port) for _ in range(16)} == {B}
    lab.pods.recover(A)
    sidecar.acknowledged(backend, A, B)
    assert {ingress.tcp(port) for _ in range(16)} == {A, B}
