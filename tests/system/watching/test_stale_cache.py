"""When our cache is stale, the controller's newer lists win. unit/test_watcher.py has the
deadlines."""

import time
from pathlib import Path

import pytest

from tests.lab.apps import A, B, C, address
from tests.lab.cluster import ETCD_PORT, PORT
from tests.lab.process import until
from tests.lab.relay import Relay
from tests.lab.sidecar import USER

NEVER = "1h"  # so that nothing is handed back merely because time has passed


def nginx_state(sidecar):
    return sidecar.control("state").json


def test_an_api_server_without_etcd_is_overruled_and_left(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    with Relay(target=ETCD_PORT) as etcd, lab.cluster.second_apiserver(etcd.port) as port:
        relay.target = port
        start(max_stale_seconds=NEVER)
        etcd.silent = True
        app.set([B])
        ingress.sync()
        until(lambda: ingress.served(app.host) == {B})
        until(lambda: sidecar.get("/healthz").status == 503)

        relay.target = PORT  # the load balancer gives up on it, for new connections only
        app.set([C])
        until(lambda: sidecar.holds(app.backend, C) and sidecar.health() == "ok", 90)
        assert ingress.served(app.host) == {C}


@pytest.mark.parametrize("fault", ["429", "the watch delivers nothing"])
def test_a_return_to_an_earlier_list_is_unexplained(lab, ingress, sidecar, start, tamper, fault):
    app = lab.app("web", [A])
    start(max_stale_seconds=NEVER)
    app.set([B])
    ingress.sync()
    sidecar.caught_up()
    sidecar.acknowledged(app.backend, B)
    if fault == "429":
        tamper.script = lambda exchange: exchange.refuse(429)
        tamper.cut_watches()
    else:
        tamper.edit_watch(lambda line: [])
    app.set([A])
    ingress.sync()
    until(lambda: ingress.served(app.host) == {A})
    assert sidecar.metric("audits_total") == 0


def test_a_change_that_is_undone_unseen_and_unposted_fails_nothing(
    lab, ingress, sidecar, start, relay
):
    app = lab.app("web", [A])
    start(max_stale_seconds=NEVER)
    app.set([])
    sidecar.acknowledged(app.backend)
    with relay.outage():
        app.set([A])
        until(lambda: ingress.served(app.host) == {A})
        assert sidecar.explain(app.backend)["our_list"] == []


def test_changes_go_on_while_our_priority_level_is_full(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=4, max_stale_seconds=NEVER)
    with lab.cluster.throttled(USER):
        until(lambda: "HTTP 429" in sidecar.health())
        until(lambda: sidecar.status()["watches"]["endpointslices"]["age_seconds"] > 8)
        for pod in map(address, range(5)):
            app.set([pod])
            sidecar.acknowledged(app.backend, pod)
            assert ingress.served(app.host) == {pod}
    until(lambda: sidecar.health() == "ok")


def test_no_claim_is_made_halfway_through_a_backlog(lab, ingress, sidecar, start, tamper):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    tamper.edit_watch(lambda line: [time.sleep(0.1) or line])
    with sidecar.process.frozen():
        until(lambda: not nginx_state(sidecar)["lease_ms"])
        for number in range(80):
            app.set([address(number)])
        app.set([B])
    until(lambda: nginx_state(sidecar)["lease_ms"], 60, 0.005)
    shown = sidecar.explain(app.backend)
    assert [[*each["used"], *each["left_out"]] for each in shown["slices"]] == [[B]]
    assert ingress.served(app.host) <= {A, B}  # it waits until its Ingresses are fresh too
    sidecar.acknowledged(app.backend, B)


def test_a_post_wins_and_the_watch_goes_on_while_a_relist_is_refused(
    lab, ingress, sidecar, start, tamper
):
    missed, other = lab.app("missed", [A]), lab.app("other", [A])
    start(max_stale_seconds=NEVER)
    refused = []

    def script(exchange):
        if exchange.is_list:
            refused.append(exchange)
            return exchange.refuse(429)
        return False

    tamper.script = script
    tamper.edit_watch(lambda line: [] if b"missed" in line else [line])
    missed.set([B])
    ingress.sync()
    until(lambda: len(refused) > 2)
    other.set([C])
    sidecar.sees(other.backend, C)
    until(lambda: ingress.served(missed.host) == {B})
    tamper.script = lambda _: False
    sidecar.acknowledged(other.backend, C)
    assert (ingress.served(missed.host), ingress.served(other.host)) == ({B}, {C})


def test_a_silent_watch_is_noticed_by_its_ping(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    start(lease_seconds=300)  # no freshness check is due, and the controller posts nothing new
    relay.silence_open_connections()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert "cannot watch endpointslices: the API server has gone silent" in str(sidecar.logs())
    assert sidecar.metric("lists_total", kind="endpointslices") == 1


def test_a_plain_watch_works_and_is_kept_alive_where_websocket_is_refused(
    lab, sidecar, start, tamper
):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    until(lambda: sum(each.is_freshness_check for each in tamper.requests) >= 6)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert tamper.upgrades_refused == sum(each.is_watch for each in tamper.requests) == 3

    def sockets_with_keep_alive():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        port = f":{tamper.server_address[1]:04X}"
        return sum(row[2].endswith(port) and row[5].startswith("02") for row in rows)

    until(lambda: sockets_with_keep_alive() >= 3)
