"""What becomes of a backend: the last resort, kept lists, the canary hold and the twins."""

import pytest

from endpointsync.cluster.mirror import Listing, Mirror
from endpointsync.compute.backend import Ingresses, Sight
from endpointsync.compute.objects import Kind
from endpointsync.compute.result import Fresh, Kept, Left
from tests.lab.apps import DRAINING, STOPPING, UNREADY, A, B, C, endpoint, ingress_body, slice_body
from tests.unit.world import PORTS, SPEC, World

WEB = "a-web-53"
SELECTING = SPEC | {"selector": {"app": "web"}}
HEADLESS = {"clusterIP": "None", "ports": PORTS}


def pod(address, uid, conditions=None):
    return endpoint(address, conditions or {}) | {"targetRef": {"uid": uid}}


def serving(*pods):
    world = World()
    world.service("a/web", SELECTING)
    world.pods("a/web", pods)
    world.post(WEB, SELECTING, *[p if isinstance(p, str) else p["addresses"][0] for p in pods])
    return world


def last_resort(world):
    return set(world.snapshot.entry(WEB).last_resort.split())


def test_a_backend_is_fresh_kept_or_left():
    world = serving(A)
    backend = world.snapshot.backends[WEB]
    assert isinstance(backend.result, Fresh)
    world.service("a/web", None)
    assert backend.result == Kept(backend.entry, "service-gone")
    world.post(WEB, None)
    assert backend.result == Left("no-service") and not world.snapshot.store.leftovers


def test_only_terminating_pods_are_a_last_resort():
    world = serving(A, B, C)
    world.pods("a/web", [endpoint(A, DRAINING), endpoint(B, STOPPING), endpoint(C, UNREADY)])
    assert (world.outcome(WEB), last_resort(world)) == ("", {A, B})


def test_a_pod_that_has_left_its_slice_comes_last_and_goes_with_the_controllers_list():
    world = serving(A, B)
    world.pods("a/web", [endpoint(A, DRAINING), endpoint(B, DRAINING)])
    world.pods("a/web", [endpoint(B, DRAINING)])
    assert last_resort(world) == {B}
    world.pods("a/web", [])
    assert last_resort(world) == {B}  # the last to leave
    world.pods("a/web", [endpoint(B, UNREADY)])  # a new pod has that address
    assert last_resort(world) == {A}
    world.post(WEB, SELECTING)
    assert last_resort(world) == set() and not world.snapshot.store.leftovers


@pytest.mark.parametrize(("uid", "stays"), [("one", True), ("another", False), ("", False)])
@pytest.mark.parametrize("conditions", [None, DRAINING], ids=["kept", "terminating"])
def test_an_address_is_dropped_when_another_pod_has_it(conditions, uid, stays):
    world = serving(pod(A, "one"))
    world.pods("a/web", [pod(A, "one", conditions)])
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    world.pods("b/other", [pod(A, uid)])
    assert bool(last_resort(world) or world.outcome(WEB)) == stays


def test_a_kept_pod_follows_its_readiness_in_a_renamed_service():
    world = serving(pod(A, "one"))
    world.pods("a/renamed", [pod(A, "one")])
    world.service("a/web", None)
    for conditions, outcome in ((UNREADY, ""), (None, f"{A}:1053"), (DRAINING, f"{A}:1053")):
        world.pods("a/renamed", [pod(A, "one", conditions)])
        assert world.outcome(WEB) == outcome


async def test_a_listing_that_brings_a_deletion_and_a_reuse_at_once_drops_the_address():
    world = serving(A)
    touch = lambda kind, service, _: world.snapshot.touch(kind, service, 0)  # noqa: E731
    mirror, listing = Mirror(Kind.SLICE, world.snapshot.store, touch, ""), Listing()
    raw = slice_body("b", "other", "other-1", [A], [])
    listing.position = raw["metadata"]["resourceVersion"] = "99"
    await mirror.add_page(listing, [raw])
    await mirror.swap_in(listing, {})
    assert world.outcome(WEB) == ""


def test_pods_that_share_their_nodes_address_do_not_end_each_others_last_resort():
    world = serving(pod(A, "one"))
    world.pods("b/exporter", [pod(A, "another")])
    world.pods("a/web", [pod(A, "one", DRAINING)])
    world.pods("b/exporter", [pod(A, "another"), pod(B, "third")])
    assert last_resort(world) == {A}


def test_a_kept_list_outlasts_its_slices_going_one_by_one():
    world = serving(A)
    world.pods("a/web", [B], part=2)
    world.service("a/web", None)
    for part in (1, 2):
        world.put(Kind.SLICE, f"a/web-{part}", None)
        assert world.outcome(WEB) == f"{A}:1053 {B}:1053"


@pytest.mark.parametrize("ports", [PORTS, []], ids=["fresh", "kept"])
def test_while_blind_every_pod_that_the_controller_lists_is_a_last_resort(ports):
    world = serving(A)
    world.service("a/web", SELECTING | {"ports": ports})
    world.pods("a/web", [endpoint(A, UNREADY)])
    for blind, expected in ((True, {A}), (False, set())):
        world.snapshot.set_sight(Sight(blind), 0)
        assert last_resort(world) == expected


class Canary(World):
    def __init__(self, **annotations):
        super().__init__()
        self.snapshot.set_sight(Sight(False, Ingresses.CURRENT), 0)
        self.service("a/web", SPEC)
        self.pods("a/web", [A])
        self.rules(50, **annotations)
        self.posted(50, A)

    def rules(self, weight, name="canary", **more):
        notes = {"canary": "true", "canary-weight": weight} | more
        self.put(Kind.INGRESS, f"a/{name}", ingress_body("a", name, "host", "web", 53, notes))

    def posted(self, weight, *pods, **policy):
        policy |= {"weight": weight, "weightTotal": 100}
        self.post(WEB, SPEC, *pods, noServer=True, trafficShapingPolicy=policy)

    def has(self, *pods):
        return self.outcome(WEB).split() == [f"{each}:1053" for each in pods]


def test_a_canary_takes_new_pods_only_under_the_rules_that_are_posted():
    world = Canary()
    world.pods("a/web", [A, B])
    world.rules(0)
    assert world.has(A, B)
    world.pods("a/web", [B, C])
    assert world.has(B) and world.snapshot.backends[WEB].reason == "canary-hold"
    world.posted(0, A)
    assert world.has(B, C) and world.snapshot.backends[WEB].reason is None


def test_a_pod_that_the_controller_lists_passes_the_hold():
    world = Canary()
    world.rules(20)
    world.pods("a/web", [B])
    world.rules(30)
    world.pods("a/web", [B, C])
    world.posted(20, B)
    assert world.has(B)


def test_a_slice_event_that_overtakes_the_ingress_event_is_taken_back():
    world = Canary()
    world.resource_version = 20
    world.pods("a/web", [A, B])
    world.resource_version = 10
    world.rules(0)
    assert world.has(A)


@pytest.mark.parametrize(
    ("annotations", "policy", "held"),
    [
        ({"canary-by-header": " Try "}, {"header": "Try"}, False),
        ({"canary-by-header": "Try"}, {}, True),
        ({"canary-by-header-value": "a"}, {"headerValue": "b"}, True),
        ({"canary-by-header-pattern": "a.*"}, {"headerPattern": "a.*"}, False),
        ({"canary-by-cookie": "a"}, {}, True),
        ({"canary-weight-total": "1000"}, {}, True),
        ({"canary-weight-total": "many"}, {}, False),
        ({"canary": "false"}, {}, True),
    ],
)
def test_every_rule_counts(annotations, policy, held):
    world = Canary(**annotations)
    world.posted(50, A, **policy)
    world.pods("a/web", [B])
    assert world.has(B) != held


@pytest.mark.parametrize(
    ("sight", "held"), [(Ingresses.UNSURE, True), (Ingresses.FORBIDDEN, False)]
)
def test_without_a_view_of_ingresses(sight, held):
    world = Canary()
    world.snapshot.set_sight(Sight(False, sight), 0)
    if not held:
        world.put(Kind.INGRESS, "a/canary", None)
    world.pods("a/web", [B])
    assert world.has(B) != held


def test_an_ingress_keeps_only_its_hosts_backends_and_rules():
    world = World()
    raw = ingress_body("a", "web", "web.test", "web", "http", {"server-snippet": "secret"})
    raw["spec"]["defaultBackend"] = {"service": {"name": "rest", "port": {"number": 80}}}
    world.put(Kind.INGRESS, "a/web", raw)
    kept = world.snapshot.store.objects[Kind.INGRESS]["a/web"]
    assert (kept.hosts, kept.backends) == (("web.test",), ("a-rest-80", "a-web-http"))
    assert "secret" not in repr(kept)


@pytest.mark.parametrize("deletion", ["before our start", "seen", "none"])
def test_a_headless_service_that_may_be_a_twin_needs_a_listed_pod(deletion):
    world = World()
    for _ in range(0 if deletion == "before our start" else 2):
        world.snapshot.end_post(0)
    if deletion == "seen":
        world.service("a/b-c", HEADLESS)
        world.service("a/b-c", None)
    world.service("a-b/c", HEADLESS)
    world.pods("a-b/c", [C])
    for listed, reason in (((), "unproven"), ((A,), "ambiguous")):
        world.post("a-b-c-53", HEADLESS, *listed)
        assert world.outcome("a-b-c-53") == (f"{C}:1053" if deletion == "none" else reason)
    world.post("a-b-c-53", HEADLESS, C)
    assert world.outcome("a-b-c-53") == f"{C}:1053"
