"""Behind a slow controller, no new pod gets a request that a written rule keeps from it.

In each test an app gets a rule, and then its first pod, B. Stock loads the rule no later than the
pod, so the right outcome is that B gets nothing.
"""

import contextlib
import signal

import pytest

from tests.lab import REAL_CONTROLLER, UPSTREAM
from tests.lab.apps import CLASS, A, B, C, D, address, rule
from tests.lab.ingress import NAMESPACE
from tests.lab.process import frozen, send, until
from tests.lab.scene import pod
from tests.lab.sidecar import CLUSTER_RULES, OWN_RULES, account, own_pod
from tests.lab.tamper import make_certificate

DENY = {"denylist-source-range": "127.0.0.0/8"}
REGEX = "ImplementationSpecific"
TCP_PORT = 9000


def check_no_leak(scene, ask, guarded, after_a_sync=False, finish=None):
    """`ask` gives the outcomes of some requests. Those are `guarded` once the rule has loaded.

    `after_a_sync` says that the controller has just done something, which the sidecar must have
    time to take for more than it is.
    """
    reached = scene.lab.pods.count(B)
    scene.catch_up()
    if B not in ask() and after_a_sync:
        scene.linger(lambda: B in ask())
    (leaked,) = reached()
    (finish or scene.finish)()
    until(lambda: ask() == {guarded})
    assert leaked == 0, f"{leaked} requests have reached the pod"


def asking(scene, host, target="/"):
    return lambda: scene.ingress.served(host, 2, target=target)


def renew_certificate(lab, name):
    key_and_certificate = make_certificate(lab.directory(), name)[1].read_text()
    key, begin, rest = key_and_certificate.partition("-----BEGIN CERTIFICATE")
    lab.cluster.put_secret(NAMESPACE, "default", {"tls.key": key, "tls.crt": begin + rest})


OTHER_CAUSES = {
    "a TCP service loses its last pod": lambda _, full, __: full.set([]),
    "a TCP service gains its first pod": lambda _, __, empty: empty.set([D]),
    "the tcp ConfigMap is edited": lambda scene, *_: scene.ingress.configure_streams(tcp={}),
    "the default certificate is renewed": lambda scene, *_: renew_certificate(scene.lab, "new"),
}


@pytest.mark.parametrize("cause", OTHER_CAUSES)
def test_a_reload_for_another_cause_loads_no_rule(lab, ingress, scene, cause):
    app = lab.app("web")
    full, empty = lab.app("full", [C], exposed=False), lab.app("empty", exposed=False)
    ingress.streams["tcp"] = {TCP_PORT: "shop/full:80", TCP_PORT + 1: "shop/empty:80"}
    renew_certificate(lab, "old")
    ingress.default_certificate = f"{NAMESPACE}/default"
    scene.start()
    OTHER_CAUSES[cause](scene, full, empty)
    ingress.pace.test.await_sync()
    app.annotate(DENY)
    app.set([B])
    scene.catch_up()
    scene.next_sync()
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


def test_a_restart_with_the_old_config_loads_no_rule(lab, ingress, scene):
    app = lab.app("web")
    scene.start()
    scene.begin_sync()
    app.annotate(DENY)
    app.set([B])
    scene.catch_up()
    ingress.crash()
    ingress.pace.test.await_sync()
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


def post_late(scene):
    """Lets the held sync reload, and holds its post until the sidecar has seen the new workers."""
    ingress, old = scene.ingress, scene.ingress.workers()
    ingress.pace.post.hold_next()
    ingress.pace.test.hold_next()
    ingress.await_new_workers(old)
    scene.catch_up()
    ingress.pace.post.open()
    ingress.pace.test.await_sync()


def test_the_first_sync_after_a_restart_loads_no_later_rule(lab, ingress, scene):
    app = lab.app("web")
    scene.start()
    ingress.crash()
    ingress.pace.test.await_sync()
    until(lambda: len(ingress.workers()) == ingress.worker_count)
    scene.catch_up()
    app.annotate(DENY)
    app.set([B])
    scene.catch_up()
    post_late(scene)
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


def test_a_sync_that_repeats_a_refused_post_loads_no_later_rule(lab, ingress, scene):
    app, large = lab.app("web"), lab.app("large")
    ingress.post_limit_mib = 1 / 32
    scene.start()
    large.set([address(number) for number in range(1000)])
    until(lambda: ingress.refused_posts)
    app.annotate(DENY)
    app.set([B])
    scene.catch_up()
    refused = ingress.refused_posts
    until(lambda: ingress.refused_posts >= refused + 3, 60)

    def finish():
        """The sync would go on for minutes."""
        large.set([])
        ingress.pace.test.open()
        ingress.restart()

    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True, finish=finish)


def test_a_post_after_the_new_workers_loads_no_later_rule(lab, ingress, scene):
    scene.start()
    app = lab.app("web")
    ingress.pace.test.await_sync()
    app.annotate(DENY)
    app.set([B])
    scene.catch_up()
    post_late(scene)
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


def test_a_slow_master_loads_no_config_that_is_written_meanwhile(lab, ingress, scene):
    app, master = lab.app("web"), ingress.gate_the_master()
    scene.start()
    scene.begin_posting_sync()
    app.annotate(DENY)
    scene.catch_up()
    with frozen([ingress.master()]):
        scene.next_sync()
        master.hold_next()
    master.await_master()  # it has parsed the nginx.conf without the rule
    scene.linger()
    scene.next_sync()  # the one with the rule is on disk
    app.set([B])
    old = ingress.workers()
    master.hold_next()
    master.await_master()
    ingress.await_new_workers(old)

    def finish():
        master.open()
        scene.finish()

    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True, finish=finish)


# Each has the path of a guarded Ingress, annotations that keep it from working, and their repair.
DORMANT = {
    "use-regex turns true": ("/(admin|staff)", {"use-regex": "false"}, {"use-regex": "true"}),
    "it is repaired": ("/admin", {"upstream-vhost": "admin;"}, {"upstream-vhost": "admin"}),
    "it is a canary no more": ("/admin", {"canary": "true"}, {"canary": None}),
    "its buffer size is repaired": (
        "/admin",
        {"client-body-buffer-size": "1MB"},
        {"client-body-buffer-size": "1m"},
    ),
    "its hash key is repaired": (
        "/admin",
        {"upstream-hash-by": "$uri;"},
        {"upstream-hash-by": "$uri"},
    ),
}


@pytest.mark.parametrize("case", DORMANT)
def test_a_guarded_path_that_comes_into_effect_holds_back_its_host(lab, scene, case):
    path, dormant, repair = DORMANT[case]
    app, admin = lab.app("web"), lab.app("admin", [D], exposed=False)
    scene.expose("admin", [rule(app.host, "admin", 80, path, REGEX)], DENY | dormant)
    scene.start()
    ask = asking(scene, app.host, "/admin")
    assert ask() == {503}
    scene.begin_sync()
    admin.annotate(repair)
    app.set([B])
    check_no_leak(scene, ask, 403)


@pytest.mark.skipif(not UPSTREAM, reason="set LAB_UPSTREAM: Debian's nginx has no Lua for streams")
def test_a_port_that_has_left_the_tcp_configmap_gains_no_pod(lab, ingress, sidecar, scene):
    app = lab.app("db", [A], exposed=False)
    sidecar.set(stream_port=10272).install()
    ingress.streams["tcp"] = {TCP_PORT: "shop/db:80"}
    scene.start()
    assert ingress.tcp(TCP_PORT) == A
    scene.begin_sync()
    ingress.configure_streams(tcp={})
    app.set([A, B])
    ask = lambda: {ingress.tcp(TCP_PORT) for _ in range(16)}  # noqa: E731
    check_no_leak(scene, ask, "refused", after_a_sync=True)


def test_a_client_of_a_replaced_ca_reaches_no_new_pod(lab, ingress, scene, tmp_path):
    (old_ca, client), (new_ca, _) = (make_certificate(tmp_path, name) for name in ("old", "new"))
    lab.cluster.put_secret("shop", "ca", {"ca.crt": old_ca.read_text()})
    app = lab.app("web", [], {"auth-tls-secret": "shop/ca", "auth-tls-verify-client": "on"})
    ingress.serves_https = True
    scene.start()
    ask = lambda: {ingress.get_https(app.host, client).outcome for _ in range(4)}  # noqa: E731
    assert ask() == {503}
    scene.begin_sync()
    lab.cluster.put_secret("shop", "ca", {"ca.crt": new_ca.read_text()})
    app.set([B])
    check_no_leak(scene, ask, 400, after_a_sync=True)


def test_a_restart_on_a_full_volume_forgets_no_rule(lab, ingress, sidecar, scene, tmp_path):
    app, is_full = lab.app("web", [], DENY), tmp_path / "full"
    sidecar.prelude(f"""
        import errno, os, sys
        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).startswith({str(ingress.mount)!r}):
                if arguments[2] & (os.O_WRONLY | os.O_RDWR) and os.path.exists({str(is_full)!r}):
                    raise OSError(errno.ENOSPC, "No space left on device")
        sys.addaudithook(refuse)
    """)
    scene.start()
    scene.catch_up()
    is_full.touch()
    app.annotate(dict.fromkeys(DENY))
    scene.finish()
    ingress.pace.test.hold_next()
    scene.begin_sync()
    app.annotate(DENY)
    scene.catch_up()
    killed = sidecar.child
    send(killed, signal.SIGKILL)
    until(lambda: sidecar.child != killed and sidecar.health() == "ok")
    app.set([B])
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


@pytest.mark.skipif(REAL_CONTROLLER, reason="nothing can stop it between those two steps")
@pytest.mark.parametrize("was_busy", [False, True], ids=["idle", "just after a sync"])
def test_a_half_loaded_configmap_does_not_count_as_loaded(lab, ingress, scene, was_busy):
    app = lab.app("web")
    scene.start()
    if was_busy:
        scene.begin_posting_sync()
    with ingress.configmap_half_loaded():
        ingress.configure(whitelist_source_range="192.0.2.0/24")
        if was_busy:
            scene.catch_up()
            scene.next_sync()
        ingress.pace.test.await_sync()
    app.set([B])
    scene.linger()
    scene.next_sync()
    check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True)


@pytest.mark.parametrize("its_class", [None, "other"], ids=["no class", "another class"])
def test_a_scoped_controller_serves_ingresses_of_any_class(lab, ingress, sidecar, scene, its_class):
    app = lab.app("web")
    app.patch("Ingress", {"metadata": {"annotations": {CLASS: its_class}}})
    ingress.may_list_classes = False
    ingress.flags.append("--watch-ingress-without-class=false")
    ingress.sync()
    app.annotate({"proxy-read-timeout": 30})  # the controller takes it at its first update
    rules = [each for each in CLUSTER_RULES if each["resources"] != ["ingressclasses"]]
    token = account(lab.cluster, f"scoped-{its_class}".lower(), rules, OWN_RULES)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    scene.start(["--watch-namespace=shop"])
    assert app.backend in {each["name"] for each in ingress.backends()}
    scene.begin_sync()
    app.annotate({"whitelist-source-range": "192.0.2.0/24"})
    app.set([B])
    check_no_leak(scene, asking(scene, app.host), 403)


def test_a_www_redirect_takes_its_name_from_a_wildcard(lab, scene):
    app, home = lab.app("web", host="*.shop.test"), lab.app("home", [D], host="shop.test")
    scene.start()
    scene.begin_sync()
    home.annotate({"from-to-www-redirect": "true"})
    app.set([B])
    check_no_leak(scene, asking(scene, "www.shop.test"), 308)


def test_a_regex_path_takes_requests_with_any_of_its_alternatives(lab, scene):
    app, regex = lab.app("web", exposed=False), {"use-regex": "true"}
    lab.app("admin", [D], exposed=False)
    scene.expose("web", [rule(app.host, "web", 80, "/api", REGEX)], regex)
    scene.start()
    scene.begin_sync()
    scene.expose("admin", [rule(app.host, "admin", 80, "/x(a)|/api/admin", REGEX)], DENY | regex)
    app.set([B])
    check_no_leak(scene, asking(scene, app.host, "/api/admin"), 403)


def test_a_configmap_counts_though_a_script_hides_its_name(lab, ingress, sidecar, scene):
    app = lab.app("web")
    token = account(lab.cluster, "beside-a-script", CLUSTER_RULES + OWN_RULES, [])
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    container = {"name": "controller", "image": "controller:v1.15.1", "command": ["/start.sh"]}
    own_pod(lab, sidecar, namespace=lab.cluster.namespace(NAMESPACE), container=container)
    scene.start(None)
    scene.begin_sync()
    ingress.configure(global_auth_url="http://198.18.0.99:8080/?status=401")
    app.set([B])
    check_no_leak(scene, asking(scene, app.host), 401, after_a_sync=True)


def test_a_config_of_the_same_size_is_noticed_without_a_checksum(lab, ingress, scene):
    app = lab.app("web", [], {"whitelist-source-range": "127.0.0.0/24"})
    conf = ingress.directory / "etc/nginx/nginx.conf"
    ingress.drop_checksum()
    scene.start()
    scene.begin_posting_sync()
    app.annotate({"whitelist-source-range": "192.0.2.0/24"})
    scene.catch_up()
    old = ingress.workers()
    scene.next_sync()
    ingress.await_new_workers(old)
    scene.linger()
    with contextlib.ExitStack() as slow_master:
        slow_master.enter_context(frozen([ingress.master()]))
        before = conf.read_text()
        scene.next_sync()
        after = conf.read_text()
        assert before != after and (len(before), before[:256]) == (len(after), after[:256])
        app.set([B])

        def finish():
            slow_master.close()
            scene.finish()

        check_no_leak(scene, asking(scene, app.host), 403, after_a_sync=True, finish=finish)


def test_no_way_to_reach_a_guarded_path_reaches_a_new_pod(lab, ingress, scene):
    plain = lab.app("plain", [], {"server-alias": "alias.test"})
    regex = lab.app("regex", [], {"use-regex": "true"})
    rewritten = lab.app("rewritten", exposed=False)
    rules = [rule(rewritten.host, "rewritten", 80, "/(.*)", REGEX)]
    scene.expose("rewritten", rules, {"rewrite-target": "/app/$1"})
    lab.app("admin", [D], exposed=False)
    scene.expose("files", [rule(plain.host, "admin", 80, "/files")])
    scene.start()
    scene.begin_sync()
    apps = (plain, regex, rewritten)
    scene.expose("admin", [rule(app.host, "admin", 80, "/admin") for app in apps], DENY)
    for app in apps:
        app.set([B])
    spellings = ("/admin", "/%61dmin", "//admin", "/x/../admin")
    requests = [(app.host, target) for app in apps for target in spellings]
    requests += [(regex.host, "/ADMIN"), ("alias.test", "/admin")]
    requests += [(plain.host, "/files?redirect=/admin")]  # the pod answers with X-Accel-Redirect
    ask = lambda: set().union(*(asking(scene, *each)() for each in requests))  # noqa: E731
    check_no_leak(scene, ask, 403)


@pytest.mark.parametrize("old_pods", [[], [A]], ids=["empty", "serving"])
def test_a_primary_without_weight_gains_no_pod(lab, scene, old_pods):
    primary = lab.app("web", [pod(each) for each in old_pods])
    canary = lab.app("next", [C], {"canary": "true", "canary-weight": 0}, host=primary.host)
    scene.start()
    scene.begin_sync()
    canary.annotate({"canary-weight": 100})
    primary.set([pod(each) for each in (*old_pods, B)])
    check_no_leak(scene, asking(scene, primary.host), C)


def test_a_pod_stays_withheld_when_a_deny_list_follows_a_full_weight(lab, scene):
    primary = lab.app("web", [pod(A)])
    canary = lab.app("next", [C], {"canary": "true", "canary-weight": 0}, host=primary.host)
    scene.start()
    scene.begin_sync()
    canary.annotate({"canary-weight": 100})
    primary.set([pod(A), pod(B)])
    scene.catch_up()
    primary.annotate(DENY)
    canary.annotate({"canary-weight": 50})
    check_no_leak(scene, asking(scene, primary.host), 403)
