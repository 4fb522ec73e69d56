-- Hooks our Lua into ingress-nginx's, as far as that is the same for HTTP and stream. It adds the
-- routes through which the sidecar controls us, opens our shared dict, and intercepts the timer in
-- which each worker reads the ingress controller's updates of the backends (*posts*).
--
-- It raises if ingress-nginx's Lua or the platform is not one that we know. We then stay *passive*:
-- ingress-nginx handles every request by itself.
local backends = require("cjson.endpointsync.pick.backends")
local in_flight = require("cjson.endpointsync.pick.in_flight")
local ingress_lua = require("cjson.endpointsync.ingress_lua.balancer")
local platform = require("cjson.endpointsync.shared.platform")
local posts = require("cjson.endpointsync.ingress_lua.posts")
local progress = require("cjson.endpointsync.ingress_lua.progress")
local removed_pods = require("cjson.endpointsync.observe.removed_pods")
local routes = require("cjson.endpointsync.control.routes")
local store = require("cjson.endpointsync.shared.store")
local suspects = require("cjson.endpointsync.observe.suspects")

local function every_second()
  backends.prune()
  in_flight.repair()
  suspects.follow_sidecar()
  removed_pods.follow_sidecar()
end

local function hook_into_posts(balancer, configuration, exports)
  platform.check()
  assert(type(configuration.get_backends_data) == "function",
    "unknown ingress-nginx: it exports no get_backends_data")
  ingress_lua.check(balancer, exports)
  store.open()
  progress.open()
  posts.attach(balancer, every_second)
end

-- `balancer` and `configuration` are ingress-nginx's modules. `exports` names the functions that
-- the first must have. `wrap_configuration` hooks into the second, which receives the controller's
-- posts.
return function(balancer, configuration, exports, wrap_configuration)
  assert(type(configuration.call) == "function", "unknown ingress-nginx: it exports no call")
  routes.open(configuration)
  wrap_configuration(configuration)
  local ok, err = pcall(hook_into_posts, balancer, configuration, exports)
  if not ok then
    routes.passive = tostring(err) -- the routes stay, to tell the sidecar why
    error(err, 0)
  end
end
