"""Behind a slow controller, a rule that has yet to load fails no request that it does not concern.

Nor does it make the requests that it does concern fare worse than in stock.
"""

import collections
import time

import pytest

from tests.lab.apps import DRAINING, STOPPING, A, B, C, D, address, rule
from tests.lab.load import Load
from tests.lab.process import until
from tests.lab.scene import pod

# It guards the route, and lets the lab's clients in.
GUARD = {"whitelist-source-range": "127.0.0.0/8"}
SNIPPETS = {"allow_snippet_annotations": "true", "annotations_risk_level": "Critical"}


def pods(addresses, conditions=None):
    return [pod(each, conditions) for each in addresses]


def roll(scene, app, old=A, new=B):
    """Replaces the app's only pod. The old one exits when nginx can know that it is leaving."""
    app.set([pod(old), pod(new)])
    app.set([pod(old, DRAINING), pod(new)])
    scene.catch_up()
    scene.lab.pods.crash(old)
    app.set([pod(new)])
    scene.catch_up()


def first_tries(ingress, host, times):
    return collections.Counter(each.tried[0] for each in ingress.responses(host, times))


def test_a_selector_that_goes_back_takes_the_requests_with_it(lab, ingress, scene):
    blue, green = (A, B), (C, D)
    app = lab.app("web", pods(blue), spec={"selector": {"colour": "blue"}})

    def select(colour, addresses):
        app.patch("Service", {"spec": {"selector": {"colour": colour}}})
        app.set(pods(addresses))
        scene.catch_up()

    scene.start()
    scene.begin_sync()
    select("green", green)
    assert ingress.served(app.host) == set(green)
    app.annotate(GUARD)
    scene.catch_up()
    select("blue", blue)
    assert ingress.served(app.host) == set(blue)
    lab.pods.crash(*green)
    assert {tuple(each.tried) for each in ingress.responses(app.host)} == {(A,), (B,)}


def test_blue_serves_until_each_worker_has_read_the_post_with_green(lab, ingress, scene):
    app = lab.app("web", [pod(A)])
    scene.start()
    scene.begin_sync()
    app.annotate(GUARD)
    scene.catch_up()
    app.set([pod(B)])  # as after a switch of the selector: the old pod goes on serving
    scene.catch_up()
    with Load(ingress.port, [app.host]) as load:
        assert ingress.served(app.host) == {A}
        scene.finish()
        until(lambda: ingress.served(app.host) == {B})
    assert load.outcomes() == {A, B}


def test_old_pods_share_the_load_while_their_successors_are_withheld(lab, ingress, scene):
    old, new = [address(n) for n in range(8)], [address(n) for n in range(8, 16)]
    app = lab.app("web", pods(old))
    scene.start()
    scene.begin_sync()
    app.annotate(GUARD)
    scene.catch_up()
    app.set([*pods(old[:6], DRAINING), *pods(old[6:]), *pods(new)])
    app.set([*pods(old[:6], STOPPING), *pods(old[6:], DRAINING), *pods(new)])
    scene.catch_up()
    served = collections.Counter(each.outcome for each in ingress.responses(app.host, 80))
    assert set(served) == set(old)
    # As in stock, no pod has to carry twice its share.
    assert [each for each in old if served[each] >= 2 * served.total() / len(old)] == []


def add_ingress(host, path="/", service="other", annotations=None):
    def change(scene, app):
        rules = [rule(host or app.host, service, 80, path, "ImplementationSpecific")]
        scene.expose("new", rules, annotations)

    return change


def add_path(_, app):
    rules = [rule(app.host, "web"), rule(app.host, "other", 80, "/new")]
    app.patch("Ingress", {"spec": {"rules": rules}})


def add_metrics_port(_, app):
    ports = [*app.service["spec"]["ports"], {"name": "metrics", "port": 9090}]
    app.patch("Service", {"spec": {"ports": ports}})
    app.slice_ports.append({"name": "metrics", "port": 9090})


SOLVER = {"whitelist-source-range": "0.0.0.0/0,::/0"}
HOST = "app.shop.test"
# Each has the host of the app's Ingress, and what changes beside the app's rollout.
BESIDE_A_ROLLOUT = {
    "a host beneath its wildcard": ("*.shop.test", add_ingress("review.shop.test")),
    "a host beside its catch-all": (None, add_ingress("review.other.test")),
    "a user's path": (HOST, add_ingress(None, "/users/alice")),
    "a solver": (HOST, add_ingress(None, "/.well-known/acme-challenge/token", "other", SOLVER)),
    "a customer's Ingress": (HOST, add_ingress("customer.test", service="web")),
    "CORS": (HOST, lambda _, app: app.annotate({"enable-cors": "true"})),
    "a rate limit": (HOST, lambda _, app: app.annotate({"limit-rps": 1000})),
    "a path of its own": (HOST, add_path),
    "use-gzip": (HOST, lambda scene, _: scene.ingress.configure(use_gzip="true")),
    "a metrics port": (HOST, add_metrics_port),
}


@pytest.mark.parametrize("case", BESIDE_A_ROLLOUT)
def test_a_change_beside_a_rollout_fails_no_request(lab, ingress, scene, case):
    host, change = BESIDE_A_ROLLOUT[case]
    app = lab.app("web", [pod(A)], exposed=False, host=HOST)
    lab.app("other", [pod(D)], exposed=False)
    scene.expose("web", [rule(host, "web")])
    scene.start()
    assert ingress.served(HOST) == {A}
    scene.begin_sync()
    change(scene, app)
    scene.catch_up()
    roll(scene, app)
    assert ingress.served(HOST) == {B}


def test_a_tls_block_beside_a_rollout_fails_no_request_over_https(lab, ingress, scene):
    """Pods are withheld from plain HTTP, as the block will have it redirected."""
    app = lab.app("web", [pod(A)])
    ingress.serves_https = True
    scene.start()
    assert ingress.get_https(app.host).outcome == A
    scene.begin_sync()
    app.patch("Ingress", {"spec": {"tls": [{"hosts": [app.host], "secretName": "web"}]}})
    scene.catch_up()
    roll(scene, app)
    assert {ingress.get_https(app.host).outcome for _ in range(8)} == {B}


def test_a_name_for_the_port_beside_a_rollout_fails_no_request(lab, ingress, scene):
    port = {"port": 80, "targetPort": 8080}
    app = lab.app("web", None, spec={"ports": [port]})
    app.slice_ports = [{"name": "", "port": 8080}]
    app.set([pod(A)])
    scene.start()
    assert ingress.served(app.host) == {A}
    scene.begin_sync()
    app.patch("Service", {"spec": {"ports": [port | {"name": "http"}]}})
    app.slice_ports = [{"name": "http", "port": 8080}]
    app.set([pod(A)])
    roll(scene, app)
    assert ingress.served(app.host) == {B}


def test_the_promotion_of_a_canary_fails_no_request(lab, ingress, scene):
    stable = lab.app("web", [pod(A)], spec={"selector": {"revision": "1"}})
    canary = lab.app("next", [pod(B)], {"canary": "true", "canary-weight": 20}, host=stable.host)
    scene.start()
    scene.begin_sync()
    canary.annotate({"canary-weight": 100})
    stable.patch("Service", {"spec": {"selector": {"revision": "2"}}})
    stable.set([pod(B)])
    canary.annotate({"canary-weight": 0})
    scene.catch_up()
    lab.pods.crash(A)
    assert ingress.served(stable.host, 20) == {B}


def test_a_rollback_behind_a_broken_snippet_holds_back_no_pod(lab, ingress, scene):
    app = lab.app("web", [pod(A)])
    ingress.configure(**SNIPPETS)
    scene.start()
    scene.break_config()
    scene.linger()  # so that the last reload is clearly older than the edit
    app.annotate(GUARD)
    scene.catch_up()
    app.annotate(dict.fromkeys(GUARD))
    roll(scene, app)
    assert A in scene.listed(app)
    assert ingress.served(app.host) == {B}


def test_a_reload_that_may_have_a_rolled_back_rule_brings_the_old_pods_back(lab, ingress, scene):
    app = lab.app("web", [pod(A)])
    scene.start()
    scene.begin_sync()
    scene.linger()  # so that the last reload is clearly older than the edit
    app.annotate(GUARD)
    scene.catch_up()
    app.annotate(dict.fromkeys(GUARD))
    app.set([pod(A, DRAINING), pod(B)])
    scene.catch_up()
    until(lambda: ingress.served(app.host) == {B})
    workers = ingress.workers()
    scene.next_sync()
    ingress.await_new_workers(workers)
    assert scene.listed(app) == {A}
    assert ingress.served(app.host) == {A}
    scene.finish()
    assert ingress.served(app.host) == {B}


def test_an_early_pod_outlasts_a_pause_behind_a_broken_snippet(lab, ingress, sidecar, scene):
    app = lab.app("web", [pod(A)])
    ingress.configure(**SNIPPETS)
    scene.start()
    scene.break_config()
    roll(scene, app)
    app.annotate(GUARD)
    scene.catch_up()
    assert ingress.served(app.host) == {B}
    assert sidecar.command("pause").returncode == 0
    until(lambda: ingress.served(app.host) == {502})
    time.sleep(3)
    assert sidecar.command("resume").returncode == 0
    until(lambda: sidecar.health() == "ok")
    scene.catch_up()
    assert ingress.served(app.host) == {B}


def test_a_covered_request_never_reaches_another_namespaces_pod(lab, ingress, scene):
    app, bank = lab.app("web", [pod(A)]), lab.app("web", namespace="bank")
    scene.start()
    scene.begin_sync()
    app.annotate(GUARD)
    scene.catch_up()
    app.set([pod(B)])
    bank.set([pod(A, uid="the bank's")])
    scene.catch_up()
    reached = lab.pods.count(A, B)
    assert ingress.served(app.host) - {502, 503} == set()
    assert reached() == [0, 0]


def test_early_pods_serve_on_while_their_service_is_made_again(lab, ingress, scene):
    app = lab.app("web", [pod(A)])
    scene.start()
    scene.begin_sync()
    roll(scene, app)
    for step in (
        lambda: app.delete("Service"),
        lambda: app.delete("EndpointSlice"),
        app.create_service,
        lambda: app.set([pod(B)]),
    ):
        step()
        scene.catch_up()
        assert ingress.served(app.host) == {B}


def test_pods_that_exited_before_an_edit_fail_no_covered_request(lab, ingress, scene):
    old = [address(n) for n in range(4)]
    app = lab.app("web", pods(old))
    scene.start()
    scene.begin_sync()
    app.set([*pods(old, STOPPING), *pods((A, B))])
    scene.catch_up()
    lab.pods.crash(*old)
    app.annotate(GUARD)
    for ready in ((A, B), (A, B, C)):
        app.set([*pods(old, STOPPING), *pods(ready)])
        scene.catch_up()
        # A request has three tries, so it can fail if those go to the four first.
        assert {tuple(each.tried) for each in ingress.responses(app.host, 40)} == {(A,), (B,)}


@pytest.mark.parametrize("is_edited", [False, True], ids=["plain", "withheld"])
def test_pods_that_all_answer_503_share_the_requests(lab, ingress, scene, is_edited):
    everyone = [address(n) for n in range(5)]
    app = lab.app("web", pods(everyone[:1]))
    scene.start()
    scene.begin_sync()
    lab.pods.fail(*everyone)
    app.set(pods(everyone))
    scene.catch_up()
    if is_edited:
        app.annotate(GUARD)
        app.set(pods([*everyone, B]))
        scene.catch_up()
    # At first, each early pod is on trial. That is suspended when it shows that all pods fail.
    scene.linger(lambda: not ingress.responses(app.host))
    tried = first_tries(ingress, app.host, 100)
    assert set(tried) == set(everyone)
    assert [each for each in everyone if not 0.1 <= tried[each] / tried.total() <= 0.3] == []
