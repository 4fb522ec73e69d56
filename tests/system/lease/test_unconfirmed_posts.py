"""When we are behind, nginx is stock. unit/test_post_verification.py has the deadlines."""

import re

from tests.lab.apps import A, B, C, address
from tests.lab.process import until

LONG = "5m"  # so that no lease ends merely because time has passed


def lease_ms(sidecar):
    return sidecar.control("state").json["lease_ms"]


def test_an_unconfirmed_post_ends_the_lease_however_often_it_is_renewed(ingress, writer):
    ingress.post(ingress.backends(), wait=False)
    assert writer.state()["lease_ms"] <= 2000
    until(lambda: writer.push(writer.draft() | {"confirmed_post": 0}) == 409)
    assert ingress.served(writer.app.host) == {A}


def test_confirming_an_earlier_post_or_a_later_one_does_not_count(ingress, writer):
    assert writer.push(writer.draft() | {"confirmed_post": 1000}) == 200
    last = writer.draft()
    ingress.post(ingress.backends(), wait=False)
    writer.push(last)
    assert writer.state()["lease_ms"] <= 2000


def test_a_post_ends_a_stale_writers_lease_at_once(ingress, writer):
    assert writer.push(writer.draft() | {"is_stale": True}) == 200
    assert ingress.served(writer.app.host) == {B}
    ingress.post(ingress.backends(), wait=False)
    assert writer.state()["lease_ms"] == 0


def test_a_newer_post_wins_while_the_sidecar_gets_no_cpu(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=LONG)
    with sidecar.process.frozen():
        app.set([B])
        ingress.sync()
        until(lambda: ingress.served(app.host) == {B})
    app.set([C])
    sidecar.acknowledged(app.backend, C)


def test_a_newer_post_wins_while_the_api_server_answers_us_late(
    lab, ingress, sidecar, start, relay
):
    app = lab.app("web", [A])
    start(lease_seconds=LONG, max_stale_seconds="1h")
    relay.lag = 60
    app.set([B])
    ingress.sync()
    until(lambda: ingress.served(app.host) == {B})
    until(lambda: not lease_ms(sidecar))  # it may last a moment longer if a change is pending
    relay.lag = 0
    app.set([C])
    sidecar.acknowledged(app.backend, C)


def test_an_unexplained_post_for_many_backends_takes_a_few_reads(lab, ingress, sidecar, start):
    def reads():
        text = lab.cluster.send("/metrics").text
        pattern = r'^apiserver_request_total\{.*resource="endpointslices".*verb="LIST".*\} (\S+)$'
        return sum(map(float, re.findall(pattern, text, re.MULTILINE)))

    apps = lab.cluster.each(lambda n: lab.app(f"web{n}", [address(n)]), range(100))
    start(lease_seconds=LONG)
    before, only_a = reads(), {"endpoints": [{"address": A, "port": "8080"}]}
    names = {app.backend for app in apps}
    ingress.post([each | only_a if each["name"] in names else each for each in ingress.backends()])
    until(lambda: lease_ms(sidecar) > 2000 and sidecar.health() == "ok")
    assert 0 < reads() - before < 20
    assert ingress.served(apps[7].host) == {address(7)}


def test_a_backlog_leaves_time_for_pushes_and_for_the_supervisor(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    sidecar.prelude("""
        import time
        from endpointsync.cluster.cache_writer import CacheWriter
        apply = CacheWriter.apply
        CacheWriter.apply = lambda *arguments: time.sleep(0.1) or apply(*arguments)
    """)
    start(lease_seconds=LONG)
    with sidecar.process.frozen():
        for number in range(80):  # twice the supervisor's patience
            app.set([address(number)])
    sidecar.acknowledged(app.backend, address(79))
    assert sidecar.metric("restarts_total") == 0
    assert sidecar.metric("pushes_total", result="applied") > 5
