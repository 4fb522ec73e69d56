"""Pods that are dead but still ready, with the default settings: where requests go next."""

import pytest

from tests.lab.apps import UNREADY, A, B, C, D, address, endpoint
from tests.lab.load import Load
from tests.lab.process import until

HASH = {"upstream-hash-by": "$http_key"}
SUBSETS = HASH | {"upstream-hash-by-subset": "true", "upstream-hash-by-subset-size": 2}
CANARY = {"canary": "true", "canary-weight": 100}
KEYS = range(60)
# The size of what our Lua has read from nginx's variables about tries, and the number of tries.
SPY = """
local read, upstream = package.loaded.read, require("ngx.balancer")
if not read then
  read = { bytes = 0, bytes_at_the_end = 0, tries = 0 }
  package.loaded.read = read
  local variables, more = getmetatable(ngx.var), upstream.set_more_tries
  local index = variables.__index
  function variables.__index(self, name)
    local value = index(self, name)
    local sum = ngx.get_phase() == "log" and "bytes_at_the_end" or "bytes"
    read[sum] = read[sum] + (tostring(name):find("^upstream_") and #(value or "") or 0)
    return value
  end
  function upstream.set_more_tries(count)
    read.tries = read.tries + 1
    return more(count)
  end
end
return read
"""


def by_key(ingress, app):
    return {key: ingress.get(app.host, Key=str(key)) for key in KEYS}


def test_round_robin_never_retries_the_pod_that_has_failed(lab, ingress, start):
    app = lab.app("web", [A, B])
    start(lease_seconds=60)
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    with Load(ingress.port, [app.host], pause=0):  # other requests move the balancer's turn on
        assert sorted(drop().tried) == [A, B]
    lab.pods.crash(A)
    with Load(ingress.port, [app.host], pause=0), Load(ingress.port, [app.host], pause=0):
        responses = ingress.responses(app.host, 100)
    assert {tuple(each.tried) for each in responses} == {(B,), (A, B)}
    assert {each.outcome for each in responses} == {B}


def test_the_third_try_reaches_the_third_pod(lab, ingress, start):
    kinds = ({}, {"load-balance": "ewma"}, HASH, SUBSETS)
    apps = [lab.app(f"web{n}", [A, B, C], notes) for n, notes in enumerate(kinds)]
    start(lease_seconds=60)
    lab.pods.crash(A, B)
    for app in apps:
        assert {each.outcome for each in by_key(ingress, app).values()} == {C}


def test_a_hash_moves_to_the_next_pod_on_the_ring(lab, ingress, sidecar, start):
    app = lab.app("web", [A, B, C], HASH)
    start(lease_seconds=60)
    before = {key: each.outcome for key, each in by_key(ingress, app).items()}
    lab.pods.crash(A)
    ingress.reload()  # a request on a connection that was kept alive may have reached its pod
    during = {key: each.outcome for key, each in by_key(ingress, app).items()}
    assert {during[key] for key in KEYS if before[key] == A} == {B, C}
    assert all(during[key] == before[key] for key in KEYS if before[key] != A)
    app.set([B, C])
    sidecar.acknowledged(app.backend, B, C)
    assert during == {key: each.outcome for key, each in by_key(ingress, app).items()}


def test_a_subset_is_left_only_when_all_of_it_has_failed(lab, ingress, start):
    pods = list(map(address, range(6)))
    app = lab.app("web", pods, SUBSETS)
    start(lease_seconds=60)
    subsets = {frozenset(ingress.served(app.host, 12, Key=str(key))): key for key in KEYS}
    (own, key), (other, other_key), *_ = subsets.items()
    first, second = own
    lab.pods.crash(first)
    assert ingress.served(app.host, 12, Key=str(key)) == {second}
    lab.pods.crash(second)
    ingress.reload()  # a request on a connection that was kept alive may have reached its pod
    assert frozenset(ingress.served(app.host, 12, Key=str(key))) in subsets.keys() - {own}
    assert ingress.served(app.host, 12, Key=str(other_key)) == other


def test_ewma_gives_a_refusing_pod_at_most_its_share(lab, ingress, start):
    app = lab.app("web", [A, B, C, D], {"load-balance": "ewma"})
    start(lease_seconds=60)
    lab.pods.crash(A)
    responses = ingress.responses(app.host, 300)
    assert {each.outcome for each in responses} == {B, C, D}
    assert 0 < sum(each.tried[0] == A for each in responses) <= len(responses) / 4
    lab.pods.recover(A)
    assert A in ingress.served(app.host, 300)


@pytest.mark.parametrize("mode", ["balanced", "persistent"])
def test_a_sticky_session_moves_only_as_its_annotation_says(lab, ingress, start, mode):
    sticky = {"affinity": "cookie", "affinity-mode": mode}
    staying = lab.app("staying", [A, B], sticky)
    moving = lab.app("moving", [A, B], sticky | {"session-cookie-change-on-failure": "true"})
    start(lease_seconds=60)
    cookies = {app: ingress.cookie_of(app.host, A) for app in (staying, moving)}
    lab.pods.crash(A)
    assert ingress.served(staying.host, Cookie=cookies[staying]) == {502}
    assert ingress.served(moving.host, Cookie=cookies[moving]) == {B}


def test_nginx_still_decides_whether_to_retry(lab, ingress, start):
    app = lab.app("web", [A, B])
    start(lease_seconds=60)
    drop = lab.pods.hold(lambda path: ingress.post_to(app.host, path))
    response = drop()
    assert (response.status, len(response.tried)) == (502, 1)


def test_a_sticky_session_of_an_empty_primary_reaches_the_canary(lab, ingress, sidecar, start):
    main = lab.app("main", [A], {"affinity": "cookie"})
    lab.app("canary", [C], CANARY | {"canary-by-header": "Try"}, host=main.host)
    start()
    cookie = ingress.get(main.host, Try="never").headers["Set-Cookie"].partition(";")[0]
    main.set([])
    sidecar.acknowledged(main.backend)
    assert ingress.served(main.host, Cookie=cookie) == {C}


def test_a_retry_stays_with_the_canary_while_its_primary_is_empty(lab, ingress, sidecar, start):
    main = lab.app("main", [])
    canary = lab.app("canary", [], CANARY, host=main.host)
    start()
    canary.set([A, B, C])
    sidecar.acknowledged(canary.backend, A, B, C)
    lab.pods.crash(A, B)
    assert ingress.served(main.host, 30) == {C}


@pytest.mark.parametrize("eject", ["false", "true"])
def test_a_request_that_crashes_its_hashed_pod_reaches_no_other(lab, ingress, start, eject):
    pods = list(map(address, range(8)))
    app = lab.app("web", pods, HASH)
    start(eject=eject)
    reached = lab.pods.count(*pods)
    assert ingress.get(app.host, "/?crash=1", Key="poison").status == 502
    assert sum(map(bool, reached())) == 1
    outcomes = [each.outcome for each in by_key(ingress, app).values()]
    assert len(set(outcomes) & set(pods)) >= 6 and outcomes.count(502) < len(KEYS) / 2


@pytest.mark.parametrize("notes", [HASH, {"affinity": "cookie"}], ids=["hash", "session"])
def test_a_request_that_has_reached_its_pod_stays_when_that_turns_unready(
    lab, ingress, sidecar, start, notes
):
    """As after a time-out, the pod has the request for a while and then does not answer it."""
    app = lab.app("web", [A, B, C], notes)
    start()
    first = ingress.get(app.host, Key="k")
    headers = {"Key": "k", "Cookie": first.headers.get("Set-Cookie", "").partition(";")[0]}
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path, **headers))
    others = {A, B, C} - {first.outcome}
    app.set([*others, endpoint(first.outcome, UNREADY)])
    sidecar.acknowledged(app.backend, *others)
    assert drop().tried == [first.outcome] * 2


def test_a_hashed_pod_that_closes_an_idle_connection_keeps_its_keys(lab, ingress, start):
    app = lab.app("web", [A, B, C], HASH)
    start()
    before = {key: each.outcome for key, each in by_key(ingress, app).items()}
    lab.pods.close_idle(A)
    after = by_key(ingress, app)
    assert {key: each.outcome for key, each in after.items()} == before
    assert any(len(each.tried) > 1 for each in after.values())


@pytest.mark.parametrize("mode", ["balanced", "persistent"])
def test_a_session_stays_on_an_unready_pod_while_that_is_listed_and_accepts(
    lab, ingress, sidecar, start, mode
):
    app = lab.app("web", [A, B, C], {"affinity": "cookie", "affinity-mode": mode})
    start()
    cookies = {pod: ingress.cookie_of(app.host, pod) for pod in (A, B)}
    app.set([endpoint(A, UNREADY), endpoint(B, UNREADY), C])
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host, 20) == {C}
    assert [ingress.served(app.host, Cookie=cookies[pod]) for pod in (A, B)] == [{A}, {B}]
    lab.pods.crash(B)
    ingress.reload()  # a request on a connection that was kept alive may have reached its pod
    assert ingress.served(app.host, Cookie=cookies[B]) == {C}
    ingress.sync()
    assert ingress.served(app.host, Cookie=cookies[A]) == {C}


@pytest.mark.parametrize("notes", [{}, HASH], ids=["round robin", "hash"])
def test_a_try_costs_the_same_however_many_have_gone_before(lab, ingress, start, notes):
    """nginx has no limit on tries for gRPC, and its variables about them grow with each."""
    app = lab.app("web", [A], notes | {"backend-protocol": "GRPC"})
    start()
    lab.pods.crash(A)
    ingress.lua(SPY)
    ingress.poke(app.host)
    read = until(lambda: [each for each in ingress.lua(SPY) if each["tries"] > 100])
    assert read[0]["bytes"] < 1000 and read[0]["bytes_at_the_end"] < 100 * read[0]["tries"]
