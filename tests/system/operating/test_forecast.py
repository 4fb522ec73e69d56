"""A shadow replica's forecast, against what an enforcing replica prevents under the same load."""

import contextlib

import pytest

from tests.lab.apps import address, ingress_body
from tests.lab.process import until

ALLOW = {"whitelist-source-range": "127.0.0.0/8"}


@pytest.fixture
def replicas(lab):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(lab.pod(slot)) for slot in range(2)]


def test_the_forecast_is_within_a_quarter_of_what_enforcing_prevents(lab, replicas):
    names = ("plain", "guarded", "emptied", "shared", "woken", "growing")
    old, new = ({name: address(n + first) for n, name in enumerate(names)} for first in (0, 10))
    apps = {name: lab.app(name, [] if name == "woken" else [old[name]]) for name in names}
    lab.cluster.create(ingress_body("shop", "second", "second.test", "shared", 80))
    for (ingress, sidecar), mode in zip(replicas, ("shadow", "enforce"), strict=True):
        sidecar.install()
        ingress.sync()
        sidecar.start(mode=mode)
        sidecar.get("/report")
    (stock, shadow), (_, enforcing) = replicas

    # Both controllers stand still from here on. `shared` is guarded on one host of its two, and
    # `growing` only gets a new host. `woken` is scaled up from zero.
    apps["guarded"].annotate(ALLOW)
    apps["shared"].annotate(ALLOW)
    lab.cluster.create(ingress_body("shop", "customer", "customer.test", "growing", 80))
    for _, sidecar in replicas:
        until(lambda: "shop/customer" in str(sidecar.status()["maybe_unloaded"]))  # noqa: B023
    for name, app in apps.items():
        app.set([] if name == "emptied" else [new[name]])
    for _, sidecar in replicas:
        until(lambda: sidecar.explain(apps["growing"].backend)["withheld"])  # noqa: B023
    enforcing.caught_up()
    shadow.get("/report")  # It sends the removed pods that are still on their way.
    stock.await_poll()
    lab.pods.crash(*old.values())

    hosts = [app.host for app in apps.values()] + ["second.test"]
    failed = [
        sum(ingress.get(host).status >= 500 for host in hosts for _ in range(20))
        for ingress, _ in replicas
    ]
    prevented = failed[0] - failed[1]
    assert prevented > 0 and failed[1] > 0

    def part(sidecar, mode):
        return sidecar.get("/report").json[mode]

    until(lambda: part(shadow, "shadow")["failed_on_removed_pods"] == failed[0] - 20)
    until(lambda: part(shadow, "shadow")["failed_before_listed"] == 20)
    found = part(shadow, "shadow")
    forecast = failed[0] - found["failed_while_held_back"] - found["failed_while_empty"]
    print(f"failed {failed}, forecast {forecast}")
    assert abs(forecast - prevented) < prevented / 4
    assert (found["deploys"], found["deploys_held_back"]) == (5, 3)
    withheld = found["failed_while_held_back"]
    until(lambda: part(enforcing, "enforce")["failed_while_held_back"] == withheld)
    document = shadow.get("/report").json
    print(shadow.command("report").stdout, enforcing.command("status").stdout, sep="\n")
    assert f"would have prevented about {forecast - 20} of them" in document["verdict"]
    assert document["requests"] >= 20 * len(hosts)
    for _ in range(30):  # Each has the sidecar ask nginx twice, which must not count as traffic.
        later = shadow.get("/report").json
    assert later["requests"] - document["requests"] < 30
