"""How much work the routes and `resume` do among many backends, and that the routes let other tasks
run meanwhile, which may remove what they are reading."""

import asyncio
import json
import math
import time
from types import SimpleNamespace

import pytest

from endpointsync.api import backends, survey
from endpointsync.api.wait import membership
from endpointsync.commands import pause
from endpointsync.model.entry import Entry
from endpointsync.model.objects import Kind
from endpointsync.support import loopback, timing
from tests.lab.apps import (
    UNREADY,
    A,
    B,
    address,
    endpoint,
    ingress_body,
    ingress_with,
    rule,
    slice_body,
)
from tests.unit.world import SLICE_PORTS, SPEC

MANY = 30
SHARED = address(900)  # an unready pod that is in every Service
SCANS = [
    ("status", ""),
    ("diff", ""),
    ("metrics", ""),
    ("backends", ""),
    ("backends", SHARED),
    ("explain", SHARED),
    ("explain", "s7.test"),
    ("explain", "s7.tset"),
    ("explain", "a-s7-35"),
    ("history", "s7.test"),
]


def populate(console, count=MANY):
    """Adds Services with one ready pod each. The controller lists another pod for the first."""
    posted = []
    for number in range(count):
        name, pod = f"s{number}", address(1000 + number)
        spec = SPEC | {"clusterIP": f"198.19.{1 + number // 250}.{1 + number % 250}"}
        metadata, pods = {"namespace": "a", "name": name}, [pod, endpoint(SHARED, UNREADY)]
        console.server.write(Kind.SERVICE, {"metadata": metadata, "spec": spec})
        console.server.write(Kind.SLICE, slice_body("a", name, f"{name}-1", pods, SLICE_PORTS))
        console.server.write(Kind.INGRESS, ingress_body("a", name, f"{name}.test", name, 53))
        listed = [{"address": pod if number else B, "port": "1053"}]
        posted.append({"name": f"a-{name}-53", "service": {"spec": spec}, "endpoints": listed})
    console.nginx.post(posted)


def between_items(monkeypatch, action):
    """Makes this task's paced loops give way after every item, and calls `action` each time."""
    task = asyncio.current_task()

    async def give_way():
        if asyncio.current_task() is task:
            action()

    monkeypatch.setattr(timing, "_SLICE_SECONDS", -1)
    monkeypatch.setattr(timing, "give_way", give_way)


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or function(*given))
    return calls


def remove_all(snapshot):
    for name in list(snapshot.backends):
        snapshot.record_removed(name, time.monotonic())
    snapshot.expire(math.inf)
    for kind in (Kind.SLICE, Kind.INGRESS):
        for key in list(snapshot.cache.objects[kind]):
            snapshot.cache.put(kind, key, None)


async def call(console, route, what):
    request = SimpleNamespace(query={"what": what}, remote="127.0.0.1")
    return await getattr(console._routes, route)(request)


@pytest.mark.parametrize(("route", "what"), SCANS)
async def test_a_scan_gives_way_and_survives_the_loss_of_what_it_reads(
    console, monkeypatch, route, what
):
    populate(console)
    async with console.running():
        turns, snapshot = [], console.engine.planes[0].snapshot
        between_items(monkeypatch, lambda: turns.append(1))
        await call(console, route, what)
        assert len(turns) >= MANY

        between_items(monkeypatch, lambda: setattr(console.sidecar, "engine", None))
        assert (await call(console, route, what)).status in (200, 404, 503)
        console.sidecar.engine = console.engine

        between_items(monkeypatch, lambda: remove_all(snapshot))
        response = await call(console, route, what)
        assert response.status in (200, 404) and b"a-s9-53" not in response.body


async def test_diff_leaves_out_a_backend_that_goes_after_it_was_seen_to_differ(
    console, monkeypatch
):
    populate(console)
    async with console.running():
        assert [each["backend"] for each in (await console.get("diff"))["differences"]] == [
            "a-s0-53"
        ]
        seen, snapshot = calls_of(monkeypatch, survey, "differs"), console.engine.planes[0].snapshot
        between_items(monkeypatch, lambda: len(seen) > 2 and remove_all(snapshot))
        assert (await console.get("diff"))["differences"] == []


async def test_status_counts_again_if_the_lease_ends_meanwhile(console, monkeypatch):
    populate(console)
    async with console.running(mode="enforce"):
        assert (await console.get("status"))["planes"]["http"]["backends"]["held"] == MANY
        plane = type(console.engine.planes[0])
        between_items(monkeypatch, lambda: monkeypatch.setattr(plane, "holding", False))
        http = (await console.get("status"))["planes"]["http"]
        assert not http["holding"]
        assert http["backends"] == {"held": 0, "observed": MANY, "controller": 0}


async def test_only_the_metrics_diagnose_every_backend(console, monkeypatch):
    populate(console)
    async with console.running():
        diagnosed = calls_of(monkeypatch, survey, "diagnose")
        await console.get("status")
        assert not diagnosed
        await call(console, "metrics", "")
        assert len(diagnosed) == MANY


async def test_backends_builds_no_row_that_it_neither_shows_nor_filters(console, monkeypatch):
    populate(console)
    monkeypatch.setattr(backends, "MOST_ROWS", 1)
    async with console.running():
        built = calls_of(monkeypatch, backends, "_row")
        table = await console.get("backends")
        assert (len(built), table["matching"], table["total"]) == (1, MANY, MANY)
        table = await console.get("backends", differing="true")
        assert (table["matching"], table["total"]) == (1, MANY)


async def test_a_pod_is_found_in_all_of_its_many_services(console):
    populate(console)
    async with console.running():
        assert (await console.get("backends", what=SHARED))["matching"] == MANY


async def test_an_alias_leads_to_the_paths_that_other_ingresses_add_to_its_server(console):
    populate(console)
    for name, path, notes in (("s1", "/", {"server-alias": "alias.test"}), ("s2", "/two", None)):
        rules = [rule("site.test", name, 53, path, "Prefix")]
        console.server.write(Kind.INGRESS, ingress_with("a", name, rules, notes))
    async with console.running():
        assert (await console.get("explain", what="alias.test/two"))["backend"] == "a-s2-53"


async def test_wait_works_out_the_uses_only_of_backends_that_have_the_address(console, monkeypatch):
    populate(console)
    async with console.running():
        plane, read = console.engine.planes[0], calls_of(monkeypatch, membership, "_uses")
        for pod, count in ((address(1007), 1), (B, 1), (SHARED, MANY), (address(901), 0)):
            read.clear()
            for name in list(plane.snapshot.backends):
                await membership.examine(plane, name, {membership.pack(pod)})
            assert len(read) == count, pod


@pytest.mark.parametrize("field", ["peers", "draining", "unready", "last_resort"])
@pytest.mark.parametrize(
    ("wanted", "spelling", "peer"),
    [
        (A, A, f"{A}:80"),
        ("198.18.0.7", "198.018.0.007", "198.018.0.007:80"),
        ("2001:db8::1", "2001:DB8:0::1", "[2001:DB8:0::1]:80"),
    ],
)
def test_wait_skips_no_backend_whose_old_or_new_entry_has_the_address(
    field, wanted, spelling, peer
):
    empty, addresses = Entry("a/web", (), ""), {membership.pack(wanted)}
    entry = empty._replace(**{field: peer if field in ("peers", "draining") else spelling})

    def is_skipped(possible, ours):
        return membership._surely_lacks(membership._Sources([], "", possible, ours, []), addresses)

    assert is_skipped([empty], empty)
    assert not is_skipped([entry, empty], empty)
    assert not is_skipped([None], entry)


@pytest.mark.parametrize(
    ("mode", "seconds", "said", "statuses"),
    [
        ("enforce", 3, "Resumed in mode enforce.", 2),
        ("enforce", 60, "Resumed, but not yet in effect: not yet", 2),
        ("off", 60, "Resumed, but not yet in effect: not yet", 1),
    ],
)
async def test_resume_does_not_poll_the_status(console, monkeypatch, mode, seconds, said, statuses):
    asked, healthy_at = [], time.monotonic() + seconds

    async def exchange(host, port, request, seconds):
        is_healthy = time.monotonic() > healthy_at
        if request.startswith(b"GET /healthz "):
            return 200 if is_healthy else 503, b""
        asked.append(request)
        status = {"healthy": is_healthy, "problem": "not yet", "mode": mode, "planes": {}}
        return 200, json.dumps(status).encode()

    monkeypatch.setattr(loopback, "exchange", exchange)
    assert await pause._resumed(console.settings) == said
    assert len(asked) == statuses
