"""No pod is reachable that stock would have kept from the client, and other changes stay quick.

The controller acts only in `ingress.sync()`, so it is late everywhere else.
"""

import re
import time

import pytest

from endpointsync.model.evidence import CATCH_UP_SECONDS
from tests.lab.apps import DRAINING, PREFIX, A, B, C, D, address, endpoint, ingress_body
from tests.lab.ingress import NAMESPACE
from tests.lab.load import Load
from tests.lab.process import frozen, until
from tests.lab.sidecar import CLUSTER_RULES, OWN_RULES, account, own_pod
from tests.lab.writer import Writer

ALLOW = {"whitelist-source-range": "192.0.2.0/24"}
REFUSING = "http://198.18.0.99:8080/?status=401"


def take_a_path(lab, _, app):
    lab.app("admin", [D], exposed=False)
    body = ingress_body("shop", "admin", app.host, "admin", 80, ALLOW, "/admin")
    lab.cluster.create(body)


# Each has the change, the object that is then awaited, and what a client gets in the end.
GUARDS = {
    "allow list": (lambda _, __, app: app.annotate(ALLOW), "ingress shop/web", 403),
    "auth-url": (lambda _, __, app: app.annotate({"auth-url": REFUSING}), "ingress shop/web", 401),
    "deletion": (lambda _, __, app: app.delete("Ingress"), "ingress shop/web", None),
    "path taken": (take_a_path, "ingress shop/admin", 403),
    "ConfigMap": (
        lambda _, ingress, __: ingress.configure(global_auth_url=REFUSING),
        f"configmap {NAMESPACE}/controller-0",
        401,
    ),
}


def watch_configmap(ingress, sidecar):
    ingress.configure()
    sidecar.set(controller_configmap=f"{NAMESPACE}/{ingress.name}")


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("restart", [False, True], ids=["", "while the sidecar is down"])
def test_new_pods_are_not_reached_before_their_rules(lab, ingress, sidecar, start, guard, restart):
    change, awaited, status = GUARDS[guard]
    app = lab.app("web", [] if guard == "allow list" else [A])
    watch_configmap(ingress, sidecar)
    start(lease_seconds=2 if guard == "auth-url" else 60)
    reached = lab.pods.count(B)
    if restart:
        sidecar.stop()
        until(lambda: guard != "auth-url" or not sidecar.control("state").json["lease_ms"])
    change(lab, ingress, app)
    if restart:
        sidecar.start()
    sidecar.knows_of("the rules from before this start" if restart else awaited)
    app.set([A, B] if guard != "allow list" else [B])
    sidecar.sees(app.backend, B)
    assert ingress.served(app.host, target="/admin") == {503 if guard == "allow list" else A}
    assert reached() == [0]
    sidecar.let_rules_load()
    assert ingress.served(app.host, target="/admin") <= ({status} if status else {404, 503})
    assert reached() == [0]


def test_the_operator_is_told_what_is_awaited_and_can_go_past_it(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    app.annotate(ALLOW)
    sidecar.knows_of("ingress shop/web")
    app.set([B])
    sidecar.sees(app.backend, B)
    shown = sidecar.command("explain", app.host).stdout
    assert "waiting-for-rules" in shown and "ingress shop/web" in shown
    assert re.search(rf"^withheld +{B}:8080$", shown, re.MULTILINE)
    withheld = sidecar.explain(app.backend)["withheld"]
    assert (withheld["pods"], withheld["requests"]) == ([f"{B}:8080"], ["every request"])
    assert f"withheld: {B}:8080" in sidecar.command("diff").stdout
    assert f"{app.backend}: ingress shop/web" in sidecar.command("status").stdout
    assert sidecar.metric("backends", reason="waiting-for-rules") == 1
    assert sidecar.metric("backends_waiting", object="ingress shop/web") == 1
    doctor = sidecar.command("doctor")
    assert (
        "ENDPOINTSYNC_CONTROLLER_CONFIGMAP" in doctor.stdout and "RULES_FIRST" not in doctor.stdout
    )

    sidecar.stop()
    sidecar.start(rules_first="false")
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    assert "warning  rules first" in sidecar.command("doctor").stdout


def test_a_post_ends_no_change_while_the_old_workers_still_serve(lab, ingress, sidecar, start):
    """The controller posts as soon as it has signalled the master, which may parse for long."""
    app = lab.app("web", [A])
    start()
    app.annotate(ALLOW)
    sidecar.knows_of("ingress shop/web")
    app.set([A, B])
    sidecar.sees(app.backend, B)
    conf = ingress.directory / "etc/nginx/nginx.conf"
    conf.write_text(f"# another\n{conf.read_text()}")
    with frozen([ingress.master()]):
        for number, pause in enumerate((0.5, 0, CATCH_UP_SECONDS)):
            time.sleep(pause)
            ingress.post([*ingress.backends(), {"name": f"another-{number}"}])
            sidecar.caught_up()
        assert ingress.served(app.host) == {A} and sidecar.plane()["waiting_for"]
    ingress.reload()
    sidecar.acknowledged(app.backend, A, B)


@pytest.mark.parametrize("change", ["allow list", "deletion"])
def test_an_old_workers_retry_reaches_no_new_pod(lab, ingress, sidecar, start, change):
    app = lab.app("web", [A])
    start()
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    GUARDS[change][0](lab, ingress, app)
    sidecar.let_rules_load()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    response = drop()
    assert response.tried == [A, A]
    assert int(response.headers["X-Worker"]) not in ingress.workers()


def test_without_a_watch_of_ingresses_every_new_pod_is_withheld(lab, ingress, sidecar, start):
    rules = [each for each in CLUSTER_RULES if each["resources"] != ["ingresses"]]
    token = account(lab.cluster, "no-ingresses", rules, OWN_RULES)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    app = lab.app("web", [A])
    start(healthy=False)
    sidecar.knows_of("the rules from before this start")
    app.set([A, B])
    sidecar.sees(app.backend, B)
    assert ingress.served(app.host) == {A} and "ingresses" in sidecar.health()
    doctor = sidecar.command("doctor").stdout
    assert "no permission to list ingresses" in doctor and "every backend waits" in doctor
    lab.cluster.patch("ClusterRole", None, "no-ingresses", {"rules": CLUSTER_RULES})
    sidecar.acknowledged(app.backend, A, B)
    until(lambda: sidecar.health() == "ok" and not sidecar.status()["ingresses"]["error"])


def test_going_stale_brings_back_no_address_of_another_tenant(lab, ingress, sidecar, start, relay):
    app, other = lab.app("web", [A, B]), lab.app("web", [C], namespace="bank")
    start(max_stale_seconds="1h")
    app.set([])
    sidecar.acknowledged(app.backend)
    other.set([A])
    sidecar.acknowledged(other.backend, A)
    with relay.outage():
        until(lambda: ingress.served(app.host) != {503})
        assert ingress.served(app.host) == {B}


def test_changes_that_guard_nothing_hold_no_pod_back(lab, ingress, sidecar, start):
    app, far = lab.app("web", [A]), lab.app("far", [A], namespace="bank")
    lab.cluster.create(ingress_body("bank", "near", app.host, "far", 80, None, "/near"))
    watch_configmap(ingress, sidecar)
    start()
    allow = {PREFIX + key: value for key, value in ALLOW.items()}
    changes = [
        lambda: app.patch("Ingress", {"metadata": {"labels": {"chart": "2"}}}),
        lambda: app.patch("Ingress", {"metadata": {"annotations": {"helm.test/revision": "2"}}}),
        lambda: app.annotate({"proxy-read-timeout": 5}),
        lambda: app.patch("Service", {"spec": {"selector": {"app": "next"}}}),
        lambda: ingress.configure(proxy_body_size="8m"),
        lambda: far.annotate(ALLOW | {"server-snippet": "# any"}),
        lambda: lab.cluster.patch("Ingress", "bank", "near", {"metadata": {"annotations": allow}}),
        lambda: (sidecar.stop(), sidecar.start()),
    ]
    with Load(ingress.port, [app.host]) as load:
        for number, change in enumerate(changes):
            change()
            app.set([address(number)])
            sidecar.acknowledged(app.backend, address(number))
            assert ingress.served(app.host) == {address(number)}
    assert not {each for each in load.outcomes() if isinstance(each, int)}
    assert sidecar.pending_changes() >= {"ingress bank/far", "ingress bank/near"}


def test_a_rule_holds_no_pod_back_once_two_syncs_have_posted(lab, ingress, sidecar, start):
    """One reload proves nothing, because the controller also reloads for causes that we miss."""
    app = lab.app("web", [A])
    start()
    app.annotate({"whitelist-source-range": "127.0.0.0/8"})
    sidecar.knows_of("ingress shop/web")
    ingress.reload_rules()
    app.set([A, B])
    sidecar.sees(app.backend, B)
    assert ingress.served(app.host) == {A}
    sidecar.let_rules_load()
    app.set([C])
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host) == {C}


def test_wait_says_neither_in_nor_out_while_a_change_holds_pods_back(lab, ingress, sidecar, start):
    def wait(pod, state):
        return sidecar.get(f"/wait?backend={app.backend}&address={pod}&state={state}&timeout=0")

    app = lab.app("web", [A])
    start()
    take_a_path(lab, ingress, app)
    sidecar.knows_of("ingress shop/admin")
    app.set([B, endpoint(A, DRAINING)])
    sidecar.sees(app.backend, B)
    assert (ingress.served(app.host), ingress.served(app.host, target="/admin")) == ({B}, {A})
    assert sidecar.explain(app.backend)["withheld"]["requests"] == [f"{app.host} /admin"]
    assert "may not use it" in wait(B, "in").json["error"]
    assert "some requests use it" in wait(A, "out").json["error"]
    sidecar.let_rules_load()
    until(lambda: wait(B, "in").status == wait(A, "out").status == 200)


def test_of_a_secret_the_sidecar_reads_only_metadata(lab, ingress, sidecar, start, tamper):
    lab.cluster.put_secret("shop", "users", {"auth": "me:hidden"})
    lab.app("web", [A], {"auth-secret": "users"})
    start(log_level="debug")
    lab.cluster.put_secret("shop", "users", {"auth": "me:hidden too"})
    sidecar.knows_of("ingress shop/web")
    accepted = [each.headers["Accept"] for each in tamper.requests if each.resource == "secrets"]
    assert accepted and all("as=PartialObjectMetadata" in e and "," not in e for e in accepted)
    assert "users" not in sidecar.control("changes").text + str(sidecar.logs())


def test_if_secrets_are_forbidden_doctor_says_which_routes_are_slow(lab, ingress, sidecar, start):
    rules = [each for each in CLUSTER_RULES if each["resources"] != ["secrets"]]
    token = account(lab.cluster, "no-secrets", rules, OWN_RULES)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    guarded, plain = lab.app("web", [A], {"auth-secret": "users"}), lab.app("plain", [A])
    start()
    for app in (guarded, plain):
        app.set([B])
    sidecar.acknowledged(plain.backend, B)
    assert ingress.served(plain.host) == {B}
    assert sidecar.plane()["waiting_for"] == {guarded.backend: "the watch of secrets"}
    assert "routes with auth-secret or auth-tls-secret" in sidecar.command("doctor").stdout


def test_the_controllers_class_and_prefix_are_followed(lab, sidecar, start):
    app = lab.app("web", [A])
    for name, controller in (("edge", "edge.test/nginx"), ("inner", "k8s.io/ingress-nginx")):
        body = {"kind": "IngressClass", "metadata": {"name": name}}
        lab.cluster.create(body | {"spec": {"controller": controller}})
    flags = ["--controller-class=edge.test/nginx", "--annotations-prefix=edge.test"]
    own_pod(lab, sidecar, *flags, "--watch-ingress-without-class")
    start()
    until(lambda: sidecar.metric("lists_total", kind="ingressclasses"))
    inner = ingress_body("shop", "inner", app.host, "web", 80, ALLOW, "/admin")
    lab.cluster.create(inner | {"spec": inner["spec"] | {"ingressClassName": "inner"}})
    app.annotate(ALLOW)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert not sidecar.plane()["waiting_for"]
    app.patch("Ingress", {"metadata": {"annotations": {"edge.test/auth-url": REFUSING}}})
    sidecar.knows_of("ingress shop/web")
    lab.cluster.delete("IngressClass", None)


def test_a_retry_never_uses_an_entry_of_an_earlier_lease(lab, ingress, sidecar):
    app = lab.app("web", [A, B])
    ingress.sync()
    writer = Writer(sidecar, app).claim()
    assert writer.push(writer.draft(A, B)) == 200
    assert ingress.served(app.host) == {A, B}
    assert sidecar.control("release", {}).status == 200
    ingress.await_poll()
    backends = ingress.backends()
    (backend,) = [each for each in backends if each["name"] == app.backend]
    backend["endpoints"] = [{"address": pod, "port": "8080"} for pod in (C, D)]
    ingress.post(backends)  # and A and B go to another tenant
    until(lambda: ingress.served(app.host) == {C, D})
    assert writer.claim().push(writer.draft()) == 200
    lab.pods.crash(C)
    assert {pod for each in ingress.responses(app.host, 20) for pod in each.tried} == {C, D}


def test_a_hashed_retry_is_not_bound_by_the_view_of_an_earlier_lease(lab, ingress, sidecar):
    app = lab.app("web", [A], {"upstream-hash-by": "$host"})
    ingress.sync()
    writer = Writer(sidecar, app)

    def hold_only(pod):
        writer.claim()
        entries = {app.backend: Writer.entry_for(app, f"{pod}:8080")}
        assert writer.push(writer.draft() | {"entries": entries}) == 200

    hold_only(B)
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    assert sidecar.control("release", {}).status == 200
    ingress.await_poll()  # by then, the workers have freed their views
    hold_only(C)
    assert drop().tried == [B, C]


def test_a_pod_that_takes_an_early_pods_address_while_we_are_down_waits_for_its_rules(
    lab, ingress, sidecar, start
):
    app = lab.app("web", [A])
    start(lease_seconds=60)
    app.set([A, endpoint(B) | {"targetRef": {"uid": "public"}}])
    sidecar.acknowledged(app.backend, A, B)
    app.annotate(ALLOW)
    sidecar.knows_of("ingress shop/web")
    assert ingress.served(app.host) == {A, B}
    sidecar.stop()
    app.set([A, endpoint(B) | {"targetRef": {"uid": "private"}}])
    sidecar.start()
    assert ingress.served(app.host) == {A}


def test_a_stale_list_never_meets_a_canarys_new_weight(lab, ingress, sidecar, start, relay):
    stable = lab.app("web", [A])
    canary = lab.app("next", [B], {"canary": "true", "canary-weight": 0}, host=stable.host)
    start(max_stale_seconds="1h")
    canary.set([C])  # a revision that is to get no request
    sidecar.acknowledged(canary.backend, C)
    with relay.outage(), Load(ingress.port, [stable.host]) as load:
        until(lambda: sidecar.health() != "ok")
        pushed = sidecar.control("state").json["generation"]
        until(lambda: sidecar.control("state").json["generation"] > pushed + 1)
        canary.set([D])
        canary.annotate({"canary-weight": 100})
        ingress.sync()
        until(lambda: ingress.served(stable.host) == {D})
    reached = {each.outcome for each in load.samples}
    assert A in reached and C not in reached
