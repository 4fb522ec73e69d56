"""Addresses reach nginx before routes do. That must fail no request that stock would serve.

The controller acts only in `ingress.sync()`, so it is late everywhere else.
"""

import pytest

from tests.lab.apps import DRAINING, STOPPING, UNREADY, V6_A, A, B, C, D, address, endpoint
from tests.lab.load import Load
from tests.lab.pods import dns_name, has_ipv6
from tests.lab.process import until

SELECTOR = {"selector": {"app": "any"}}
CANARY = {"canary": "true", "canary-weight": 100}
BALANCERS = [
    {},
    {"load-balance": "ewma"},
    {"upstream-hash-by": "$host"},
    {"affinity": "cookie"},
]


def falls_back_on(sidecar, app, *pods):
    until(lambda: sidecar.explain(app.backend)["last_resort"] == [f"{p}:8080" for p in pods])
    until(lambda: not sidecar.plane()["pending"])


@pytest.mark.parametrize("deleted", [False, True], ids=["terminating", "then deleted"])
def test_blue_serves_until_the_controller_has_switched(lab, ingress, sidecar, start, deleted):
    blue = lab.app("blue", [A, B], spec=SELECTOR)
    green = lab.app("green", [C], exposed=False, host=blue.host)
    start(lease_seconds=60)
    with Load(ingress.port, [blue.host]) as load:
        blue.route_to(green)
        sidecar.knows_of("ingress shop/blue")
        blue.set([endpoint(A, DRAINING), endpoint(B, STOPPING)])
        falls_back_on(sidecar, blue, A, B)
        assert ingress.served(blue.host) == {A, B}  # as in stock
        if deleted:
            blue.delete("Service", "EndpointSlice")
            until(lambda: not sidecar.explain(blue.backend)["slices"])
            sidecar.stop()
            sidecar.start()  # only nginx's entry still knows of those pods
            assert ingress.served(blue.host) == {A, B}
    assert load.outcomes() == {A, B}
    ingress.sync()
    assert ingress.served(blue.host) == {C}


def test_scaling_to_zero_gives_the_old_pod_and_then_the_fallback(lab, ingress, sidecar, start):
    lab.app("fallback", [C], exposed=False)
    app = lab.app("web", [A], {"default-backend": "fallback"})
    start()
    app.set([endpoint(A, DRAINING)])
    falls_back_on(sidecar, app, A)
    assert ingress.served(app.host) == {A}
    ingress.sync()
    assert ingress.served(app.host) == {C}


def test_the_last_resort_ends_when_the_controller_drops_the_pod(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B])
    start(lease_seconds=60)
    app.set([endpoint(A, DRAINING)])
    falls_back_on(sidecar, app, A)
    assert ingress.served(app.host) == {A}
    answer = sidecar.get(f"/wait?backend={app.backend}&address={A}&state=out").json
    assert answer["remaining_traffic"] == ["last-resort"]
    with sidecar.process.frozen():  # so it is Lua that must notice
        ingress.sync()
        assert ingress.served(app.host) == {503}


@pytest.mark.parametrize("new_pods", [1, 4])
def test_a_retry_reaches_the_old_pod_if_the_new_ones_do_not_listen(
    lab, ingress, sidecar, start, new_pods
):
    apps = [lab.app(f"web{n}", [A], notes) for n, notes in enumerate(BALANCERS)]
    start()
    new = list(map(address, range(new_pods)))
    for pod in new:
        lab.pods.stop(pod)
    for app in apps:
        for old in (A, endpoint(A, DRAINING)):
            app.set([old, *new])
            sidecar.acknowledged(app.backend, *new, *[A] * (old == A))
            assert ingress.served(app.host) == {A}
    lab.pods.reset()
    for app in apps:
        until(lambda app=app: A not in ingress.served(app.host))  # after their next trial


def test_a_pod_that_has_left_the_slices_is_no_last_resort(lab, ingress, sidecar, start):
    apps = [lab.app(f"web{n}", [A, B], notes) for n, notes in enumerate(BALANCERS)]
    start()
    lab.pods.stop(C)
    for app in apps:
        app.set([endpoint(A, DRAINING), endpoint(B, DRAINING)])
        falls_back_on(sidecar, app, A, B)
        for pods, outcome in (([C, endpoint(B, DRAINING)], B), ([C], 502)):
            app.set(pods)
            falls_back_on(sidecar, app, *[B] * (outcome == B))
            assert ingress.served(app.host) == {outcome}


@pytest.mark.skipif(not has_ipv6(), reason="this kernel has no IPv6")
def test_a_retry_reaches_an_old_pod_with_an_ipv6_address(lab, ingress, sidecar, start):
    app = lab.app("web", [V6_A])
    start()
    lab.pods.stop(B)
    app.set([B], name="web-2")
    app.set([endpoint(V6_A, DRAINING)])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {V6_A}


def test_a_sticky_session_stays_with_its_crashed_pod_as_in_stock(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B, C], {"affinity": "cookie", "affinity-mode": "persistent"})
    start()
    cookie = ingress.cookie_of(app.host, A)
    app.set([A, B, endpoint(C, DRAINING)])
    sidecar.acknowledged(app.backend, A, B)
    lab.pods.stop(A)
    assert ingress.served(app.host, Cookie=cookie) == {502}


@pytest.mark.parametrize("notes", BALANCERS, ids=["round robin", "ewma", "hash", "sticky"])
def test_unready_pods_serve_as_in_stock_when_nothing_else_is_left(
    lab, ingress, sidecar, start, notes
):
    app = lab.app("web", [A, B], notes)
    start()
    stock = ingress.served(app.host, 40)
    app.set([endpoint(A, UNREADY), B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    app.set([endpoint(A, UNREADY), endpoint(B, UNREADY)])
    falls_back_on(sidecar, app, A, B)
    served = ingress.served(app.host, 40)
    assert served <= {A, B} if "load-balance" in notes else served == stock  # EWMA goes by timing
    ingress.sync()
    assert ingress.served(app.host) == {503}


@pytest.mark.parametrize("state", ["kept", "terminating"])
def test_an_address_that_another_service_shows_is_dropped(lab, ingress, sidecar, start, state):
    app, other = lab.app("web", [A, B], spec=SELECTOR), lab.app("other", [C])
    start()
    if state == "terminating":
        app.set([endpoint(A, DRAINING), endpoint(B, DRAINING)])
    app.delete("Service", "EndpointSlice")
    until(lambda: not sidecar.explain(app.backend)["slices"])
    sidecar.acknowledged(app.backend, A, B)
    other.set([A])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


def test_a_kept_pod_serves_again_once_it_is_ready_again(lab, ingress, sidecar, start):
    named = {"ports": [{"name": "http", "port": 80, "targetPort": "main"}]}
    app = lab.app("web", [B], spec=named)
    start()
    app.set([A, B, C])  # if the controller listed A, it would stay in use as in stock
    sidecar.acknowledged(app.backend, A, B, C)
    app.patch("Service", {"spec": {"ports": [named["ports"][0] | {"name": "web"}]}})
    sidecar.knows_of_service(app.backend)
    for pods, served in (([endpoint(A, UNREADY), B, C], {B, C}), ([A, B, C], {A, B, C})):
        app.set(pods)
        sidecar.acknowledged(app.backend, *served)
        assert ingress.served(app.host) == served


@pytest.mark.parametrize("change", ["weight 0", "deleted"])
def test_no_new_pod_enters_a_canary_whose_rules_are_unposted(lab, ingress, sidecar, start, change):
    main = lab.app("main", [A])
    canary = lab.app("canary", [B], CANARY, host=main.host)
    start(lease_seconds=60)
    canary.set([B, C])
    sidecar.acknowledged(canary.backend, B, C)
    with Load(ingress.port, [main.host]) as load:
        if change == "deleted":
            canary.delete("Ingress")
        else:
            canary.annotate({"canary-weight": 0})
        sidecar.knows_of("ingress shop/canary")
        canary.set([endpoint(B, STOPPING), C, D])
        sidecar.acknowledged(canary.backend, B, C)
        assert ingress.served(main.host) == {B, C}  # B stays in use, as in stock
        canary.set([C, D])
        sidecar.acknowledged(canary.backend, C)
        assert ingress.served(main.host) == {C}
        sidecar.stop()
        sidecar.start()
        assert ingress.served(main.host) == {C}
        canary.set([endpoint(C, STOPPING), D])
        sidecar.acknowledged(canary.backend)
        assert ingress.served(main.host) == {A}
    assert load.outcomes() - {B, C} == {A}
    sidecar.let_rules_load()
    assert ingress.served(main.host) == {A}
    if change == "weight 0":
        sidecar.acknowledged(canary.backend, D)


def test_the_side_that_loses_weight_shrinks_only_once_nginx_has_that_weight(
    lab, ingress, sidecar, start
):
    pods = list(map(address, range(10)))
    main = lab.app("main", pods)
    canary = lab.app("canary", [C], CANARY | {"canary-weight": 0}, host=main.host)
    start()
    canary.annotate({"canary-weight": 90})
    sidecar.knows_of("ingress shop/canary")
    main.set([pods[0], *(endpoint(pod, DRAINING) for pod in pods[1:])])
    until(lambda: sidecar.explain(main.backend)["behind_seconds"])
    assert ingress.served(main.host, 20) == set(pods)
    ingress.sync()
    assert ingress.served(main.host, 100) == {pods[0], C}


def test_a_canary_whose_header_value_is_posted_as_empty_gains_pods_once_it_has_loaded(
    lab, ingress, sidecar, start
):
    main = lab.app("main", [A])
    start()
    notes = CANARY | {"canary-by-header": "Try", "canary-by-header-value": "me@shop.test"}
    canary = lab.app("canary", [B], notes, host=main.host)
    sidecar.knows_of("ingress shop/canary")
    sidecar.let_rules_load()
    canary.set([C])
    sidecar.acknowledged(canary.backend, C)
    assert ingress.served(main.host) == {C}


@pytest.mark.parametrize("protocol", [True, False], ids=["and the protocol", "for the next pods"])
def test_a_new_target_port_comes_in_with_the_post(lab, ingress, sidecar, start, protocol):
    def ports():
        return {(each.outcome, each.headers["X-Port"]) for each in ingress.responses(app.host)}

    app = lab.app("web", [A])
    start(lease_seconds=60)
    if protocol:
        app.annotate({"backend-protocol": "HTTP"})
    app.patch("Service", {"spec": {"ports": [{"name": "http", "port": 80, "targetPort": 9090}]}})
    app.set([A, B], [{"name": "http", "port": 9090}])
    sidecar.sees(app.backend, B)
    assert ports() == {(A, "8080")}
    with sidecar.process.frozen():  # so it is Lua that must notice
        ingress.sync()
        assert ports() == {(A, "9090"), (B, "9090")}


def test_a_port_that_is_added_costs_no_session(lab, ingress, sidecar, start):
    pods = list(map(address, range(30)))
    app = lab.app("web", pods[:10], {"affinity": "cookie", "affinity-mode": "persistent"})
    for part in (1, 2):
        app.set(pods[10 * part :][:10], name=f"web-{part + 1}")
    start()
    sessions = {
        each.headers["Set-Cookie"].partition(";")[0]: each.outcome
        for each in ingress.responses(app.host, 20)
    }
    ports = [*app.service["spec"]["ports"], {"name": "metrics", "port": 9090}]
    app.patch("Service", {"spec": {"ports": ports}})
    lab.app("sentinel", exposed=False)  # the watch of Services keeps their order
    until(
        lambda: (
            sidecar.status()["watches"]["services"]["objects"] == len(lab.cluster.items("Service"))
        )
    )
    for part in range(3):
        app.set(pods[part::3], [*app.slice_ports, ports[1]], name=f"web-{part + 1}")
        dealt = {"name": f"web-{part + 1}", "problem": "", "used": pods[part::3], "left_out": {}}
        until(lambda dealt=dealt: dealt in sidecar.explain(app.backend)["slices"])
        sidecar.caught_up()
        assert {each: ingress.get(app.host, Cookie=each).outcome for each in sessions} == sessions


def test_a_pod_on_blues_node_and_another_port_does_not_end_its_draining(
    lab, ingress, sidecar, start
):
    blue = lab.app("blue", [A], spec=SELECTOR)
    green = lab.app("green", [C], exposed=False, host=blue.host)
    exporter = lab.app("exporter", [], namespace="bank")
    start()
    blue.route_to(green)
    blue.set([endpoint(A, DRAINING)])
    until(lambda: sidecar.explain(blue.backend)["behind_seconds"])
    exporter.set([A], [{"name": "http", "port": 9090}])
    sidecar.acknowledged(exporter.backend, f"{A}:9090")
    assert ingress.served(blue.host) == {A}


@pytest.mark.parametrize("pods", [1, 4])
def test_a_canarys_first_pods_fall_back_on_the_primary(lab, ingress, sidecar, start, pods):
    main = lab.app("main", [A])
    canary = lab.app("canary", [], CANARY, host=main.host)
    start()
    new = list(map(address, range(pods)))
    for pod in new:
        lab.pods.stop(pod)
    canary.set(new)
    sidecar.acknowledged(canary.backend, *new)
    assert ingress.served(main.host) == {A}
    lab.pods.reset()
    until(lambda: ingress.served(main.host) == set(new))  # after their next trial


def test_a_canary_that_is_deleted_before_its_pod_is_listed_keeps_none(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    canary = lab.app("canary", [], CANARY, host=main.host)
    start()
    canary.set([C])
    until(lambda: ingress.served(main.host) == {C})
    canary.delete("Service", "EndpointSlice")  # so no event will tell when its pod stops
    until(lambda: not sidecar.explain(canary.backend)["slices"])
    sidecar.caught_up()
    assert ingress.served(main.host) == {A}
    sidecar.command("pause")
    assert ingress.served(main.host) == {A}  # stock does the same


@pytest.mark.parametrize("notes", BALANCERS, ids=["round robin", "ewma", "hash", "sticky"])
def test_a_terminating_canary_serves_only_what_its_primary_cannot(
    lab, ingress, sidecar, start, notes
):
    main = lab.app("main", [A], notes)
    canary = lab.app("canary", [C], CANARY | {"canary-by-header": "Try"}, host=main.host)
    start()
    canary.set([endpoint(C, DRAINING)])
    falls_back_on(sidecar, canary, C)
    assert ingress.served(main.host) == {A}
    lab.pods.stop(B)
    for pods, ready, others in (([B], [B], 502), ([], [], 503)):
        main.set(pods)
        sidecar.acknowledged(main.backend, *ready)
        assert ingress.served(main.host) == {C}
        assert ingress.served(main.host, Try="never") == {others}
    main.set([endpoint(A, DRAINING)])
    falls_back_on(sidecar, main, A)
    assert ingress.served(main.host) == {C}
    lab.pods.stop(C)
    assert ingress.served(main.host) == {A}


def test_an_emptied_primary_that_becomes_an_external_name_serves(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    lab.app("canary", [C], CANARY | {"canary-weight": 0}, host=main.host)
    start()
    main.set([])
    sidecar.acknowledged(main.backend)
    assert ingress.served(main.host) == {503}
    backends = ingress.backends()
    (primary,) = [each for each in backends if each["name"] == main.backend]
    primary["service"]["spec"] = {"type": "ExternalName"}
    primary["endpoints"] = [{"address": dns_name(B), "port": "8080"}]
    ingress.post(backends)
    until(lambda: ingress.served(main.host) == {B})


def test_an_emptied_primary_leaves_its_canary_serving(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    lab.app("canary", [C], CANARY | {"canary-by-header": "Try"}, host=main.host)
    start()
    main.set([])
    sidecar.acknowledged(main.backend)
    assert (ingress.served(main.host), ingress.served(main.host, Try="never")) == ({C}, {503})
    assert sidecar.command("pause").returncode == 0
    assert ingress.served(main.host, Try="never") == {A}
