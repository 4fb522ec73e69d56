"""TCP and UDP, with real traffic. The unit tests cover their logic where these cannot run."""

import time

import pytest

from tests.lab import UPSTREAM
from tests.lab.apps import DRAINING, V6_A, V6_B, A, B, C, endpoint
from tests.lab.pods import UDP_PORT, has_ipv6
from tests.lab.process import until

pytestmark = pytest.mark.skipif(
    not UPSTREAM, reason="Debian's nginx has no stream Lua module; set LAB_UPSTREAM to run these"
)
TCP, UDP, CONTROL = 9001, 9002, 10272
PORTS = [
    {"name": "http", "port": 80, "targetPort": 8080},
    {"name": "dns", "port": 53, "targetPort": UDP_PORT, "protocol": "UDP"},
]
SLICE_PORTS = [{"name": "http", "port": 8080}, {"name": "dns", "port": UDP_PORT, "protocol": "UDP"}]


@pytest.fixture
def app(lab, ingress, sidecar):
    sidecar.set(stream_port=CONTROL).install()
    lab.pods.serve_udp(A, B, C)
    app = lab.app("db", None, spec={"ports": PORTS}, exposed=False)
    app.slice_ports = SLICE_PORTS
    app.set([A])
    ingress.streams = {"tcp": {TCP: "shop/db:80"}, "udp": {UDP: "shop/db:dns"}}
    return app


def move(app, sidecar, *pods):
    app.set(pods)
    sidecar.acknowledged("tcp-shop-db-80", *pods)
    sidecar.acknowledged("udp-shop-db-dns", *(f"{pod}:{UDP_PORT}" for pod in pods))


def reached(ingress):
    """Workers share the listeners by hash, so 16 connections of each kind reach both."""
    return {outcome for _ in range(16) for outcome in (ingress.tcp(TCP), ingress.udp(UDP))}


def test_a_change_is_in_effect_at_once_and_never_goes_back(app, ingress, sidecar, start):
    start(lease_seconds=60)
    old = sidecar.control("controller-backends", port=CONTROL).json
    workers = ingress.workers()
    move(app, sidecar, B)
    assert reached(ingress) == {B}
    assert ingress.workers() == workers
    ingress.post_streams(old)
    ingress.await_poll()
    assert reached(ingress) == {B}
    ingress.reload()
    assert reached(ingress) == {B}
    sidecar.stop()
    assert reached(ingress) == {B}
    sidecar.start()
    assert reached(ingress) == {B}


def test_lists_hold_when_ingress_lua_resyncs_after_30_seconds(app, ingress, sidecar, start):
    start()
    move(app, sidecar, B)
    time.sleep(29)
    seen, deadline = set(), time.monotonic() + 5
    while time.monotonic() < deadline:
        seen |= reached(ingress)
    assert seen == {B}
    move(app, sidecar, C)
    assert reached(ingress) == {C}


def test_an_emptied_backend_refuses_connections(app, ingress, sidecar, start):
    start()
    move(app, sidecar)
    assert {ingress.tcp(TCP) for _ in range(16)} == {"refused"}
    assert {ingress.udp(UDP, 0.2) for _ in range(6)} == {"refused"}
    move(app, sidecar, B)
    assert reached(ingress) == {B}


def test_a_killed_sidecar_leaves_the_controllers_lists(app, ingress, sidecar, start):
    start(lease_seconds=2)
    move(app, sidecar)
    assert ingress.tcp(TCP) == "refused"
    sidecar.stop()
    until(lambda: sidecar.control("state", port=CONTROL).json["lease_ms"] == 0)
    assert reached(ingress) == {A}


def test_a_bystander_is_untouched_and_names_do_not_mix(lab, app, ingress, sidecar, start):
    mine = lab.app("b-c", [A], namespace="a", exposed=False)
    other = lab.app("c", [C], namespace="a-b", exposed=False)
    ingress.streams["tcp"][9003] = "a/b-c:80"
    start()
    before = sidecar.plane("stream")["entries_pushed"]
    other.set([A, C])
    mine.set([B])
    sidecar.acknowledged("tcp-a-b-c-80", B)
    assert sidecar.plane("stream")["entries_pushed"] == before + 1
    mine.delete("Service")
    sidecar.knows_of_service("tcp-a-b-c-80", port=sidecar.env["ENDPOINTSYNC_STREAM_PORT"])
    assert {ingress.tcp(9003) for _ in range(16)} == {B}
    assert reached(ingress) == {A}


@pytest.mark.skipif(not has_ipv6(), reason="this kernel has no IPv6")
def test_an_ipv6_pod_is_reached_before_and_after_a_reload(lab, app, ingress, sidecar, start):
    six = lab.app("six", [V6_A], exposed=False)
    ingress.streams["tcp"][9003] = "shop/six:80"
    start()
    six.set([V6_B])
    sidecar.acknowledged("tcp-shop-six-80", V6_B)
    assert {ingress.tcp(9003) for _ in range(16)} == {V6_B}
    ingress.reload()
    assert {ingress.tcp(9003) for _ in range(16)} == {V6_B}


def test_the_listener_has_the_same_guards_and_obeys_a_pause(app, ingress, sidecar, start):
    start()
    move(app, sidecar, B)
    assert sidecar.control("release", {}, CONTROL, Authorization=None).status == 401
    assert sidecar.control("push", b"{", CONTROL).status == 400
    state = sidecar.control("state", port=CONTROL).json
    late = state | {"base": 0, "generation": 1, "entries": {"tcp-shop-db-80": None}}
    assert sidecar.control("push", late, CONTROL).status == 409
    assert reached(ingress) == {B}
    assert sidecar.command("pause").returncode == 0
    assert reached(ingress) == {A}


def test_a_terminating_pod_is_the_last_resort(app, ingress, sidecar, start):
    start()
    app.set([endpoint(A, DRAINING)])
    until(lambda: sidecar.explain("udp-shop-db-dns")["last_resort"])
    sidecar.acknowledged("tcp-shop-db-80", A)
    assert reached(ingress) == {A}

    # The new pod has the port on which nothing listens, so only a retry can reach the old one.
    app.set([B], [{"name": "http", "port": 8081}], name="db-2")
    sidecar.acknowledged("tcp-shop-db-80", f"{B}:8081")
    assert {ingress.tcp(TCP) for _ in range(16)} == {A}
