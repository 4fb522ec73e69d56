"""The logic between the cache and the pusher, which HTTP, TCP and UDP share."""

import pytest

from endpointsync.model import backend
from tests.lab.apps import A, B, C
from tests.unit.world import SPEC, World


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("tcp-a-dns-53", f"{B}:1053"),
        ("udp-a-dns-53", f"{B}:2053"),
        ("udp-a-dns-udp", f"{B}:2053"),
        ("udp-a-dns-tcp", ""),
        ("tcp-a-dns-1053", ""),  # unlike HTTP, a target port does not count
    ],
)
def test_a_stream_backend_goes_by_port_and_protocol(name, outcome):
    world = World(stream=True)
    world.post(name, SPEC)
    world.pods("a/dns", [B])
    world.service("a/dns", SPEC)
    assert world.outcome(name) == outcome


def test_an_event_costs_only_the_backends_that_it_touches(monkeypatch):
    world = World()
    for number in range(100):
        spec = SPEC | {"clusterIP": f"198.19.0.{number}"}
        world.service(f"a/s{number}", spec)
        world.post(f"a-s{number}-53", spec)
    updated, update = [], backend.Backend.update
    spy = lambda self, *rest: updated.append(self.controller_backend.name) or update(self, *rest)  # noqa: E731
    monkeypatch.setattr(backend.Backend, "update", spy)
    revision = world.snapshot.revision
    world.pods("a/s1", [A])
    world.service("a/s2", None)
    world.edit("a-s3-53")
    assert updated == ["a-s1-53", "a-s2-53"]
    assert world.snapshot.revision == revision + 2


def test_a_reused_cluster_ip_does_not_move_a_backend_to_another_tenant():
    world = World()
    world.service("a/b-c", SPEC)
    world.pods("a/b-c", [A])
    world.post("a-b-c-53", SPEC, A)
    world.service("a/b-c", None)
    world.pods("a-b/c", [C])
    world.service("a-b/c", SPEC)
    assert world.outcome("a-b-c-53") == "ambiguous"
    world.post("a-b-c-53", SPEC, B)
    assert world.outcome("a-b-c-53") == "ambiguous"
    world.post("a-b-c-53", SPEC, C)
    assert world.outcome("a-b-c-53") == f"{C}:1053"


def test_an_expired_backend_leaves_nothing_behind():
    world = World()
    empty = [name for name, value in vars(world.snapshot).items() if value in ({}, [], set())]
    empty.remove("unpushed")
    world.service("a/web", SPEC)
    world.post("a-web-53", SPEC)
    world.snapshot.record_removed("a-web-53", 10)
    world.snapshot.expire(9)
    assert world.outcome("a-web-53") == ""
    world.snapshot.expire(10)
    assert not world.snapshot.backends and not world.snapshot.index.removed
    assert empty and all(len(getattr(world.snapshot, name)) == 0 for name in empty)
