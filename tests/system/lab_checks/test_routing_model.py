"""The simulation's model of how nginx routes a request, against the real controller."""

import collections
import random
import time

import pytest

from tests.lab import REAL_CONTROLLER
from tests.lab.apps import App, address
from tests.lab.cluster import path
from tests.lab.process import until
from tests.sim import rules
from tests.sim.routing import Request

HABITS = frozenset({"routes", "regex", "aliases", "canaries", "rejected"})
SERVICES = [("shop", "web"), ("shop", "cart"), ("shop", "next"), ("shop", "still"), ("bank", "web")]
HOSTS = ("a.test", "b.test", "c.test", "x.a.test", "y.a.test", "y.x.a.test", "www.a.test")
TARGETS = (
    *("/", "/admin", "/admin/x", "/administer", "/%61dmin", "//admin", "/x/../admin", "/ADMIN"),
    *("/api/v1", "/API/v2", "/api/admin", "/xa", "/login", "/login/x"),
)
VARIABLES = (
    *("host", "server_name", "request_uri", "uri"),
    *("namespace", "ingress_name", "location_path", "proxy_upstream_name"),
)
SHOW_VARIABLES = "".join(f'more_set_headers "X-{name}: ${name}";' for name in VARIABLES)
ROUNDS, EDITS_IN_A_ROUND = 5, 6


@pytest.fixture
def ingress_class(lab):
    spec = {"controller": "k8s.io/ingress-nginx"}
    body = {"kind": "IngressClass", "metadata": {"name": "nginx"}, "spec": spec}
    assert lab.cluster.send(path("IngressClass"), body).status == 201
    yield
    lab.cluster.delete("IngressClass", None, "nginx")


def writer_to(cluster):
    def write(plural, body, deleted=False):
        if plural == "ingresses":
            del body["metadata"]["uid"], body["metadata"]["creationTimestamp"]
            where = "Ingress", body["metadata"]["namespace"], body["metadata"]["name"]
            if deleted:
                cluster.delete(*where)
            elif cluster.send(path(*where), body, "PUT").status == 404:
                time.sleep(1)  # the older of two Ingresses wins, and their ages are whole seconds
                cluster.create(body)
        return 0

    return write


def differences(ingress, routing, pods, counts):
    for request in (Request(host, target) for host in HOSTS for target in TARGETS):
        route, response = routing.route(request), ingress.get(request.host, request.target)
        counts["routed" if route else "not routed"] += 1
        if route:
            found = {name: response.headers[f"X-{name}"] for name in VARIABLES}
            is_served = response.outcome in [pods[each] for each in routing.backends_of(request)]
            if found != route.variables(request) or not is_served:
                yield str(request), route.variables(request), found, response.outcome
        elif response.status not in (308, 404):
            yield str(request), "no backend", response.outcome


def posted_canaries(ingress):
    posted = {each["name"]: each for each in ingress.backends()}
    return {
        name: (canary, posted[canary]["trafficShapingPolicy"]["weight"])
        for name, backend in posted.items()
        for canary in backend.get("alternativeBackends", ())
    }


@pytest.mark.skipif(not REAL_CONTROLLER, reason="set LAB_CONTROLLER=real")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(8))
def test_the_model_routes_each_request_as_nginx_does(lab, ingress, ingress_class, seed):
    pods = {}
    for number, (namespace, name) in enumerate(SERVICES):
        app = App(lab.cluster, name, lab.cluster.namespace(namespace))
        pods[app.backend] = address(number)
        app.create([address(number)], exposed=False)
    ingress.lab_snippet += SHOW_VARIABLES
    ingress.free = True
    ingress.sync()

    chance, counts = random.Random(seed), collections.Counter()
    operator, steps = rules.Rules(writer_to(lab.cluster), chance, HABITS), rules.steps(HABITS)
    for _ in range(ROUNDS):
        for _ in range(EDITS_IN_A_ROUND):
            while not operator.take(*chance.choices(list(steps), list(steps.values()))):
                pass
        ingress.sync()
        ingress.reload()  # a sync can end while the master still parses its nginx.conf
        until(lambda: not ingress.workers("is shutting down"), 60)
        routing, written = operator.states[-1].routing, operator.written.values()
        print(*map(rules.describe, written), "", sep="\n")
        assert list(differences(ingress, routing, pods, counts)) == []
        assert posted_canaries(ingress) == routing.canaries
        assert {each["name"] for each in ingress.backends()} & pods.keys() == routing.backends
    assert counts["routed"]
