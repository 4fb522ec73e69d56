"""The main job, judged by requests through nginx."""

from tests.lab.apps import A, B, C, address
from tests.lab.load import Load
from tests.lab.process import until

BALANCERS = {
    "round robin": {},
    "ewma": {"load-balance": "ewma"},
    "hash": {"upstream-hash-by": "$http_key"},
    "subset hash": {"upstream-hash-by": "$http_key", "upstream-hash-by-subset": "true"},
    "sticky balanced": {"affinity": "cookie", "affinity-mode": "balanced"},
    "sticky persistent": {"affinity": "cookie", "affinity-mode": "persistent"},
}


def test_the_request_after_an_acknowledgement_uses_the_new_list(lab, ingress, sidecar, start):
    apps = [lab.app(f"web{n}", [A], notes) for n, notes in enumerate(BALANCERS.values())]
    start()
    workers = ingress.workers()
    for app in apps:
        for pod in map(address, range(5)):
            app.set([pod])
            sidecar.acknowledged(app.backend, pod)
            assert ingress.served(app.host, 2) == {pod}
    assert ingress.workers() == workers


def test_each_balancer_keeps_its_own_rule(lab, ingress, sidecar, start):
    names = ("hash", "subset hash", "sticky balanced", "sticky persistent", "round robin")
    apps = [lab.app(f"web{n}", [A], BALANCERS[name]) for n, name in enumerate(names)]
    hashed, subset, balanced, persistent, plain = apps
    start()
    pods = set(map(address, range(9)))
    for app in apps:
        app.set(sorted(pods))
        sidecar.acknowledged(app.backend, *pods)
    assert ingress.served(plain.host, 9) == pods
    by_key = [ingress.served(hashed.host, Key=str(key)) for key in range(20)]
    assert all(len(each) == 1 for each in by_key) and len(set().union(*by_key)) > 1
    assert len(ingress.served(subset.host, 60, Key="k")) == 3
    for app in (balanced, persistent):
        first = ingress.get(app.host)
        cookie = first.headers["Set-Cookie"].partition(";")[0]
        assert first.outcome in pods
        assert ingress.served(app.host, Cookie=cookie) == {first.outcome}


def test_real_pods_roll_through_the_real_slice_controller(lab, ingress, sidecar, start):
    lab.cluster.start_slice_controller()
    app = lab.app("web", None, spec={"selector": {"app": "web"}})
    app.start_pod(A)
    until(lambda: any(each["endpoints"] for each in lab.cluster.items("EndpointSlice", "shop")))
    start()
    app.start_pod(B)
    sidecar.acknowledged(app.backend, A, B)
    app.set_ready(A, False)
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    assert sidecar.metric("event_to_ack_seconds_count") == 2


def test_an_older_list_never_comes_back(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=60)
    old = ingress.backends()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    with Load(ingress.port, [app.host]) as load:
        ingress.sync()
        ingress.post(old)
        assert ingress.backends() == old
        ingress.reload()
        assert ingress.served(app.host) == {B}
        sidecar.stop()
        sidecar.start()
        ingress.post(old)
        until(lambda: len({sample.worker for sample in load.samples}) > 2)
    assert load.outcomes() == {B}
    assert sidecar.plane()["entries_pushed"] == 0  # the new sidecar found nothing to replace


def test_a_backend_added_with_an_outdated_list_is_corrected(lab, ingress, sidecar, start):
    app = lab.app("late", [A])
    ingress.sync()
    outdated = ingress.backends()
    ingress.post([each for each in outdated if each["name"] != app.backend])
    app.set([B])
    sidecar.start()
    assert ingress.served(app.host) == {503}
    ingress.post(outdated)
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}


def test_no_change_from_the_controller_is_lost(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    start()
    main.set([B])
    sidecar.acknowledged(main.backend, B)
    lab.app("canary", [C], {"canary": "true", "canary-weight": 100}, host=main.host)
    added = lab.app("added", [A])
    ingress.sync()
    assert ingress.served(main.host) == {C}
    assert ingress.served(added.host) == {A}


def test_a_killed_sidecar_leaves_nginx_on_the_controllers_lists(lab, ingress, sidecar, start):
    moved, emptied = lab.app("moved", [A]), lab.app("emptied", [A])
    start(lease_seconds=5)
    moved.set([B])
    emptied.set([])
    sidecar.acknowledged(emptied.backend)
    assert (ingress.served(moved.host), ingress.served(emptied.host)) == ({B}, {503})
    with Load(ingress.port, [moved.host]) as load:
        sidecar.stop()
        assert 0 < sidecar.control("state").json["lease_ms"] <= 5000
        until(lambda: sidecar.control("state").json["lease_ms"] == 0)
        assert ingress.served(moved.host) == ingress.served(emptied.host) == {A}
    assert load.outcomes() == {A, B}
    moved.set([C])
    ingress.sync()
    assert ingress.served(moved.host) == {C}


def test_changes_that_pile_up_leave_together(lab, ingress, sidecar, start):
    apps = lab.cluster.each(lambda n: lab.app(f"web{n}", [A]), range(50))
    start(lease_seconds=60)
    before = sidecar.plane()
    with ingress.workers_frozen():
        lab.cluster.each(lambda app: app.set([B]), apps)
        until(lambda: sidecar.plane()["pending"] == 50)
    for app in apps:
        sidecar.acknowledged(app.backend, B)
    after = sidecar.plane()
    assert after["pushes"] - before["pushes"] <= 2
    assert after["entries_pushed"] - before["entries_pushed"] == 50
    assert {ingress.get(app.host).outcome for app in apps} == {B}


def test_an_event_that_changes_no_list_pushes_no_entry(lab, ingress, sidecar, start):
    app, marker = lab.app("web", [A, B]), lab.app("marker", [A])
    start()
    before = sidecar.plane()["entries_pushed"]
    app.set([B, A])
    app.set([B, A, {"addresses": [C], "conditions": {"ready": False}}])
    app.patch("Service", {"metadata": {"labels": {"colour": "blue"}}})
    lab.app("unexposed", [C], exposed=False)
    marker.set([B])
    sidecar.acknowledged(marker.backend, B)
    assert sidecar.plane()["entries_pushed"] == before + 1
    assert ingress.served(app.host) == {A, B}


def test_bystanders_are_neither_rebuilt_nor_failed(lab, ingress, sidecar, start):
    bystanders = [lab.app(f"web{n}", [A, B], notes) for n, notes in enumerate(BALANCERS.values())]
    restless = lab.app("restless", [A])
    start()
    with Load(ingress.port, [app.host for app in bystanders]) as load:
        restless.delete("Service", "EndpointSlice")
        ingress.sync()
        without = ingress.backends()
        assert ingress.served(restless.host) == {503}
        restless.create([C], exposed=False)
        ingress.sync()
        restored = ingress.backends()

        # The real controller also reloads for this, so the rebuilds are counted on its posts alone.
        ingress.post(restored)
        ingress.builds()
        ingress.post(without)
        ingress.post(restored)
        restless.set([B])
        sidecar.acknowledged(restless.backend, B)
        assert ingress.served(restless.host) == {B}
    assert load.outcomes() == {A, B}
    for builds in ingress.builds():
        assert {name for name in builds if name.startswith("shop-")} == {restless.backend}
