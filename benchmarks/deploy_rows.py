"""The rows of `deploys`. Each is an app, its clients, and what happens beside its rollout."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.deploy_load import SLOW_PORT
from tests.lab.apps import App, address, ingress_with, rule
from tests.lab.cluster import path
from tests.lab.ingress import Ingress
from tests.lab.process import until
from tests.lab.session import Lab
from tests.lab.sidecar import Sidecar

_REPLICAS = 4
_START_SECONDS, _PRE_STOP_SECONDS, _PAUSE_SECONDS = 2, 1.5, 3
_GUARD = {"whitelist-source-range": "127.0.0.0/8"}  # it lets the lab's clients in
_PORT = {"name": "http", "port": 80, "targetPort": 8080}


@dataclasses.dataclass
class Stage:
    lab: Lab
    ingresses: dict[str, Ingress]  # by side
    sidecar: Sidecar
    addresses: Iterator[str] = dataclasses.field(
        default_factory=lambda: map(address, itertools.count())
    )


class Deployment:
    """Pods behind a Service. Kubernetes's own EndpointSlice controller writes the slices."""

    def __init__(self, stage: Stage, name: str, port: dict[str, Any]) -> None:
        self.stage, self.name, self.port = stage, name, port
        spec = {"selector": {"app": name}, "ports": [port]}
        self.app: App = stage.lab.app(name, None, spec=spec, exposed=False)
        self.ready = list(itertools.islice(stage.addresses, _REPLICAS))
        for pod in self.ready:
            self.app.start_pod(pod)
        self.await_slices()

    def await_slices(self) -> None:
        query = f"?labelSelector=kubernetes.io/service-name={self.name}"

        def found() -> set[str]:
            slices = self.app.cluster.call(path("EndpointSlice", "shop") + query)["items"]
            endpoints = [each for piece in slices for each in piece["endpoints"] or ()]
            return {each["addresses"][0] for each in endpoints if each["conditions"]["ready"]}

        until(lambda: found() == set(self.ready), 60, 0.2)

    def replace(self, old: str) -> None:
        """As with a surge of one pod: the old one turns terminating once the new one is ready."""
        time.sleep(_START_SECONDS)
        self.ready.append(next(self.stage.addresses))
        self.app.start_pod(self.ready[-1])
        self.await_slices()
        self.ready.remove(old)
        self.app.terminate_pod(old)
        self.await_slices()

    def exit(self, pods: list[str]) -> None:
        """These pods end their preStop hooks, and then refuse connections."""
        time.sleep(_PRE_STOP_SECONDS)
        self.stage.lab.pods.crash(*pods)
        for pod in pods:
            self.app.remove_pod(pod)

    def roll(self) -> None:
        for old in list(self.ready):
            self.replace(old)
            self.exit([old])

    def roll_with_long_pre_stop(self) -> list[str]:
        """Returns the old pods, which still serve."""
        old = list(self.ready)
        for pod in old:
            self.replace(pod)
        return old


Play = Callable[[Deployment], object]


@dataclasses.dataclass
class Row:
    play: Play
    rule_host: str | None = ""  # of its Ingress, if that is not the app's own; None for no host
    port: dict[str, Any] = dataclasses.field(default_factory=_PORT.copy)
    uses_https: bool = False
    when_full: str = ""  # for pods that answer slowly: whether they "shed" a request, or "queue" it
    has_canary: bool = False


def _expose(web: Deployment, name: str, rules: list[Any], notes: Any = None) -> None:
    web.app.cluster.create(ingress_with("shop", name, rules, notes))


def deploy(stage: Stage, name: str, row: Row) -> Deployment:
    """Creates what the row has before its deploy."""
    web = Deployment(stage, name.replace("_", "-"), row.port)
    host = web.app.host if row.rule_host == "" else row.rule_host
    web.app.host = host.replace("*", "app") if host else "any.name.test"
    _expose(web, web.name, [rule(host, web.name)])
    if row.has_canary:
        web.canary = Deployment(stage, f"{web.name}-next", row.port)
        notes = {"canary": "true", "canary-weight": 20}
        _expose(web, web.canary.name, [rule(host, web.canary.name)], notes)
    return web


def _beside(edit: Play, **fields: Any) -> Row:
    """The edit comes first, as it does in a Helm release."""

    def play(web: Deployment) -> None:
        edit(web)
        web.roll()

    return Row(play, **fields)


def _new_ingress(host: str = "", prefix: str = "/", service: str = "", notes: Any = None) -> Play:
    def edit(web: Deployment) -> None:
        route = rule(host or web.app.host, service or "other", 80, prefix, "ImplementationSpecific")
        _expose(web, f"{web.name}-new", [route], notes)

    return edit


def _add_path(web: Deployment) -> None:
    rules = [rule(web.app.host, web.name), rule(web.app.host, "other", 80, "/new")]
    web.app.patch("Ingress", {"spec": {"rules": rules}})


def _add_tls(web: Deployment) -> None:
    web.app.patch("Ingress", {"spec": {"tls": [{"hosts": [web.app.host], "secretName": "web"}]}})


def _set_ports(*ports: dict[str, Any]) -> Play:
    return lambda web: web.app.patch("Service", {"spec": {"ports": ports}})


def _use_gzip(web: Deployment) -> None:
    for ingress in web.stage.ingresses.values():
        ingress.configure(use_gzip="true")


def _promote(web: Deployment) -> None:
    """As Argo Rollouts does it. The old pods then end."""
    old, web.ready = web.ready, web.canary.ready
    web.canary.app.annotate({"canary-weight": 100})
    web.app.patch("Service", {"spec": {"selector": {"app": web.canary.name}}})
    web.canary.app.annotate({"canary-weight": 0})
    web.await_slices()
    web.exit(old)


def _roll_back(web: Deployment) -> None:
    web.app.annotate(_GUARD)
    time.sleep(_START_SECONDS)
    web.app.annotate(dict.fromkeys(_GUARD))


def _pause(web: Deployment) -> None:
    """A pause gives nginx the controller's list. So the old pods exit only after it, or else the
    requests during the pause would fail whatever we did."""
    old, sidecar = web.roll_with_long_pre_stop(), web.stage.sidecar
    web.app.annotate(_GUARD)
    sidecar.knows_of(f"ingress shop/{web.name}")
    assert sidecar.command("pause").returncode == 0
    time.sleep(_PAUSE_SECONDS)
    assert sidecar.command("resume").returncode == 0
    until(lambda: sidecar.health() == "ok")
    web.exit(old)


def slow_answers(controller: str) -> dict[str, Row]:
    """The old pods outlast the load, so that stock has no reason to fail a request."""
    port = _PORT | {"targetPort": SLOW_PORT}
    return {
        f"slow_answers_{how}_{controller}": Row(
            Deployment.roll_with_long_pre_stop, port=port, when_full=how
        )
        for how in ("shed", "queue")
    }


_SOLVER = {"whitelist-source-range": "0.0.0.0/0,::/0"}
# Each of these concerns only its own app.
SIDE_BY_SIDE = {
    "no_edit": Row(Deployment.roll),
    "host_beneath_wildcard": _beside(_new_ingress("review.wild.test"), rule_host="*.wild.test"),
    "host_beside_catch_all": _beside(_new_ingress("review.other.test"), rule_host=None),
    "users_path": _beside(_new_ingress(prefix="/users/alice")),
    "solver": _beside(_new_ingress(prefix="/.well-known/acme-challenge/token", notes=_SOLVER)),
    "customer": _beside(_new_ingress("customer.test", service="customer")),
    "cors": _beside(lambda web: web.app.annotate({"enable-cors": "true"})),
    "rate_limit": _beside(lambda web: web.app.annotate({"limit-rps": 1000})),
    # Plain HTTP is held back, because the block will have it redirected.
    "tls_block": _beside(_add_tls, uses_https=True),
    "own_path": _beside(_add_path),
    "metrics_port": _beside(_set_ports(_PORT, {"name": "metrics", "port": 9090})),
    "port_name": _beside(_set_ports(_PORT), port={"port": 80, "targetPort": 8080}),
    "canary_promotion": Row(_promote, has_canary=True),
    "own_guarding_edit": _beside(lambda web: web.app.annotate(_GUARD)),
}
# Each of these could disturb every app, so it runs alone.
USE_GZIP = {"use_gzip": _beside(_use_gzip)}
ROLLBACK = {"rollback_behind_broken_snippet": _beside(_roll_back)}
PAUSE = {"pause_behind_broken_snippet": Row(_pause)}
