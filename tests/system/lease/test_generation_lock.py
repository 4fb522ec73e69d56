"""The generation lock and the control routes, spoken to as a writer would."""

import fcntl
import json
import socket
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from endpointsync.model import peers
from endpointsync.nginx.channel import PROTOCOL
from tests.fuzz import FUZZ, JSON
from tests.lab.apps import A, B, C
from tests.lab.process import until
from tests.lab.writer import Writer


def test_a_late_repeated_or_fenced_push_gets_409_and_changes_nothing(ingress, sidecar, writer):
    late, repeated = writer.draft(C), writer.draft(B)
    assert writer.push(repeated) == 200
    foreign = writer.draft(C) | {"instance": "f" * 16}
    for refused in (late, repeated, foreign, "fenced"):
        if refused == "fenced":
            Writer(sidecar, writer.app, "2").claim()
            refused = writer.draft(C)
        before = writer.stored()
        reply = sidecar.control("push", refused)
        assert (reply.status, reply.json["generation"]) == (409, before[1])
        assert writer.stored() == before
        assert ingress.served(writer.app.host) == {B}
    assert sidecar.control("claim", writer.message | {"writer": writer.name}).status == 409


def test_of_many_pushes_on_one_base_exactly_one_is_applied(ingress, writer):
    for _ in range(10):
        drafts = [writer.draft(f"198.18.2.{n}") for n in range(8)]
        with ThreadPoolExecutor(8) as pool:
            statuses = list(pool.map(writer.push, drafts))
        assert sorted(statuses) == [200] + [409] * 7
        assert ingress.served(writer.app.host, 1) == {f"198.18.2.{statuses.index(200)}"}


def test_a_push_waits_for_the_lock_and_gives_up(ingress, writer):
    with (ingress.mount / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert writer.push(writer.draft(C)) == 503
        assert ingress.served(writer.app.host) == {B}
    assert writer.push(writer.draft(C)) == 200


def test_a_lapsed_lease_is_final(ingress, writer):
    assert writer.push(writer.draft() | {"lease_ms": 50}) == 200
    until(lambda: writer.state()["lease_ms"] == 0)
    assert writer.push(writer.draft()) == 409
    writer.claim()
    assert writer.push(writer.draft()) == 200
    assert ingress.served(writer.app.host) == {A}


def test_a_change_that_is_added_to_the_table_holds_its_pod_back(ingress, sidecar, writer):
    assert ingress.served(writer.app.host) == {B}  # so that the workers have read the table
    line = '{"everything":true,"since":"1"}\n'
    push = writer.draft(C) | {"added_changes": line}
    del push["changes"]
    assert writer.push(push) == 200
    assert sidecar.control("changes").json["changes"] == "on\n" + line
    assert C not in ingress.served(writer.app.host)


def test_a_malformed_push_gets_400_and_none_of_it_is_applied(ingress, writer):
    good, before = writer.draft(C), writer.stored()
    bad_lists = [
        "127.0.0.1:10246",
        "127.000.0.1:80",
        "[::1]:80",
        "[::ffff:7f00:1]:80",
        "0.0.0.0:80",
    ]
    bad_lists += [f"{A}:0", f"{A}:70000", A, "256.0.0.1:80", "example.test:80", f"{A}:80\n", 7]
    bad_lists += ["[fd00::1::2]:80", " ".join(f"{A}:{1 + n}" for n in range(20001))]
    bad_entries = [writer.entry(each) for each in bad_lists]
    bad_entries += [writer.entry("") | {"last_resort": x} for x in ("127.0.0.1", f"{A}:80", 7)]
    bad_entries += [writer.entry("") | {field: "127.0.0.1"} for field in ("removed", "unready")]
    bad_entries += [writer.entry("") | {"cutoff": x} for x in (1, "-1", "0.5")]
    bad_entries += [writer.entry("") | {"identities": []}, {"peers": ""}, 5]
    bodies = [good | {"entries": good["entries"] | {"other": each}} for each in bad_entries]
    bodies += [b"", b"{", b"[]", b"null", good | {"entries": [1]}, good | {"generation": 0}]
    bodies += [good | {"lease_ms": 0}, good | {"epoch": "1"}, good | {"base": 0.5}]
    bodies += [good | {"is_stale": "no"}]
    bodies += [good | {"changes": x} for x in (7, "", "{}\n", "on\n{\n", "on\n{}", "on\n7\n")]
    bodies += [good | {"added_changes": "{}\n"}]  # beside a whole table
    assert [writer.push(body) for body in bodies] == [400] * len(bodies)
    assert writer.stored() == before
    assert ingress.served(writer.app.host) == {B}


def test_the_routes_need_the_token_and_the_protocol(ingress, sidecar, writer):
    before = writer.stored()
    for route, body in [("push", writer.draft(C)), ("release", {}), ("state", None)]:
        for token in (None, "Bearer wrong", ""):
            assert sidecar.control(route, body, Authorization=token).status == 401
    for route in ("controller-backends", "entries"):
        assert sidecar.control(route, Authorization=None).status == 401
    assert writer.push(writer.draft(C), **{"Endpointsync-Protocol": "1"}) == 426
    assert sidecar.control("nothing").status == 404
    assert writer.stored() == before
    assert ingress.served(writer.app.host) == {B}


def test_an_oversized_push_is_refused_before_it_is_read(ingress, writer):
    token = (ingress.mount / "token").read_text().strip()
    with socket.create_connection(("127.0.0.1", ingress.status_port), 10) as connection:
        connection.sendall(
            b"POST /configuration/endpointsync/push HTTP/1.1\r\nHost: a\r\nContent-Length: 4194305"
            b"\r\nEndpointsync-Protocol: %d\r\nAuthorization: Bearer %b\r\n\r\n"
            % (PROTOCOL, token.encode())
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_fuzzed_pushes_are_applied_whole_or_refused(ingress, writer):
    @FUZZ
    @given(st.data())
    def push_one(data):
        before, body = writer.stored(), writer.draft(B)
        target = data.draw(st.sampled_from([body, body["entries"], *body["entries"].values()]))
        target[data.draw(st.sampled_from(sorted(target.keys() - {"lease_ms"})))] = data.draw(JSON)
        raw = bytearray(json.dumps(body).encode())
        if data.draw(st.booleans()):
            at = data.draw(st.integers(0, 1000)) % len(raw)
            raw[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
        status = writer.push(bytes(raw))
        assert status in (200, 400, 409)
        assert (writer.stored() == before) == (status != 200)
        writer.claim()  # in case the lease has been cut short

    push_one()
    assert writer.push(writer.draft(C)) == 200
    assert ingress.served(writer.app.host) == {C}
    assert writer.state()["errors"] == 0


def test_lua_and_the_sidecar_agree_on_what_a_pod_address_is(writer):
    octet = st.sampled_from(["0", "00", "1", "018", "127", "169", "254", "255", "256", "0127", ""])
    group = st.sampled_from(["", "0", "1", "fe80", "FEC0", "fd00", "ffff", "1.2.3.4", "12345"])
    dotted = st.lists(octet, min_size=4, max_size=4).map(".".join)

    @FUZZ
    @given(dotted | st.lists(group, min_size=2, max_size=9).map(":".join))
    def compare(address):
        body = writer.draft() | {"entries": {"unused": writer.entry(peers.join(address, 80))}}
        assert (writer.push(body) == 200) == peers.is_pod_address(address)

    compare()


def extend(writer, lease_ms, **changed):
    return writer.control("extend", writer.message | {"lease_ms": lease_ms} | changed)


def test_an_extension_outlasts_the_lease_but_not_six(ingress, writer):
    assert writer.push(writer.draft() | {"lease_ms": 20_000}) == 200
    assert 20_000 < extend(writer, 100_000).json["lease_ms"] <= 100_000
    assert extend(writer, 10).json["lease_ms"] > 20_000
    assert extend(writer, 100_000, epoch=9).status == 409
    assert ingress.served(writer.app.host) == {B}
    assert writer.push(writer.draft() | {"lease_ms": 500}) == 200
    until(lambda: extend(writer, 500).status == 409)
    assert ingress.served(writer.app.host) == {A}


def test_a_post_ends_the_extensions(ingress, writer):
    ingress.post(ingress.backends())
    assert extend(writer, 100_000).json["lease_ms"] <= 2000
