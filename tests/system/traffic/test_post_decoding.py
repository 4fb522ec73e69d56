"""How workers take in the controller's posts: in slices under a lease, else as stock does."""

import json

import pytest

from tests.lab.apps import A, B
from tests.lab.process import until

SPLIT = """
local cjson = require("cjson.safe")
local incremental = require("cjson.endpointsync.ingress_lua.incremental_decode")
local results = {}
for i, text in ipairs(cjson.decode([==[%s]==])) do
  results[i] = incremental.decode(text, function() end) or false
end
incremental.forget()
return cjson.encode(results)
"""
HAS_LAST = """
require("cjson.endpointsync.pick.backends").get("filler-1999")
return require("cjson.endpointsync.ingress_lua.balancer").stock("filler-1999") ~= nil
"""


def test_the_incremental_decode_reads_a_list_exactly_or_declines(ingress):
    ingress.sync()
    tricky = [
        {"name": "a", "x": ['}"', "\\", '\\"{', '},{"name":"b"}]']},
        {"name": 'q"€', "y": {"z": 1}},
    ]
    lists = [tricky, tricky[::-1], [tricky[0], tricky[0] | {"x": 1}, tricky[0]], tricky[:1]]
    texts = [json.dumps(each, separators=(",", ":")) for each in lists]
    declined = [
        texts[0][:-1],
        texts[0][:20],
        texts[0] + "x",
        json.dumps(tricky),
        "[]",
        '[{"name":"a",}]',
    ]
    for result in ingress.lua(SPLIT % json.dumps([*texts, *declined, texts[0]])):
        assert json.loads(result) == [*lists, *[False] * len(declined), tricky]


@pytest.mark.parametrize("state", ["leased", "shadow", "paused", "dead"])
def test_every_post_arrives_and_only_a_lease_skips_rebuilds(lab, ingress, sidecar, start, state):
    app = lab.app("web", [A])
    start(
        mode="shadow" if state == "shadow" else "enforce",
        lease_seconds=3 if state == "dead" else 30,
    )
    if state == "paused":
        sidecar.command("pause")
    elif state == "dead":
        sidecar.stop()
        until(lambda: not sidecar.control("state").json["lease_ms"])
    # Without a Service these are the controller's alone, so only its posts can move them.
    (ours,) = [each for each in ingress.backends() if each["name"] == app.backend]
    ours.pop("service")
    filler = [ours | {"name": f"filler-{number}"} for number in range(2000)]
    ingress.post([ours, *filler])
    until(lambda: all(ingress.lua(HAS_LAST)))
    ingress.served(app.host)
    ingress.builds()
    ingress.post([*filler, ours | {"endpoints": [{"address": B, "port": "8080"}]}])
    until(lambda: ingress.served(app.host) == {B})
    assert [len(each) for each in ingress.builds()] == [1 if state == "leased" else 2001] * 2
    ingress.post(filler)
    until(lambda: ingress.served(app.host) == {503})
    ingress.post([*filler, ours])
    until(lambda: ingress.served(app.host) == {A})


def test_a_backend_that_was_never_built_serves_after_the_lease(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    ingress.reload()
    is_built = (
        f'return require("cjson.endpointsync.ingress_lua.balancer").stock("{app.backend}") ~= nil'
    )
    assert not any(ingress.lua(is_built))
    sidecar.command("pause")
    until(
        lambda: all(
            ingress.lua('return require("cjson.endpointsync.ingress_lua.posts").is_caught_up()')
        )
    )
    assert ingress.served(app.host) == {A}
