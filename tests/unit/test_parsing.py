"""The readers of watch streams, objects and the controller's list, on odd and random input."""

import contextlib
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpointsync.cluster import events
from endpointsync.cluster.api import ApiError
from endpointsync.cluster.cache_writer import CacheWriter, ListResult
from endpointsync.cluster.events import BrokenStream, Event, EventReader
from endpointsync.model import controller_backends, objects
from endpointsync.model.cache import Cache
from endpointsync.model.objects import Kind
from tests.fuzz import FUZZ, JSON
from tests.lab.apps import A, address, endpoint, ingress_body, slice_body

SLICE = slice_body("shop", "web", "web-1", [endpoint(A, zone="a")], [{"name": "x", "port": 80}])
SLICE["metadata"] |= {"resourceVersion": "7", "annotations": {"note": "€ \n }{"}}
SERVICE = {
    "metadata": SLICE["metadata"],
    "spec": {"clusterIP": "None", "selector": {"a": "b"}, "ports": [{"port": 1, "targetPort": 2}]},
}
INGRESS = ingress_body("shop", "web", "web.test", "web", 80, {"canary": "true", "canary-weight": 5})
INGRESS["metadata"]["resourceVersion"] = "7"
LINE = json.dumps({"type": "ADDED", "object": SLICE}, ensure_ascii=False).encode() + b"\n"


def read(chunks):
    reader = EventReader()
    return [event for chunk in chunks for event in reader.feed(chunk)], reader.mid_event


def damage(data, document):
    """Replaces one value, anywhere in a copy of the document."""
    document = parent = copy.deepcopy(document)
    while True:
        key = data.draw(
            st.sampled_from(list(parent if type(parent) is dict else range(len(parent))))
        )
        if not (parent[key] and type(parent[key]) in (dict, list) and data.draw(st.integers(0, 3))):
            parent[key] = data.draw(JSON)
            return document
        parent = parent[key]


def test_a_stream_reads_the_same_whole_and_a_byte_at_a_time():
    stream = LINE * 2 + LINE[:50]
    assert read([stream]) == ([Event("ADDED", SLICE)] * 2, True)
    assert read([bytes([byte]) for byte in stream]) == read([stream])


def test_an_oversized_event_is_named_and_the_next_one_is_read(monkeypatch):
    monkeypatch.setattr(events, "MAX_EVENT_BYTES", len(LINE))
    large = LINE.replace(b'"addressType"', b'"pad":"%b","addressType"' % (b"x" * 5000))
    stream = large + LINE
    expected = [Event("ADDED", {"metadata": SLICE["metadata"]}, True), Event("ADDED", SLICE)]
    assert read([stream]) == read([bytes([byte]) for byte in stream]) == (expected, False)
    with pytest.raises(BrokenStream, match="over the limit"):
        read([b"x" * 5000])


@FUZZ
@given(st.integers(0, len(LINE) * 2), st.integers(0, 9), st.binary(max_size=9), st.integers(1, 99))
def test_damaged_bytes_read_the_same_in_any_chunks(at, removed, inserted, size):
    stream = (LINE * 2)[:at] + inserted + (LINE * 2)[at + removed :]
    outcomes = []
    for chunks in ([stream], [stream[n : n + size] for n in range(0, len(stream), size)]):
        try:
            outcomes.append(read(chunks))
        except BrokenStream as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@FUZZ
@given(
    st.data(),
    st.sampled_from(
        [
            *((Kind.SLICE, SLICE), (Kind.SERVICE, SERVICE), (Kind.INGRESS, INGRESS)),
            (Kind.CONFIGMAP, {"metadata": SERVICE["metadata"], "data": {"key": "value"}}),
            (Kind.CLASS, {"metadata": SERVICE["metadata"], "spec": {"controller": "ours"}}),
        ]
    ),
)
def test_a_damaged_event_leaves_other_objects_alone(data, sample):
    kind, raw = sample
    cache = Cache()
    bystander = objects.parse(kind, raw, "other/one", "1", "")
    cache.put(kind, "other/one", bystander)
    kinds = st.sampled_from(["ADDED", "DELETED", "BOOKMARK", "ERROR"])
    event = damage(data, {"type": data.draw(kinds), "object": raw})
    with contextlib.suppress(BrokenStream, ApiError):
        for each in EventReader().feed(json.dumps(event).encode() + b"\n"):
            CacheWriter(kind, cache, lambda *_: None, None).apply(each)
    assert cache.objects[kind]["other/one"] is bystander
    assert all(each.readable or each.problem for each in cache.objects[kind].values())


def at(name, resource_version):
    return {"metadata": {"namespace": "a", "name": name, "resourceVersion": str(resource_version)}}


async def test_neither_a_list_nor_an_event_takes_an_object_backwards():
    cache, list_result = Cache(), ListResult()
    cache_writer = CacheWriter(Kind.SLICE, cache, lambda *_: None, "")
    list_result.resource_version = "10"
    with cache_writer.recording() as delivered:
        cache_writer.apply(Event("ADDED", at("gone-by-10", 3)))
        await cache_writer.add_page(
            list_result, [at("changed-later", 4), at("deleted-later", 5), at("x", 9)]
        )
        cache_writer.apply(Event("MODIFIED", at("changed-later", 11)))
        cache_writer.apply(Event("DELETED", at("deleted-later", 12)))
        await cache_writer.swap_in(list_result, delivered)
    assert not cache_writer.apply(Event("MODIFIED", at("x", 8)))
    cached = cache.objects[Kind.SLICE]
    assert {k: v.resource_version for k, v in cached.items()} == {
        "a/changed-later": "11",
        "a/x": "9",
    }


BACKEND = {"name": "one", "service": SERVICE, "endpoints": [{"address": A, "port": "80"}]}


@FUZZ
@given(st.data())
def test_a_damaged_backend_leaves_the_others_alone(data):
    backends = [damage(data, BACKEND) | {"name": "damaged"}, BACKEND]
    _, good = read_post(json.dumps(backends), {})
    assert (good.peers, good.reason) == (f"{A}:80", None)


def test_only_changed_backends_are_decoded_again():
    def post(*backends):
        return json.dumps(backends, separators=(",", ":"))

    other = BACKEND | {"name": "two"}
    known = {each.name: each for each in read_post(post(BACKEND, other), {})}
    moved = other | {"endpoints": [{"address": A, "port": "81"}]}
    changed, same = read_post(post(moved, BACKEND), known)
    assert same is known["one"] and changed.peers == f"{A}:81"
    assert list(read_post("[]", known)) == []
    for text in ("nil", "{}", "[1]", post(BACKEND)[:-1], post(BACKEND, other).replace("},{", "}{")):
        with pytest.raises(ValueError):
            list(read_post(text, known))


@pytest.mark.parametrize("pods", [1, 5000])
def test_a_backend_of_any_length_and_script_is_read_whole(pods):
    endpoints = [{"address": A, "port": str(port + 1)} for port in range(pods)]
    policy = {"header": "h", "headerValue": "größe 大"}
    canary = BACKEND | {"endpoints": endpoints, "noServer": True, "trafficShapingPolicy": policy}
    text = json.dumps([canary, BACKEND | {"name": "ü"}], ensure_ascii=False, separators=(",", ":"))
    first, second = read_post(text, {})
    assert len(first.peers.split()) == pods and "größe 大" in first.canary
    assert (second.name, second.peers) == ("ü", f"{A}:80")
    again = list(read_post(text, {"one": first, "ü": second}))
    assert again[0] is first and again[1] is second
    with pytest.raises(ValueError):
        list(read_post(text[: len(text) // 2], {}))


@pytest.mark.parametrize("piece", [1000, 8191, 65536])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_post_that_comes_in_pieces_reads_the_same_and_is_not_kept(piece, indent):
    listed = [{"address": address(n), "port": "80"} for n in range(500)]
    backends = [{"name": f"ü{n}", "endpoints": listed[: n % 9 or n]} for n in range(500)]
    text = f" {json.dumps(backends, indent=indent, ensure_ascii=False)}".encode()
    whole = {each.name: each for each in controller_backends.read(text, {})}
    for known in ({}, whole):
        kept, found = bytearray(), {}
        for start in range(0, len(text), piece):
            kept += text[start : start + piece]
            found |= {
                each.name: each for each in controller_backends.read(kept, known, is_last=False)
            }
            assert len(kept) < len(text) / 8
        assert found | {each.name: each for each in controller_backends.read(kept, known)} == whole
        with pytest.raises(ValueError):
            list(controller_backends.read(kept[:-1], known))


def read_post(text, known):
    return controller_backends.read(bytearray(text.encode()), known)
