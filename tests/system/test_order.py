"""Addresses land before routes do. That must fail no request that stock would serve.

The controller acts only in `ingress.sync()`, so it is late everywhere else.
"""

import pytest

from tests.lab.apps import DRAINING, STOPPING, UNREADY, V6_A, A, B, C, D, address, endpoint
from tests.lab.load import Load
from tests.lab.pods import dns_name, has_ipv6
from tests.lab.process import until
from tests.lab.sidecar import CLUSTER_RULES, OWN_RULES, account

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
        blue.set([endpoint(A, DRAINING), endpoint(B, STOPPING)])
        falls_back_on(sidecar, blue, A, B)
        if deleted:
            blue.delete("Service", "EndpointSlice")
            sidecar.reason(blue.backend, "service-gone")
            sidecar.stop()
            sidecar.start()  # only nginx's entry still knows that those pods were terminating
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
    app.set([endpoint(A, DRAINING), endpoint(B, UNREADY)])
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
        assert A not in ingress.served(app.host)


def test_after_a_new_selector_the_last_try_goes_to_the_pod_that_had_not_exited(
    lab, ingress, sidecar, start
):
    apps = [lab.app(f"web{n}", [A, B, C], notes) for n, notes in enumerate(BALANCERS)]
    start()
    new = list(map(address, range(3)))
    for pod in (A, B, *new):
        lab.pods.stop(pod)
    for app in apps:
        for terminating in ([A, B, C], [C]):
            app.set([endpoint(pod, DRAINING) for pod in terminating])
            falls_back_on(sidecar, app, *terminating)
        app.set(new)
        sidecar.acknowledged(app.backend, *new)
        assert ingress.served(app.host) == {C}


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
    first = next(each for each in ingress.responses(app.host, 40) if each.outcome == A)
    app.set([A, B, endpoint(C, DRAINING)])
    sidecar.acknowledged(app.backend, A, B)
    lab.pods.stop(A)
    assert ingress.served(app.host, Cookie=first.headers["Set-Cookie"].partition(";")[0]) == {502}


def test_the_only_pod_gets_no_request_once_it_is_unready(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([endpoint(A, UNREADY)])
    sidecar.acknowledged(app.backend)
    assert ingress.served(app.host) == {503}


@pytest.mark.parametrize("state", ["kept", "terminating"])
def test_an_address_that_another_service_shows_is_dropped(lab, ingress, sidecar, start, state):
    app, other = lab.app("web", [A, B], spec=SELECTOR), lab.app("other", [C])
    start()
    if state == "terminating":
        app.set([endpoint(A, DRAINING), endpoint(B, DRAINING)])
    app.delete("Service", "EndpointSlice")
    sidecar.reason(app.backend, "service-gone")
    sidecar.acknowledged(app.backend, A, B)
    if state == "terminating":
        falls_back_on(sidecar, app, A, B)
    other.set([A])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


def test_a_kept_pod_serves_again_once_it_is_ready_again(lab, ingress, sidecar, start):
    named = {"ports": [{"name": "http", "port": 80, "targetPort": "main"}]}
    app = lab.app("web", [A, B], spec=named)
    start()
    app.patch("Service", {"spec": {"ports": [named["ports"][0] | {"name": "web"}]}})
    sidecar.reason(app.backend, "port-mismatch")
    for pods, served in (([endpoint(A, UNREADY), B], {B}), ([A, B], {A, B})):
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
            ingresses = sidecar.status()["ingresses"]["objects"]
            canary.delete("Ingress")
            until(lambda: sidecar.status()["ingresses"]["objects"] < ingresses)
        else:
            canary.annotate({"canary-weight": 0})
        canary.set([C, D])
        sidecar.reason(canary.backend, "canary-hold")
        assert ingress.served(main.host) == {C}
        sidecar.stop()
        sidecar.start()
        assert ingress.served(main.host) == {C}
        canary.set([D])
        sidecar.acknowledged(canary.backend)
        assert ingress.served(main.host) == {A}
    assert load.outcomes() - {B, C} == {A}
    ingress.sync()
    assert ingress.served(main.host) == {A}
    if change == "weight 0":
        sidecar.acknowledged(canary.backend, D)


def test_a_worker_with_other_canary_rules_uses_no_early_pod(lab, ingress, sidecar, start):
    """The weight went up and down again, and the post from in between arrives last."""
    main = lab.app("main", [A])
    canary = lab.app("canary", [B], CANARY | {"canary-weight": 0}, host=main.host)
    start(lease_seconds=60)
    canary.set([B, C])
    sidecar.acknowledged(canary.backend, B, C)
    backends = ingress.backends()
    (policy,) = [b["trafficShapingPolicy"] for b in backends if b["name"] == canary.backend]
    policy["weight"] = 100
    with sidecar.process.frozen():  # so it is Lua that must notice
        ingress.post(backends)
        assert ingress.served(main.host) == {B}
    sidecar.reason(canary.backend, "canary-hold")
    assert ingress.served(main.host) == {B}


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
    assert ingress.served(main.host) == set(new)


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
    main.set([endpoint(A, UNREADY)])
    sidecar.acknowledged(main.backend)
    assert (ingress.served(main.host), ingress.served(main.host, Try="never")) == ({C}, {503})
    assert sidecar.command("pause").returncode == 0
    assert ingress.served(main.host, Try="never") == {A}


def test_without_ingresses_doctor_says_so_and_all_else_works(lab, ingress, sidecar, start):
    rules = [each for each in CLUSTER_RULES if each["resources"] != ["ingresses"]]
    token = account(lab.cluster, "no-ingresses", rules, OWN_RULES)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    main = lab.app("main", [A])
    canary = lab.app("canary", [B], CANARY, host=main.host)
    start(audit_seconds=1)
    canary.set([C])
    sidecar.acknowledged(canary.backend, C)
    assert (ingress.served(main.host), sidecar.health()) == ({C}, "ok")
    until(lambda: sidecar.metric("audits_total"))
    doctor = sidecar.command("doctor").stdout
    assert "no permission to list ingresses" in doctor and "but the canary hold" in doctor
