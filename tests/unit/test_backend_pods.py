"""What becomes of a backend: the last resort, the pods of a covered request, and the twins.

The pods are those that our real Lua gives, and each time the sidecar's own account must agree.
"""

import math

import pytest

from endpointsync.cluster.cache_writer import CacheWriter, ListResult
from endpointsync.model.backend import ControllerOwned, Synced
from endpointsync.model.changes import Edit
from endpointsync.model.covers import EVERYTHING
from endpointsync.model.objects import Kind
from endpointsync.model.pods import versions_of_births
from endpointsync.model.resolve import Options
from endpointsync.model.snapshot import Staleness
from tests.lab.apps import DRAINING, STOPPING, UNREADY, A, B, C, D, endpoint, slice_body
from tests.unit import lua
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


def view(world):
    """That of a request which every pending change covers."""
    snapshot = world.snapshot
    entry, listed = snapshot.entry(WEB), snapshot.backends[WEB].controller_backend.peers
    versions = [each.edit.since for each in snapshot.changes.pending]
    cutoff = min([*versions, int(entry.cutoff) if entry.cutoff else math.inf])
    is_covered = cutoff < math.inf and set(listed.split()) != set(entry.peers.split())
    found = lua.view(entry, listed, (cutoff, cutoff) if is_covered else None)
    ready, spare = set(found.ready.values()), set(found.last_resort.values())
    if withholding := snapshot.withholding_of(WEB):
        assert set(withholding.in_use) == (ready or spare)
        assert set(withholding.withheld) == set(entry.peers.split()) - ready
    else:
        assert ready == set(entry.peers.split())
    return [{peer.removesuffix(":1053") for peer in each} for each in (ready, spare)]


def in_use(world):
    return view(world)[0]


def last_resort(world):
    return view(world)[1]


def test_a_backend_is_followed_until_the_controller_has_no_service_for_it():
    world = serving(A)
    backend = world.snapshot.backends[WEB]
    world.service("a/web", None)
    assert isinstance(backend.state, Synced) and in_use(world) == {A}
    world.post(WEB, None)
    assert (
        backend.state == ControllerOwned("no-service")
        and not world.snapshot.index.by_removed_address
    )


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
    assert not world.snapshot.entry(WEB).removed


def test_a_pod_on_an_earlier_port_is_a_last_resort():
    world = serving(A)
    world.pods("a/web", [A], ports=MOVED_SLICE)
    assert (in_use(world), last_resort(world)) == ({f"{A}:9090"}, {A})


def test_a_covered_request_gains_only_what_the_controller_lists():
    world = serving(A)
    world.pods("a/web", [A, B])
    world.edit(WEB)
    world.pods("a/web", [A, B, C, D])
    assert in_use(world) == {A, B} and world.snapshot.backends[WEB].withholding
    world.post(WEB, SPEC, A, C)
    assert in_use(world) == {A, B, C}
    world.load()
    assert in_use(world) == {A, B, C, D} and not world.snapshot.withholding_of(WEB)


def test_it_keeps_the_listed_pods_that_stop_after_the_change_as_stock_does():
    world = serving(A, B, C, D)
    world.edit(WEB)
    world.pods("a/web", [endpoint(A, DRAINING), endpoint(B, STOPPING), endpoint(C, UNREADY)])
    assert view(world) == [{A, B, C}, set()]
    world.pods("a/web", [C])
    assert view(world) == [{C}, set()]
    world.pods("a/web", [])
    assert view(world) == [set(), {A, B, C, D}]


def test_a_change_brings_no_pod_back():
    world = serving(A, B, C)
    world.pods("a/web", [endpoint(A, DRAINING), C])
    world.edit(WEB)
    assert view(world) == [{C}, {A}]


def test_an_early_pod_from_before_the_change_is_in_use_while_it_serves():
    world = serving(A)
    world.pods("a/web", [A, B])
    world.edit(WEB)
    for conditions, expected in ((UNREADY, {A}), (None, {A, B}), (DRAINING, {A, B})):
        world.pods("a/web", [A, endpoint(B, conditions or {}), C])
        assert in_use(world) == expected
    world.post(WEB, SPEC, A, D)  # now both sides have removed it
    assert in_use(world) == {A}


def test_a_pod_that_reaches_us_after_a_change_is_newer_whatever_its_version():
    world = serving(A)
    world.resource_version = 20
    world.edit(WEB)
    world.resource_version = 10
    world.pods("a/web", [A, B])
    assert in_use(world) == {A}


@pytest.mark.parametrize("rule", ["Ingress", "Service"])
def test_a_slice_event_that_overtakes_its_rule_is_taken_back(rule):
    world = serving(A, B)
    world.resource_version = 20
    world.pods("a/web", [A, endpoint(B, DRAINING), C])
    world.resource_version = 10
    world.edit(WEB) if rule == "Ingress" else world.service("a/web", MOVED)
    assert in_use(world) == {A, B}


def test_a_new_pod_at_an_old_pods_address_is_born_anew():
    world = serving(pod(A, "a"))
    world.pods("a/web", [pod(A, "a"), pod(B, "old")])
    world.edit(WEB)
    world.pods("a/web", [pod(A, "a"), pod(B, "new")])
    assert in_use(world) == {A}


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_worker_that_has_not_read_the_last_post_keeps_its_listed_pod(is_taken):
    world = serving(pod(A, "blue"))
    world.edit(WEB)
    world.pods("a/web", [pod(B, "green")])
    world.post(WEB, SPEC, B)
    if is_taken:
        world.service("b/other", SPEC | {"clusterIP": "198.19.0.2"})
        world.pods("b/other", [pod(A, "stranger")])
    (change,) = world.snapshot.changes.pending
    found = lua.view(world.snapshot.entry(WEB), f"{A}:1053", (change.edit.since,) * 2)
    assert not list(found.ready.values())
    assert list(found.last_resort.values()) == ([] if is_taken else [f"{A}:1053"])
    world.post(WEB, SPEC, C, now=0.5)
    assert A in world.snapshot.entry(WEB).removed
    world.post(WEB, SPEC, B, now=3)
    assert A not in world.snapshot.entry(WEB).removed


@pytest.mark.parametrize("is_taken", [False, True])
@pytest.mark.parametrize("has_seen_it_leave", [False, True])
def test_that_also_holds_if_that_post_came_during_a_restart(has_seen_it_leave, is_taken):
    world, later = serving(pod(A, "blue")), serving(pod(B, "green"))
    if has_seen_it_leave:
        world.pods("a/web", [pod(B, "green")])
    if is_taken:
        later.service("b/other", SPEC | {"clusterIP": "198.19.0.2"})
        later.pods("b/other", [pod(A, "stranger")])
    later.snapshot.inherit(WEB, world.snapshot.entry(WEB), 0)
    found = lua.view(later.snapshot.entry(WEB), f"{A}:1053", (1, 1))
    assert list(found.last_resort.values()) == ([] if is_taken else [f"{A}:1053"])
    later.post(WEB, SPEC, C, now=3)
    assert A not in later.snapshot.entry(WEB).removed


def test_that_also_holds_if_the_post_comes_before_the_slice():
    world = serving(pod(A, "blue"))
    world.edit(WEB)
    world.post(WEB, SPEC, B)
    world.pods("a/web", [pod(B, "green")])
    (change,) = world.snapshot.changes.pending
    found = lua.view(world.snapshot.entry(WEB), f"{A}:1053", (change.edit.since,) * 2)
    assert list(found.last_resort.values()) == [f"{A}:1053"]


def test_that_also_holds_if_only_the_reload_before_that_post_has_made_the_change_pending():
    world = serving(pod(A, "blue"))
    changes = world.snapshot.changes
    change = changes.add(Edit("ingress a/web", EVERYTHING, world.snapshot.version + 1, 1, 1, 1))
    changes.amend(change, is_undone=True)
    world.pods("a/web", [pod(B, "green")])
    assert not world.snapshot.withholding_of(WEB)
    changes.follow_workers(loaded_at=2, current_at=0, now=2)
    world.post(WEB, SPEC, B)
    found = lua.view(world.snapshot.entry(WEB), f"{A}:1053", (change.edit.since,) * 2)
    assert list(found.last_resort.values()) == [f"{A}:1053"]


def test_a_terminating_pod_is_a_last_resort_before_a_post_lists_it():
    world = serving(A)
    world.pods("a/web", [A, endpoint(B, DRAINING)])
    assert (in_use(world), world.snapshot.entry(WEB).last_resort) == ({A}, B)


def test_a_new_port_comes_in_with_the_controllers_post():
    world = serving(A)
    world.service("a/web", MOVED)
    world.pods("a/web", [A, B], ports=MOVED_SLICE)
    assert in_use(world) == {A} and world.snapshot.withholding_of(WEB).label == "service a/web"
    world.post(WEB, MOVED, A, port=9090)
    assert in_use(world) == {f"{A}:9090", f"{B}:9090"}


@pytest.mark.parametrize("ports", [[*PORTS, {"name": "new", "port": 1}], [PORTS[0] | {"name": ""}]])
def test_another_port_or_name_holds_no_pod_back(ports):
    world = serving(A)
    world.service("a/web", SPEC | {"ports": ports})
    world.pods("a/web", [endpoint(A, DRAINING), B], ports=SLICE_PORTS[:1])
    assert view(world) == [{B}, {A}]


def test_early_pods_go_on_serving_while_their_service_is_made_again():
    world = serving(A)
    world.pods("a/web", [pod(B, "early")])
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    world.service("a/web", SPEC | {"clusterIP": "198.19.0.2"})
    world.pods("a/web", [pod(B, "early"), pod(C, "new")])
    assert in_use(world) == {B}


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
    assert in_use(world) == {A} and not world.snapshot.backends[WEB].withholding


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


def test_a_kept_pod_that_stops_serving_in_a_renamed_service_is_only_the_last_resort():
    world = serving(pod(A, "one"))
    world.pods("a/renamed", [pod(A, "one")])
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    for conditions, outcome in ((DRAINING, [{A}, set()]), (UNREADY, [set(), {A}])):
        world.pods("a/renamed", [pod(A, "one", conditions)])
        assert view(world) == outcome


async def test_a_list_that_brings_a_deletion_and_a_reuse_at_once_drops_the_address():
    world = serving(A)
    touch = lambda kind, service, _: world.snapshot.touch(kind, service, 0, "")  # noqa: E731
    cache_writer, list_result = (
        CacheWriter(Kind.SLICE, world.snapshot.cache, touch, ""),
        ListResult(),
    )
    raw = slice_body("b", "other", "other-1", [A], [])
    list_result.resource_version = raw["metadata"]["resourceVersion"] = "99"
    await cache_writer.add_page(list_result, [raw])
    await cache_writer.swap_in(list_result, {})
    world.refresh_due()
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


def test_while_stale_a_listed_pod_is_a_last_resort_unless_another_has_had_its_address():
    world = serving(A, B)
    world.pods("a/web", [])
    for pods in ([B], []):
        world.pods("b/other", pods)
    for is_stale, expected in ((True, {A}), (False, set())):
        world.snapshot.set_staleness(Staleness(is_stale), 0)
        assert last_resort(world) == expected


def test_while_stale_no_address_is_a_last_resort_that_another_pod_has_on_any_port():
    """A worker with an older post may list that address with the other pod's port."""
    world = serving(pod(A, "ours"), pod(B, "ours too"))
    world.pods("a/web", [])
    world.pods("b/other", [pod(B, "theirs")], ports=MOVED_SLICE)
    world.snapshot.set_staleness(Staleness(is_stale=True), 0)
    assert world.snapshot.entry(WEB).last_resort == A


@pytest.mark.parametrize("part", [1, 2])
def test_a_new_pod_at_the_same_address_is_born_anew_whichever_slice_has_it(part):
    world = serving(pod(A, "first"))
    world.pods("a/web", [pod(B, "other")], part=3)
    before = dict(versions_of_births(world.snapshot.entry(WEB)))
    world.pods("a/web", [pod(A, "second")], part=part)
    after = dict(versions_of_births(world.snapshot.entry(WEB)))
    assert after == before | {f"{A}:1053": world.resource_version} != before


def test_a_restart_forgets_no_address_that_another_pod_has_had():
    world = serving(A, B)
    world.service("a/web", None)
    world.put(Kind.SLICE, "a/web-1", None)
    world.pods("b/other", [B])
    later = World()
    later.post(WEB, SPEC, A, B)
    later.snapshot.inherit(WEB, world.snapshot.entry(WEB), 0)
    assert (in_use(later), last_resort(later)) == ({A}, set())


@pytest.mark.parametrize(("uid", "expected"), [("early", {A, B}), ("private", {A})])
def test_a_restart_inherits_the_births_of_the_very_same_pods(uid, expected):
    world, later = serving(A), serving(A)
    world.pods("a/web", [A, pod(B, "early")])
    later.resource_version = world.resource_version
    later.edit(WEB)
    later.pods("a/web", [A, pod(B, uid)])
    assert in_use(later) == {A}
    later.snapshot.inherit(WEB, world.snapshot.entry(WEB), 0)
    assert in_use(later) == expected


@pytest.mark.parametrize("is_reused_first", [False, True])
def test_a_covered_request_never_reaches_an_address_of_another_namespace(is_reused_first):
    world = serving(pod(A, "one"), pod(B, "two"))
    world.edit(WEB)
    writes = [("a/web", [pod(C, "new")]), ("b/other", [pod(A, "theirs")])]
    for write in reversed(writes) if is_reused_first else writes:
        world.pods(*write)
    assert view(world) == [set(), {B}]


def test_without_rules_first_only_the_service_holds_pods_back():
    world = serving(A)
    world.edit(WEB)
    world.pods("a/web", [B])
    world.snapshot.changes.switch(False)
    assert in_use(world) == {B}
    world.service("a/web", MOVED)
    world.pods("a/web", [B, C], ports=MOVED_SLICE)
    assert in_use(world) == {B}


@pytest.mark.parametrize("deletion", ["before our start", "seen", "none"])
def test_a_headless_service_that_may_be_a_twin_needs_a_listed_pod(deletion):
    world = World()
    for _ in range(0 if deletion == "before our start" else 2):
        world.snapshot.end_post()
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
