"""What spares a request work: shared memory, and rings that are made from the last one."""

import json

import pytest

from tests.lab import UPSTREAM
from tests.lab.apps import A, B, C, address
from tests.lab.process import until

# Notes each use of a dict by our code in a request's own phases.
SPY = """
local methods = getmetatable(ngx.shared.endpointsync_http).__index
if not package.loaded.uses then
  for name, method in pairs(methods) do
    methods[name] = type(method) ~= "function" and method or function(dict, key, ...)
      local phase, ours = ngx.get_phase(), ngx.shared.endpointsync_http
      if (dict == ours or dict == ngx.shared.endpointsync_marks)
        and (phase == "rewrite" or phase == "balancer" or phase == "log") then
        table.insert(package.loaded.uses, key)
      end
      return method(dict, key, ...)
    end
  end
end
local uses = package.loaded.uses or {}
package.loaded.uses = {}
return table.concat(uses, ",")
"""
# Each key's first five pods on the balancer's ring, and on one that is made from nothing.
WALK = """
local ring = require("cjson.endpointsync.pick.backends").get("%s").balancers.ready.instance
local function walk(each)
  local found = { each.npoints }
  for key = 1, 2000 do
    local node, index = each:find(key)
    for _ = 1, 5 do
      found[#found + 1] = node
      node, index = each:next(index)
    end
  end
  return ngx.md5(table.concat(found, " "))
end
return { walk(ring), walk(ring:new(ring.nodes)), ring.size > ring.npoints }
"""


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_only_a_request_to_a_changed_backend_uses_a_dict(lab, ingress, sidecar, start, mode):
    still, moving = lab.app("still", [A]), lab.app("moving", [B])
    start(mode=mode, eject="true")
    ingress.served(still.host)
    ingress.lua(SPY)
    moving.set([C])
    until(lambda: ingress.served(moving.host) and all(ingress.lua(SPY)))
    assert ingress.served(still.host) == {A}
    assert ingress.lua(SPY) == ["", ""]


def test_a_writer_that_dies_after_a_write_hides_no_entry(ingress, writer):
    assert ingress.served(writer.app.host) == {B}
    entry = json.dumps(writer.entry(f"{C}:8080"))
    ingress.lua(f"""
        require("cjson.endpointsync.shared.memory").begin()
        ngx.shared.endpointsync_http:set("backend:{writer.app.backend}", '{entry}', 0, 1)
    """)
    assert writer.push(writer.draft()) == 200
    assert ingress.served(writer.app.host) == {C}


@pytest.mark.skipif(not UPSTREAM, reason="the stand-in has a ring of its own")
@pytest.mark.parametrize("notes", [{"affinity": "cookie"}, {"upstream-hash-by": "$request_uri"}])
def test_a_large_ring_is_the_one_that_stock_would_make(lab, ingress, sidecar, start, notes):
    app = lab.app("web", list(map(address, range(100))), notes)
    start()
    ingress.served(app.host, 1)
    for first, last in ((0, 101), (30, 101), (50, 300), (400, 470), (410, 470), (0, 80)):
        pods = list(map(address, range(first, last)))
        app.set(pods)
        sidecar.acknowledged(app.backend, *pods)
        assert ingress.served(app.host) <= set(pods)
        for ours, theirs, has_spare_room in ingress.lua(WALK % app.backend):
            assert ours == theirs
            assert has_spare_room or first == 0  # which shows that it was not made anew
