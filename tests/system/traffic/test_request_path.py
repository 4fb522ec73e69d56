"""Hard cases for the request path: retries, reloads, canaries, affinity and limits."""

import collections
import time

import pytest

from tests.lab.apps import V6_A, V6_B, A, B, C, D, address
from tests.lab.load import Load
from tests.lab.pods import has_ipv6
from tests.lab.process import until


def test_new_pods_serve_while_the_controller_posts_nothing(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    posted = ingress.backends()
    with ingress.broken_config():
        for pod in (B, C):
            app.set([pod])
            sidecar.acknowledged(app.backend, pod)
            assert ingress.served(app.host) == {pod}
        assert ingress.backends() == posted


def test_the_second_of_two_changes_in_one_second_is_served(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    clock = ingress.fake_wall_clock(lab.shared / "clock")
    start()
    ingress.stop_wall_clock(clock)
    second = ingress.wall_clock()
    for pod in (B, C):
        app.set([pod])
        sidecar.acknowledged(app.backend, pod)
        assert ingress.served(app.host) == {pod}
    assert ingress.wall_clock() == second


@pytest.mark.parametrize("reload", ["alone", "for another's rules", "after a post without it"])
def test_a_draining_worker_retries_at_the_new_pod(lab, ingress, sidecar, start, reload):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    start()
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    if reload == "after a post without it":
        ingress.post([each for each in ingress.backends() if each["name"] != app.backend])
        until(lambda: sidecar.explain(app.backend)["departed"])
    if reload == "for another's rules":
        other.annotate({"whitelist-source-range": "192.0.2.0/24"})
        sidecar.let_rules_load()
    else:
        ingress.reload()
    draining = until(lambda: ingress.workers("is shutting down"))
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    response = drop()
    assert response.outcome == B
    assert int(response.headers["X-Worker"]) in draining


def test_a_removed_backend_is_forgotten_once_old_workers_are_gone(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(drain_seconds=1)
    assert app.backend in sidecar.control("entries").text
    app.delete("Ingress")
    ingress.sync()
    until(lambda: app.backend not in sidecar.control("entries").text)
    assert not sidecar.explain(app.backend)


def test_a_retry_survives_the_list_going_empty_and_back(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    survivor, loser = (lab.pods.hold(lambda path: ingress.get(app.host, path)) for _ in range(2))
    app.set([])
    sidecar.acknowledged(app.backend)
    assert ingress.served(app.host) == {503}
    assert loser().outcome in (500, 503)  # only the stock image's nginx can give 503 there
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert survivor().outcome == B


def test_a_retry_on_a_canary_stays_with_the_canary(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    canary = lab.app("canary", [B], {"canary": "true", "canary-by-header": "Try"}, host=main.host)
    start()
    drop = lab.pods.hold(lambda path: ingress.get(main.host, path, Try="always"))
    for pods in ([], [C]):
        canary.set(pods)
        sidecar.acknowledged(canary.backend, *pods)
        assert ingress.served(main.host) == {A}
    assert drop().outcome == C


def test_canary_rules_hold_through_an_empty_primary(lab, ingress, sidecar, start):
    main = lab.app("main", [A])
    rules = {"canary": "true", "canary-weight": 30, "canary-by-header": "Try"}
    canary = lab.app("canary", [C], rules, host=main.host)
    start()
    main.set([])
    sidecar.acknowledged(main.backend)
    assert ingress.served(main.host, Try="never") == {503}
    main.set([B])
    sidecar.acknowledged(main.backend, B)
    assert ingress.served(main.host, Try="always") == {C}
    canary.set([D])
    sidecar.acknowledged(canary.backend, D)
    assert ingress.served(main.host, Try="always") == {D}
    assert ingress.served(main.host, Try="never") == {B}
    counts = collections.Counter(each.outcome for each in ingress.responses(main.host, 500))
    assert counts.keys() == {B, D} and 220 < counts[D] < 380


def test_a_persistent_cookie_survives_scale_up_reorder_and_reload(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B], {"affinity": "cookie", "affinity-mode": "persistent"})
    start()
    first = ingress.get(app.host)
    cookie = first.headers["Set-Cookie"].partition(";")[0]
    many = [*map(address, range(20)), B, A]
    for pods in (many, [*reversed(many), C]):
        app.set(pods)
        sidecar.acknowledged(app.backend, *pods)
        assert ingress.served(app.host, Cookie=cookie) == {first.outcome}
    ingress.reload()
    assert ingress.served(app.host, Cookie=cookie) == {first.outcome}
    assert len(ingress.served(app.host, 20)) > 2


def test_the_primarys_pods_never_enter_a_custom_default_backend(lab, ingress, sidecar, start):
    lab.app("errors", [C], exposed=False)
    app = lab.app("web", [A], {"default-backend": "errors", "custom-http-errors": 503})
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    app.set([])
    sidecar.acknowledged(app.backend)
    assert ingress.served(app.host) == {C}
    left = sidecar.plane()["left_to_controller"]
    assert left["custom-default-backend-shop-errors"] == "default-backend"


@pytest.mark.skipif(not has_ipv6(), reason="this kernel has no IPv6")
def test_an_ipv6_pod_is_reached_before_and_after_a_reload(lab, ingress, sidecar, start):
    app = lab.app("web", [V6_A])
    start()
    assert ingress.served(app.host) == {V6_A}
    app.set([V6_B])
    sidecar.acknowledged(app.backend, V6_B)
    assert ingress.served(app.host) == {V6_B}
    ingress.reload()
    assert ingress.served(app.host) == {V6_B}
    assert sidecar.command("pause").returncode == 0
    assert ingress.served(app.host) == {V6_A}


def test_load_stays_even_under_many_pushes(lab, ingress, sidecar, start):
    steady = [A, B, C, D]
    app = lab.app("web", steady)
    start()
    counts = collections.Counter()
    for number in range(300):
        app.set([*steady, address(number)])
        sidecar.acknowledged(app.backend, *steady, address(number))
        counts.update(ingress.get(app.host).outcome for _ in range(3))
    assert all(120 < counts[pod] < 240 for pod in steady), counts


def test_a_full_dict_is_named_and_affects_no_other_backend(lab, ingress, sidecar, start):
    sidecar.set(dict_size="64k").install()
    small, large = lab.app("small", [A]), lab.app("large", [A])
    start()
    for part in range(4):
        large.set([address(1000 * part + n) for n in range(1000)], name=f"large-{part + 1}")
    until(lambda: len(sidecar.explain(large.backend)["our_list"]) == 4000)
    sidecar.reason(large.backend, "dict-full")
    assert sidecar.plane()["left_to_controller"][large.backend] == "dict-full"
    assert large.backend in sidecar.health()
    assert ingress.served(large.host) == {A}

    ingress.fill_dict()
    small.set([B])
    sidecar.acknowledged(small.backend, B)
    assert ingress.served(small.host) == {B}

    ingress.empty_dict()
    for part in range(4):
        large.set([C], name=f"large-{part + 1}")
    sidecar.acknowledged(large.backend, C)
    assert (ingress.served(large.host), sidecar.health()) == ({C}, "ok")


def test_wall_clock_steps_affect_neither_updates_nor_the_lease(lab, ingress, sidecar, start):
    offset = ingress.fake_wall_clock(lab.shared / "clock")
    sidecar.env |= ingress.env | {"FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    app = lab.app("web", [A])
    start(lease_seconds=8)
    epoch = sidecar.control("state").json["epoch"]
    for step, pod in ((7200, B), (-7200, C)):
        offset.write_text(f"{step:+}")
        until(lambda step=step: abs(max(ingress.wall_clock()) - time.time() - step) < 9)
        app.set([pod])
        sidecar.acknowledged(app.backend, pod)
        with Load(ingress.port, [app.host]) as load:
            time.sleep(1.5)
        assert load.outcomes() == {pod}
        state = sidecar.control("state").json
        assert state["epoch"] == epoch and 0 < state["lease_ms"] <= 8000
    sidecar.stop()
    offset.write_text("-20000")
    until(lambda: ingress.served(app.host) == {A})
