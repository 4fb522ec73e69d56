"""Hard cases for which Service and port a backend means, judged by requests through nginx."""

import time

import pytest

from tests.lab import REAL_CONTROLLER
from tests.lab.apps import A, App, B, C, D
from tests.lab.load import Load
from tests.lab.pods import dns_name
from tests.lab.process import until

HEADLESS = {"clusterIP": "None"}


def ports(*rows):
    return {"ports": [dict(zip(("name", "port", "targetPort"), row, strict=True)) for row in rows]}


def ports_served(ingress, app):
    return {each.headers["X-Port"] for each in ingress.responses(app.host)}


def test_a_selector_that_matches_nothing_gives_503(lab, ingress, sidecar, start):
    lab.cluster.start_slice_controller()
    app = lab.app("web", None, spec={"selector": {"app": "web"}})
    app.start_pod(A)
    until(lambda: any(each["endpoints"] for each in lab.cluster.items("EndpointSlice", "shop")))
    start()
    assert ingress.served(app.host) == {A}
    app.patch("Service", {"spec": {"selector": {"app": "nothing"}}})
    sidecar.acknowledged(app.backend)
    assert ingress.served(app.host) == {503}


def test_a_change_of_only_the_slices_port_is_used(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([A], [{"name": "http", "port": 9090}])
    sidecar.acknowledged(app.backend, f"{A}:9090")
    assert ports_served(ingress, app) == {"9090"}


def test_pods_without_the_named_port_are_skipped(lab, ingress, sidecar, start):
    lab.cluster.start_slice_controller()
    app = lab.app("web", None, spec={"selector": {"app": "web"}, **ports(("http", 80, "http"))})
    start()
    app.start_pod(A, port_name="other")
    app.start_pod(B)
    until(lambda: any(A in each["left_out"] for each in sidecar.explain(app.backend)["slices"]))
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


@pytest.mark.parametrize("first", ["Service", "slice"])
def test_a_renamed_port_never_empties_the_backend(lab, ingress, sidecar, start, first):
    app = lab.app("web", [A], spec=ports(("http", 80, "main")))
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    steps = [
        lambda: app.patch("Service", {"spec": ports(("web", 80, "main"))}),
        lambda: app.set([B], [{"name": "web", "port": 8080}]),
    ]
    with Load(ingress.port, [app.host]) as load:
        steps.pop(first == "slice")()
        sidecar.knows_of_service(app.backend)
        assert ingress.served(app.host) == {B}
        steps.pop()()
        assert ingress.served(app.host) == {B}
        ingress.sync()
        sidecar.reason(app.backend, None)
        assert ingress.served(app.host) == {B}
    assert load.outcomes() == {B}


@pytest.mark.parametrize("change", ["port", "name", "name, slices first"])
def test_the_old_backend_serves_until_the_reload(lab, ingress, sidecar, start, change):
    old = lab.app("web", [A], spec={"selector": {"app": "web"}})
    start(lease_seconds=60)
    old.set([B])
    sidecar.acknowledged(old.backend, B)
    with Load(ingress.port, [old.host]) as load:
        old.delete("Ingress")
        if change == "port":
            old.patch("Service", {"spec": ports(("http", 81, 8080))})
            App(lab.cluster, "web", port=81).expose()
            sidecar.knows_of_service(old.backend)
        else:
            lab.app("renamed", [B], host=old.host)
            for kind in ("Service", "EndpointSlice")[:: 1 if change == "name" else -1]:
                old.delete(kind)
                sidecar.knows_of_service(old.backend)
            until(lambda: not sidecar.explain(old.backend)["slices"])
        sidecar.stop()
        sidecar.start()  # nothing in the cluster says any more what the list was
        assert ingress.served(old.host) == {B}
    assert load.outcomes() == {B}
    ingress.sync()
    assert ingress.served(old.host) == {B}


def test_a_kept_list_ends_when_the_controller_changes_the_backend(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.patch("Service", {"spec": ports(("other", 81, 8081))})
    sidecar.knows_of_service(app.backend)
    assert ingress.served(app.host) == {A}
    ingress.sync()
    sidecar.caught_up()
    assert ingress.served(app.host) == {503}


def test_a_target_port_that_is_also_a_port_gets_the_controllers_choice(
    lab, ingress, sidecar, start
):
    app = lab.app("web", None, spec=ports(("a", 80, 8080), ("b", 8080, 9090)), port=8080)
    app.slice_ports = [{"name": "a", "port": 8080}, {"name": "b", "port": 9090}]
    app.set([A])
    ingress.sync()
    stock = ports_served(ingress, app)
    sidecar.start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ports_served(ingress, app) == stock == {"8080"}


@pytest.mark.parametrize("headless", [False, True], ids=["cluster IP", "headless"])
def test_colliding_names_serve_only_the_confirmed_service(lab, ingress, sidecar, start, headless):
    specs = [HEADLESS | {"selector": {"app": each}} if headless else None for each in "xy"]
    mine = lab.app("b-c", [A], spec=specs[0], namespace="a")
    other = lab.app("c", [C], spec=specs[1], namespace="a-b", exposed=False, host=mine.host)
    assert mine.backend == other.backend
    start(lease_seconds=60)
    mine.set([B])
    sidecar.acknowledged(mine.backend, B)
    with Load(ingress.port, [mine.host]) as load:
        other.set([D])
        mine.delete("Service")
        sidecar.knows_of_service(mine.backend)
        assert ingress.served(mine.host) == {B}
    assert load.outcomes() == {B}

    mine.delete("Ingress")
    other.expose()
    with sidecar.process.frozen():  # so it is Lua that must notice
        assert sidecar.control("state").json["lease_ms"]
        ingress.sync()
        assert ingress.served(mine.host) == {D}
    sidecar.let_rules_load()
    other.set([C])
    sidecar.acknowledged(other.backend, C)
    assert ingress.served(mine.host) == {C}


def test_headless_twins_stay_with_the_controller(lab, ingress, sidecar, start):
    mine = lab.app("b-c", [A], spec=HEADLESS, namespace="a")
    start()
    assert sidecar.holds(mine.backend, A)
    lab.app("c", [C], spec=HEADLESS, namespace="a-b", exposed=False)
    sidecar.reason(mine.backend, "ambiguous")
    services = sidecar.status()["watches"]["services"]["objects"]
    mine.delete("Service")
    until(lambda: sidecar.status()["watches"]["services"]["objects"] < services)
    assert sidecar.plane()["left_to_controller"][mine.backend] == "ambiguous"
    assert ingress.served(mine.host) == {A}


def test_a_recreated_service_is_followed_without_a_step_back(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.set([D])
    sidecar.acknowledged(app.backend, D)
    with Load(ingress.port, [app.host]) as load:
        app.delete("Service")
        sidecar.knows_of_service(app.backend)
        app.create([B], exposed=False)
        sidecar.sees(app.backend, B)
        assert ingress.served(app.host) == {D}  # it may have other ports, so it waits for the post
        ingress.sync()
        sidecar.acknowledged(app.backend, B)
    assert load.outcomes() == {D, B}
    app.set([C])
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host) == {C}
    assert sidecar.explain(app.backend)["controller_list"] == [f"{B}:8080"]


def test_service_upstream_keeps_the_cluster_ip(lab, ingress, sidecar, start):
    always, later = lab.app("always", [A], {"service-upstream": "true"}), lab.app("later", [A])
    start(lease_seconds=30)
    always.set([B])
    later.set([B])
    sidecar.acknowledged(later.backend, B)
    later.annotate({"service-upstream": "true"})
    with sidecar.process.frozen():  # so it is Lua that must notice
        ingress.sync()
        assert ingress.served(later.host) == {later.service["spec"]["clusterIP"]}
    for app in (always, later):
        sidecar.reason(app.backend, "service-upstream")
        assert ingress.served(app.host) == {app.service["spec"]["clusterIP"]}


def test_an_external_name_that_becomes_a_cluster_ip_serves_pods(lab, ingress, sidecar, start):
    app = lab.app("web", None, spec={"type": "ExternalName", "externalName": dns_name(C)})
    start()
    until(lambda: ingress.served(app.host) == {C})
    assert sidecar.plane()["left_to_controller"][app.backend] == "external-name"
    workers = ingress.workers()
    app.patch("Service", {"spec": {"type": "ClusterIP", "externalName": None}})
    app.set([A])
    ingress.sync()
    sidecar.acknowledged(app.backend, A)
    with Load(ingress.port, [app.host]) as load:
        time.sleep(5)
    assert load.outcomes() == {A}
    assert REAL_CONTROLLER or ingress.workers() == workers  # a reload would hide the fault
