"""An error anywhere in our hooks gives stock's pick, is counted, and shows in /healthz."""

import pytest

from tests.lab.apps import A, B, C, D
from tests.lab.process import until

# Has every function that a module exports fail, but not for the sidecar's own requests.
INJECT = """
local module, saved = require("cjson.endpointsync.%s"), {}
package.loaded.saved = saved
for name, real in pairs(module) do
  if type(real) == "function" and not ("%s"):find(name, 1, true) then
    saved[name] = real
    module[name] = function(...)
      assert(ngx.get_phase() == "content", "injected")
      return real(...)
    end
  end
end
"""
RESTORE = """
for name, real in pairs(package.loaded.saved) do require("cjson.endpointsync.%s")[name] = real end
"""
# With the functions that are the way back to stock, which nothing could stand in for.
MODULES = {
    "shared.clock": "",
    "shared.memory": "",
    "shared.store": "",
    "ingress_lua.balancer": "sync_stock sync_backends",
    "ingress_lua.pickers": "",
    "ingress_lua.posts": "catch_up_all",
    "ingress_lua.progress": "",
    "ingress_lua.incremental_decode": "",
    "pick.lookups": "",
    "pick.backends": "",
    "pick.in_flight": "",
    "pick.identity": "",
    "pick.request": "run",
    "pick.trial": "",
    "pick.tries": "",
    "observe.outcomes": "",
    "observe.suspects": "",
    "observe.counts": "",
}


def test_every_request_is_served_whichever_module_fails(lab, ingress, sidecar, start):
    ingress.expect_complaints = True
    app = lab.app("web", [A], {"upstream-hash-by": "$host"})
    lab.app("canary", [C], {"canary": "true", "canary-by-header": "Try"}, host=app.host)
    start(lease_seconds=60, eject="true")
    ingress.reload()  # so that ingress-nginx's Lua has built no balancer of its own
    assert sidecar.health() == "ok"
    for number, (module, spared) in enumerate(MODULES.items()):
        errors, pod = sidecar.control("state").json["errors"], (B, D)[number % 2]
        ingress.lua(INJECT % (module, spared))
        app.set([pod])
        sidecar.acknowledged(app.backend, pod)
        ingress.post(ingress.backends())
        assert ingress.served(app.host) <= {A, pod}, module  # each worker falls back by itself
        assert ingress.served(app.host, Try="always") == {C}, module
        assert sidecar.control("state").json["errors"] > errors, module
        ingress.lua(RESTORE % module)
    until(lambda: "our Lua is failing" in sidecar.health())
    assert sidecar.get("/healthz").status == 503 and sidecar.metric("lua_errors_total")
    assert all("injected" in each for each in ingress.complaints())


@pytest.mark.parametrize("module", ["ingress_lua.pickers", "pick.backends"])
def test_a_retry_after_a_fault_goes_to_the_controllers_list(lab, ingress, sidecar, start, module):
    ingress.expect_complaints = True
    app = lab.app("web", [A])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    drop = lab.pods.hold(lambda path: ingress.get(app.host, path))
    ingress.lua(INJECT % (module, ""))
    assert drop().tried == [B, A]
