"""Faults between the sidecar and the API server."""

import json

import pytest

from tests.lab.apps import A, B, C, D, address, slice_body
from tests.lab.load import Load
from tests.lab.process import until

KINDS = ["endpointslices", "ingresses", "services"]
GONE = b'{"type":"ERROR","object":{"kind":"Status","code":410,"message":"too old"}}\n'


def slice_lists(sidecar):
    return sidecar.metric("lists_total", kind="endpointslices")


def is_slice_list(exchange):
    return exchange.resource == "endpointslices" and exchange.is_list


def expire_watch(exchange):
    exchange.begin()
    exchange.wfile.write(GONE)
    return True


def many_slices(lab, count):
    body = lambda n: slice_body("shop", "none", f"none-{n}", [address(n)], [])  # noqa: E731
    lab.cluster.each(lab.cluster.create, map(body, range(count)))


def test_a_silent_connection_is_noticed_and_replaced(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    start(lease_seconds=4)
    relay.silent = True
    app.set([B])
    until(lambda: "has gone silent" in sidecar.health())
    assert sidecar.get("/healthz").status == 503
    relay.silence_open_connections()
    relay.silent = False
    sidecar.acknowledged(app.backend, B)
    until(lambda: sidecar.health() == "ok")
    assert ingress.served(app.host) == {B}


def test_a_slice_deleted_before_a_410_is_gone_after_the_relist(lab, ingress, sidecar, start, relay):
    app, bystander = lab.app("web", [A]), lab.app("bystander", [A])
    app.set([C], name="web-2")
    start(lease_seconds=60)
    bystander.set([B])
    sidecar.acknowledged(bystander.backend, B)
    with Load(ingress.port, [bystander.host]) as load:
        with relay.outage():
            app.delete("EndpointSlice")
            lab.cluster.restart_apiserver()
        sidecar.acknowledged(app.backend, C)
    assert slice_lists(sidecar) == 2
    assert ingress.served(app.host) == {C}
    assert load.outcomes() == {B}
    assert len(sidecar.explain(bystander.backend)["generations"]) == 2


@pytest.mark.parametrize("status", [500, 410], ids=["fails", "token expires"])
def test_nothing_of_half_a_list_is_published(lab, ingress, sidecar, tamper, status):
    first, last = lab.app("aaa", [A]), lab.app("zzz", [A])
    many_slices(lab, 60)
    ingress.sync()
    failures, down = [], True

    def script(exchange):
        if exchange.is_watch and exchange.resource == "endpointslices" and down:
            return expire_watch(exchange)
        if is_slice_list(exchange) and "continue" in exchange.query and down:
            failures.append(exchange)
            return exchange.refuse(status)
        return False

    def fail_then_recover(old, new):
        nonlocal down
        until(lambda: len(failures) >= 2)
        assert f"cannot list endpointslices: HTTP {status}" in str(sidecar.logs())
        assert sidecar.health() != "ok"
        assert ingress.served(first.host) == ingress.served(last.host) == {old}
        down = False
        sidecar.acknowledged(first.backend, new)
        sidecar.acknowledged(last.backend, new)

    tamper.script = script
    first.set([B]), last.set([B])
    sidecar.start(healthy=False)
    fail_then_recover(A, B)  # at the start
    failures, down = [], True
    tamper.cut_watches()
    until(lambda: failures)
    first.set([C]), last.set([C])
    failures.clear()
    fail_then_recover(B, C)  # and in a relist


def test_live_changes_pass_a_slow_relist_and_survive_its_swap(lab, ingress, sidecar, start, tamper):
    app = lab.app("zzz", [A])
    many_slices(lab, 60)
    start()
    stalled, expired = [], []

    def script(exchange):
        if exchange.is_watch and exchange.resource == "endpointslices" and not expired:
            expired.append(exchange)
            return expire_watch(exchange)
        if is_slice_list(exchange) and "continue" in exchange.query:
            stalled.append(exchange)
            until(lambda: not stalled)
        return False

    tamper.script = script
    tamper.cut_watches()
    until(lambda: stalled)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert slice_lists(sidecar) == 1
    stalled.clear()  # the last page, which still says A
    until(lambda: slice_lists(sidecar) == 2)
    assert sidecar.holds(app.backend, B)


def test_the_start_pages_its_lists_and_asks_about_no_single_service(lab, sidecar, start, tamper):
    lab.cluster.each(lambda n: lab.app(f"web{n}", [A]), range(60))
    start()
    until(lambda: sidecar.metric("lists_total") == 3)
    lists = [each for each in tamper.requests if not (each.is_watch or each.is_freshness_check)]
    assert sorted(each.resource for each in lists) == sorted(KINDS * 2)
    assert all(0 < int(each.query["limit"]) <= 500 for each in lists)
    assert not any("resourceVersion" in each.query for each in lists)  # so they are consistent


def test_a_large_event_in_odd_chunks_applies(lab, ingress, sidecar, start, tamper):
    app = lab.app("web", [A])
    start()

    def inflate(line):
        line = line.replace(
            b'"addressType"', ('"pad":"' + "€" * 700_000 + '","addressType"').encode()
        )
        return [line[at : at + 4099] for at in range(0, len(line), 4099)]

    tamper.edit_watch(inflate)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert (ingress.served(app.host), slice_lists(sidecar)) == ({B}, 1)


def test_an_event_over_the_limit_returns_only_its_backend(lab, ingress, sidecar, start, tamper):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    start()
    padding = b'"pad":"%b","addressType"' % (b"x" * 9_000_000)
    tamper.edit_watch(lambda e: [e.replace(b'"addressType"', padding) if C.encode() in e else e])
    app.set([C])
    other.set([B])
    sidecar.acknowledged(other.backend, B)
    sidecar.reason(app.backend, "unreadable")
    assert "over the limit" in sidecar.status()["bad_objects"]["endpointslices/shop/web-1"]
    assert (ingress.served(app.host), ingress.served(other.host)) == ({A}, {B})
    app.set([D])
    sidecar.acknowledged(app.backend, D)


def test_a_stream_cut_inside_an_event_resumes_from_the_last_whole_one(lab, sidecar, start, tamper):
    one, two = lab.app("one", [A]), lab.app("two", [A])
    start()
    cuts = []

    def cut(line):
        if C.encode() in line and not cuts:
            cuts.append(len(tamper.requests))
            yield line[: len(line) // 2]
            raise ConnectionError
        yield line

    tamper.edit_watch(cut)
    whole = one.set([B])["metadata"]["resourceVersion"]
    two.set([C])
    sidecar.acknowledged(two.backend, C)
    resumed = next(e for e in tamper.requests[cuts[0] :] if e.is_watch and "slices" in e.resource)
    assert resumed.query["resourceVersion"] == whole
    assert sidecar.holds(one.backend, B) and slice_lists(sidecar) == 1


def test_odd_but_legal_events_leave_the_rest_unaffected(lab, ingress, sidecar, start, tamper):
    app = lab.app("web", [A])
    start()

    def decorate(line):
        event = json.loads(line)
        version = event["object"]["metadata"]["resourceVersion"]
        bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
        event["object"]["novelty"] = event["novelty"] = {"endpoints": 1}
        events = [{"type": "NOVEL", "object": 5}, event, bookmark]
        return [json.dumps(each).encode() + b"\n\n" for each in events]

    tamper.edit_watch(decorate)
    app.set([], name="web-2", endpoints=None)
    lab.cluster.create(slice_body("shop", "web", "web-3", [], None))
    app.set([{"addresses": [B]}])
    sidecar.acknowledged(app.backend, B)
    assert (ingress.served(app.host), sidecar.health(), slice_lists(sidecar)) == ({B}, "ok", 1)
    assert sidecar.status()["bad_objects"] == {}


@pytest.mark.parametrize("status", [429, 401, 500])
def test_a_refusal_is_reported_and_recovered_from(lab, sidecar, start, tamper, status):
    app = lab.app("web", [A])
    start()
    tamper.script = lambda exchange: exchange.refuse(status, Retry_After="1")
    tamper.cut_watches()
    until(lambda: f"HTTP {status}" in sidecar.health())
    app.set([B])
    tamper.script = lambda exchange: False
    sidecar.acknowledged(app.backend, B)
    until(lambda: sidecar.health() == "ok")


def test_a_listed_object_over_the_limit_returns_only_its_backend(lab, sidecar, start, tamper):
    app, other = lab.app("web", [C]), lab.app("zzz", [A])

    def inflate(line):
        end = b'["%b"]' % C.encode()
        return [line.replace(end, b'%b,"pad":"%b"' % (end, b"x" * 9_000_000))]

    tamper.script = lambda exchange: is_slice_list(exchange) and exchange.forward(inflate)
    start()
    assert sidecar.plane()["left_to_controller"][app.backend] == "unreadable"
    assert "over the limit" in sidecar.status()["bad_objects"]["endpointslices/shop/web-1"]
    assert sidecar.holds(other.backend, A)


def test_an_event_over_the_limit_on_a_websocket_is_named_too(lab, sidecar, start):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    sidecar.prelude("""
        from endpointsync.cluster import connection, events
        connection.MAX_EVENT_BYTES = events.MAX_EVENT_BYTES = 20_000
    """)
    start()
    app.set(list(map(address, range(1000))))
    other.set([B])
    sidecar.acknowledged(other.backend, B)
    sidecar.reason(app.backend, "unreadable")


def test_the_audit_finds_what_the_watch_has_missed(lab, ingress, sidecar, start, tamper):
    moved, leaked = lab.app("moved", [A]), lab.app("leaked", [A])
    leaked.set([C], name="leaked-2")
    start(audit_seconds=1)
    until(lambda: sidecar.metric("audits_total"))
    assert (sidecar.metric("audit_differences_total"), slice_lists(sidecar)) == (0, 1)
    tamper.edit_watch(lambda line: [])
    moved.set([B])
    sidecar.acknowledged(moved.backend, B)
    leaked.delete("EndpointSlice")
    sidecar.acknowledged(leaked.backend, C)
    assert sidecar.metric("audit_differences_total", source="api") >= 2


def test_the_audit_ignores_churn(lab, sidecar, start):
    app = lab.app("web", [A])
    many_slices(lab, 200)
    start(audit_seconds=1)
    for number in range(20000):
        app.set([address(number)])
        if number % 10 == 0 and sidecar.metric("audits_total"):
            break
    assert sidecar.metric("audits_total") and not sidecar.metric("audit_differences_total")


def test_the_audit_finds_leaked_and_lost_entries_in_nginx(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(audit_seconds=1)
    ingress.lua("""
        local dict = ngx.shared.endpointsync_http
        dict:set("backend:leaked", "{}")
        dict:delete("backend:shop-web-80")
    """)
    until(lambda: sidecar.metric("audit_differences_total", source="nginx"))
    until(lambda: app.backend in (text := sidecar.control("entries").text) and "leaked" not in text)
    assert sidecar.health() == "ok"


def test_an_unexplained_post_exposes_a_lagging_watch(lab, ingress, sidecar, start, tamper):
    app = lab.app("web", [A])
    start()
    tamper.edit_watch(lambda line: [])
    app.set([B])
    ingress.sync()
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host) == {B}
    assert sidecar.metric("audits_total") == 0
