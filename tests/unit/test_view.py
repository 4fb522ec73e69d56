"""The sidecar's account of where requests go must be what our Lua does, for any backend."""

import asyncio
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from endpointsync.api.wait import membership
from endpointsync.api.wait.membership import Membership, pack
from endpointsync.model import peers, view
from endpointsync.model.entry import Entry
from endpointsync.model.pods import Status
from tests.fuzz import FUZZ
from tests.lab.apps import A, B, C, D
from tests.unit import lua

ADDRESSES = [A, B, C, D]
VERSIONS = st.integers(1, 4)
CUTOFFS = st.sampled_from([1, 2, 3, 4, 5, math.inf])


def some(items):
    return st.lists(st.sampled_from(items), unique=True) if items else st.just([])


@st.composite
def backends(draw, ports=(80, 90)):
    """An entry, and the peers that the controller lists."""
    every = [f"{address}:{port}" for address in ADDRESSES for port in ports]
    ours = draw(some(every))
    others = [peer for peer in every if peer not in ours]
    statuses = dict.fromkeys(draw(some(ours)), Status.KEPT)  # a kept pod stays in the list
    for peer in draw(some(others)):
        statuses[peer] = draw(st.sampled_from([each for each in Status if each != Status.KEPT]))
    last_resort = draw(some(ADDRESSES))
    entry = Entry(
        "a/web",
        ("198.19.0.1",),
        " ".join(ours),
        draining=" ".join(draw(some(others))),
        last_resort=" ".join(last_resort),
        unready=" ".join(draw(some(last_resort))),
        ejected=" ".join(draw(some(ours[1:]))),
        births=" ".join(f"{draw(VERSIONS)}.1" for _ in ours),
        removed=" ".join(
            f"{peer},{status},{draw(VERSIONS)},{draw(st.integers(0, 4))}.1"
            for peer, status in statuses.items()
        ),
    )
    return entry, " ".join(draw(some(every)))


def assert_same(ours, theirs, entry):
    ready, last_resort = (list(each.values()) for each in (theirs.ready, theirs.last_resort))
    assert sorted(ours.first_try(entry, is_canary=True)) == sorted(ready)
    assert sorted(ours.first_try(entry, is_canary=False)) == sorted(ready or last_resort)
    assert sorted(ours.in_full_use + ours.last_resort) == sorted(ready + last_resort)


@FUZZ
@given(backends())
def test_the_pods_of_uncovered_requests(backend):
    entry, listed = backend
    assert_same(view.of_uncovered_requests(entry, listed), lua.view(entry, listed), entry)


@settings(FUZZ, max_examples=1000)
@given(backends(), CUTOFFS, CUTOFFS)
def test_the_pods_of_a_covered_request(backend, one, other):
    entry, listed = backend
    cutoffs = max(one, other), min(one, other)
    ours = view.of_covered_requests(entry, listed, *cutoffs)
    assert_same(ours, lua.view(entry, listed, cutoffs), entry)


@FUZZ
@given(backends(ports=[80]))
def test_what_wait_says_of_each_address(backend):
    entry, listed = backend
    theirs = lua.view(entry, listed, sessionAffinityConfig={"name": "cookie"})
    reader = membership._Reader(set(map(pack, ADDRESSES)))
    listed_addresses = {pack(peers.address_of(peer)) for peer in listed.split()}
    uses = asyncio.run(membership._uses_under(entry, reader, listed_addresses, set()))
    for address in ADDRESSES:
        peer, use = f"{address}:80", uses.get(pack(address), membership.Use(Membership.OUT))
        assert (use.membership is Membership.IN) == bool(theirs.is_ready[peer])
        assert (use.membership is Membership.EJECTED) == bool(theirs.is_ejected[peer])
        if use.membership is Membership.OUT:
            assert ("sticky" in use.remaining) == (peer in theirs.sessions.values())
            assert ("last-resort" in use.remaining) == (peer in theirs.last_resort.values())
