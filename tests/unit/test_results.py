"""What becomes of a backend: the last resort, a wait for its rules, and the twins."""

import pytest

from endpointsync.cluster.mirror import Listing, Mirror
from endpointsync.model.backend import Following, Left, Waiting
from endpointsync.model.objects import Kind
from endpointsync.model.resolve import Options
from endpointsync.model.snapshot import BlindSpots
from tests.lab.apps import DRAINING, STOPPING, UNREADY, A, B, C, D, endpoint, slice_body
from tests.unit.world import PORTS, SLICE_PORTS, SPEC, World

WEB = "a-web-53"
HEADLESS = {"clusterIP": "None", "ports": PORTS}
MOVED = SPEC | {"ports": [PORTS[0] | {"targetPort": 9090}]}
MOVED_SLICE = [SLICE_PORTS[0] | {"port": 9090}]


def pod(address, uid, conditions=None):
    return endpoint(address, conditions or {}) | {"targetRef": {"uid": uid}}


def serving(*pods, **more):
    world = World()
    world.service("a/web", SPEC)
    world.pods("a/web", pods)
    world.post(WEB, SPEC, *[p if isinstance(p, str) else p["addresses"][0] for p in pods], **more)
    return world


def in_use(world):
    return {peer.removesuffix(":1053") for peer in world.snapshot.entry(WEB).peers.split()}


def last_resort(world):
    return set(world.snapshot.entry(WEB).last_resort.split())


def test_a_backend_is_fresh_waiting_or_left():
    world = serving(A)
    backend = world.snapshot.backends[WEB]
    assert isinstance(backend.state, Following)
    world.service("a/web", None)
    assert isinstance(backend.state, Waiting) and world.snapshot.awaited(WEB) == "service a/web"
    world.post(WEB, None)
    assert backend.state == Left("no-service") and not world.snapshot.cache.dropped


def test_the_last_resort_is_what_is_still_in_the_slices():
    world = serving(A, B, C, D, sessionAffinityConfig={"name": "cookie"})
    world.pods("a/web", [endpoint(A, DRAINING), endpoint(B, STOPPING), endpoint(C, UNREADY)])
    assert (in_use(world), last_resort(world)) == (set(), {A, B, C})
    assert world.snapshot.entry(WEB).unready == C
    world.pods("a/web", [endpoint(B, STOPPING)])
    assert last_resort(world) == {B}
    world.pods("a/web", [])
    assert last_resort(world) == set()
    world.post(WEB, SPEC)
    assert not world.snapshot.cache.dropped


def test_a_pod_on_an_earlier_port_is_a_last_resort():
    world = serving(A)
    world.pods("a/web", [A], ports=MOVED_SLICE)
    assert (in_use(world), last_resort(world)) == ({f"{A}:9090"}, {A})


def test_a_waiting_backend_gains_only_what_the_controller_lists():
    world = serving(A)
    world.pods("a/web", [A, B])
    world.edit(WEB)
    world.pods("a/web", [A, B, C, D])
    assert (in_use(world), world.snapshot.entry(WEB).gated) == ({A, B}, f"{C} {D}")
    world.post(WEB, SPEC, A, C)
    assert in_use(world) == {A, B, C}
    world.load()
    assert (in_use(world), world.snapshot.entry(WEB).since) == ({A, B, C, D}, 7)
    assert not world.snapshot.awaited(WEB)


def test_a_waiting_backend_keeps_its_pods_until_they_stop_serving():
    world = serving(A, B, C, D)
    world.edit(WEB)
    world.pods("a/web", [endpoint(A, DRAINING), endpoint(B, STOPPING), endpoint(C, UNREADY)])
    assert (in_use(world), last_resort(world)) == ({A, D}, {B, C})
    world.pods("a/web", [C])  # A has exited
    assert (in_use(world), last_resort(world)) == ({C, D}, {A, B})
    world.post(WEB, SPEC, C)
    assert (in_use(world), last_resort(world)) == ({C}, set())


def test_a_wait_brings_no_pod_back():
    world = serving(A, B, C)
    world.pods("a/web", [endpoint(A, DRAINING), C])
    world.edit(WEB)
    assert in_use(world) == {C}


def test_an_early_pod_that_turns_unready_in_a_wait_stays_out():
    world = serving(A)
    world.pods("a/web", [A, B])
    world.edit(WEB)
    for pods in ([A, endpoint(B, UNREADY)], [A, B]):
        world.pods("a/web", pods)
        assert in_use(world) == {A}


@pytest.mark.parametrize("rule", ["Ingress", "Service"])
def test_a_slice_event_that_overtakes_its_rule_is_taken_back(rule):
    world = serving(A, B)
    world.resource_version = 20
    world.pods("a/web", [A, endpoint(B, DRAINING), C])
    world.resource_version = 10
    world.edit(WEB) if rule == "Ingress" else world.service("a/web", MOVED)
    assert in_use(world) == {A, B}


def test_a_rule_that_arrives_during_a_wait_takes_back_what_came_in_after_it():
    world = serving(A)
    world.resource_version = 20
    world.pods("a/web", [A, B])
    world.snapshot.set_blind_spots(BlindSpots(rules="the watch of ingresses"), 0)
    world.resource_version = 10
    world.edit(WEB)
    assert in_use(world) == {A}


def test_a_pod_that_a_post_brings_into_a_wait_is_only_for_workers_that_have_that_post():
    world = serving(A)
    world.edit(WEB)
    world.pods("a/web", [A, B])
    world.post(WEB, SPEC, A, B)
    assert (in_use(world), world.snapshot.entry(WEB).admitted) == ({A, B}, f"{B}:1053")


def test_a_wait_loses_a_pod_whose_address_is_suddenly_a_new_pods():
    world = serving(pod(A, "a"))
    world.pods("a/web", [pod(A, "a"), pod(B, "old")])
    world.edit(WEB)
    world.pods("a/web", [pod(A, "a"), pod(B, "new")])
    assert in_use(world) == {A}


def test_a_terminating_pod_is_a_last_resort_before_a_post_lists_it():
    world = serving(A)
    world.pods("a/web", [A, endpoint(B, DRAINING)])
    assert (in_use(world), last_resort(world)) == ({A}, {B})


def test_a_new_port_comes_in_with_the_controllers_post():
    world = serving(A)
    world.service("a/web", MOVED)
    world.pods("a/web", [A, B], ports=MOVED_SLICE)
    assert (in_use(world), world.snapshot.entry(WEB).gated) == ({A}, f"{A} {B}")
    world.post(WEB, MOVED, A, port=9090)
    assert in_use(world) == {f"{A}:9090", f"{B}:9090"}


def test_slices_that_are_dealt_out_afresh_change_nothing():
    world = serving(A, B)
    world.pods("a/web", [C, D], part=2)
    before = world.outcome(WEB)
    world.service("a/web", SPEC | {"ports": [*PORTS, {"name": "new", "port": 1}]})
    for part, pods in ((1, [D, A]), (2, [B, C])):
        world.pods("a/web", pods, part)
        assert world.outcome(WEB) == before


@pytest.mark.parametrize("deleted", [True, False], ids=["with the Service", "alone"])
def test_the_loss_of_all_slices_keeps_the_list(deleted):
    world = serving(A)
    world.pods("a/web", [B])
    if deleted:
        world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    assert in_use(world) == {B}
    world.post(WEB, SPEC)
    assert in_use(world) == set()


def test_a_new_selector_starts_no_wait():
    world = World()
    for selector, pods in (("blue", [A]), ("green", [B]), ("nothing", [])):
        world.service("a/web", HEADLESS | {"selector": {"app": selector}})
        world.pods("a/web", pods)
        if selector == "blue":
            world.post(WEB, HEADLESS | {"selector": {"app": selector}}, A)
        assert (in_use(world), last_resort(world)) == (set(pods), set())


def test_a_pod_without_the_port_does_not_end_the_use_of_terminating_ones():
    world = serving(A)
    world.snapshot.set_options(Options(use_terminating=True))
    world.pods("a/web", [B], part=2, ports=[])
    world.service("a/web", named := SPEC | {"ports": [PORTS[0] | {"targetPort": "main"}]})
    world.pods("a/web", [endpoint(A, DRAINING)], ports=SLICE_PORTS[:1])
    world.post(WEB, named)
    assert in_use(world) == {A} and not world.snapshot.awaited(WEB)


@pytest.mark.parametrize(("uid", "stays"), [("one", True), ("another", False), ("", False)])
@pytest.mark.parametrize("conditions", [None, DRAINING], ids=["kept", "terminating"])
def test_an_address_is_dropped_when_another_pod_has_it(conditions, uid, stays):
    world = serving(pod(A, "one"))
    world.pods("a/web", [pod(A, "one", conditions)])
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    for pods in ([pod(A, uid)], []):
        world.pods("b/other", pods)
        assert bool(last_resort(world) or in_use(world)) == stays


@pytest.mark.parametrize(("ports", "stays"), [(MOVED_SLICE, {A}), (SLICE_PORTS, set())])
def test_another_pod_on_the_nodes_address_counts_only_on_the_same_port(ports, stays):
    world = serving(pod(A, "one"))
    world.edit(WEB)
    world.pods("a/web", [pod(A, "one", DRAINING)])
    world.pods("b/exporter", [pod(A, "another")], ports=ports)
    assert in_use(world) == stays and not last_resort(world)


@pytest.mark.parametrize(("other", "stays"), [("a/renamed", {B}), ("b/other", set())])
def test_a_pod_that_only_the_controller_has_told_of_may_be_in_a_renamed_service(other, stays):
    world = serving(A)
    world.service("a/web", None)
    world.post(WEB, SPEC, B)
    world.pods(other, [pod(B, "one")])
    assert last_resort(world) - {A} == stays


def test_an_early_pod_is_lost_to_another_on_any_port():
    world = serving(A)
    world.pods("a/web", [A, pod(B, "one")])
    world.service("a/web", None)
    world.pods("b/other", [pod(B, "another")], ports=MOVED_SLICE)
    assert in_use(world) == {A}


def test_a_kept_pod_follows_its_readiness_in_a_renamed_service():
    world = serving(pod(A, "one"))
    world.pods("a/renamed", [pod(A, "one")])
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    for conditions, outcome in ((UNREADY, set()), (None, {A}), (DRAINING, {A})):
        world.pods("a/renamed", [pod(A, "one", conditions)])
        assert in_use(world) == outcome


async def test_a_listing_that_brings_a_deletion_and_a_reuse_at_once_drops_the_address():
    world = serving(A)
    touch = lambda kind, service, _: world.snapshot.touch(kind, service, 0, "")  # noqa: E731
    mirror, listing = Mirror(Kind.SLICE, world.snapshot.cache, touch, ""), Listing()
    raw = slice_body("b", "other", "other-1", [A], [])
    listing.position = raw["metadata"]["resourceVersion"] = "99"
    await mirror.add_page(listing, [raw])
    await mirror.swap_in(listing, {})
    assert (in_use(world), last_resort(world)) == (set(), set())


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
        assert in_use(world) == {A, B}


def test_while_blind_a_listed_pod_is_a_last_resort_unless_another_has_had_its_address():
    world = serving(A, B)
    world.pods("a/web", [])
    for pods in ([B], []):
        world.pods("b/other", pods)
    for blind, expected in ((True, {A}), (False, set())):
        world.snapshot.set_blind_spots(BlindSpots(blind), 0)
        assert last_resort(world) == expected


def test_a_restart_forgets_no_address_that_another_pod_has_had():
    world = serving(A, B)
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    world.pods("b/other", [B])
    later = World()
    later.post(WEB, SPEC, A, B)
    later.snapshot.inherit(WEB, world.snapshot.entry(WEB), {B, C}, 0)
    assert (in_use(later), last_resort(later)) == ({A}, set())


@pytest.mark.parametrize("cause", ["down", "blind"])
def test_an_address_that_may_have_changed_hands_unseen_stays_only_while_it_is_listed(cause):
    world = later = serving(A, B)
    world.pods("a/web", [A, B, C])
    if cause == "down":
        later = serving(A, B)
    else:
        later.snapshot.set_blind_spots(BlindSpots(pods=True, gap=True), 0)
    later.edit(WEB)
    later.pods("a/web", [A])
    if cause == "down":
        later.snapshot.inherit(WEB, world.snapshot.entry(WEB), {B, C}, 0)
    assert in_use(later) == {A, B}


def test_a_wait_goes_on_until_the_controllers_news_is_refuted():
    world = serving(A, B)
    world.edit(WEB)
    world.pods("a/web", [A, B, C])
    world.post(WEB, SPEC, A, is_refuted=False)
    world.load()
    assert C not in in_use(world)
    world.snapshot.refute(world.snapshot.posts + 1)
    world.refresh_due()
    assert in_use(world) == {A, B, C}


def test_after_a_gap_a_backend_that_no_ingress_names_waits():
    world = serving(A)
    world.snapshot.routed = set()
    world.pods("a/web", [A, B])
    assert in_use(world) == {A}


def test_a_wait_keeps_no_early_pod_that_nginx_does_not_have():
    world = serving(A)
    world.pods("a/web", [B])
    world.edit(WEB)
    assert in_use(world) == {B}
    world.snapshot.start_over(WEB, 0)
    assert (in_use(world), last_resort(world)) == (set(), {A})


def test_every_backend_waits_while_rules_may_change_unseen():
    world = serving(A)
    revision = world.snapshot.revision
    world.snapshot.set_blind_spots(BlindSpots(rules="the watch of ingresses"), 0)
    assert world.snapshot.revision == revision  # a backend at rest needs no push
    world.pods("a/web", [A, B])
    assert in_use(world) == {A}
    world.snapshot.set_blind_spots(BlindSpots(), 0)
    world.refresh_due()
    assert in_use(world) == {A, B}


def test_without_rules_first_only_the_service_starts_a_wait():
    world = serving(A)
    world.edit(WEB)
    world.pods("a/web", [B])
    world.snapshot.set_options(Options(rules_first=False))
    world.refresh_due()
    assert in_use(world) == {B}
    world.service("a/web", None)
    assert in_use(world) == {B} and world.snapshot.awaited(WEB)


def test_a_canary_waits_with_its_primary():
    world = serving(A, noServer=True)
    world.service("a/main", main := SPEC | {"clusterIP": "198.19.0.2"})
    world.post("a-main-53", main, alternativeBackends=[WEB])
    world.edit("a-main-53")
    world.pods("a/web", [A, B])
    assert in_use(world) == {A}


@pytest.mark.parametrize("deletion", ["before our start", "seen", "none"])
def test_a_headless_service_that_may_be_a_twin_needs_a_listed_pod(deletion):
    world = World()
    for _ in range(0 if deletion == "before our start" else 2):
        world.snapshot.end_post(has_lease=True)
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
