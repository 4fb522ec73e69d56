-- Hooks into ingress-nginx's Lua for HTTP. Each hook wraps one of its functions, and falls back to
-- the original (`stock_...`) for a request that is not ours to handle.
--
-- On the status port, this adds the routes through which the sidecar controls us, and notes each
-- update (*post*) from the ingress controller. For proxied requests, it lets request.lua choose the
-- backend in the rewrite phase and the pod in the balancer phase. The header and log phases record
-- how the request has ended.
local attach = require("cjson.endpointsync.attach")
local guard = require("cjson.endpointsync.guard")
local in_flight = require("cjson.endpointsync.pick.in_flight")
local outcomes = require("cjson.endpointsync.observe.outcomes")
local request = require("cjson.endpointsync.pick.request")
local routes = require("cjson.endpointsync.control.routes")
local suspects = require("cjson.endpointsync.observe.suspects")
local tries = require("cjson.endpointsync.pick.tries")

local EXPORTS = { "init_worker", "rewrite", "balance", "log", "route_to_alternative_balancer" }
-- Each sync of the controller posts its backends if they have changed, and then its servers if
-- those have. So either post can be the last of a sync.
local POSTS = { ["/configuration/backends"] = true, ["/configuration/servers"] = true }
local CREATED = 201

local _M = {}

local function read_body()
  ngx.req.read_body()
  local body, path = ngx.req.get_body_data(), ngx.req.get_body_file()
  if path then
    local file = assert(io.open(path, "rb"))
    body = file:read("*a")
    file:close()
  end
  return body
end

local function add_routes(configuration)
  local stock_call = configuration.call
  function configuration.call()
    local path, method = ngx.var.uri, ngx.req.get_method()
    if path:sub(1, #routes.PREFIX) == routes.PREFIX then
      local status, body = routes.serve(method, path, ngx.req.get_headers(), read_body)
      if status == routes.UPGRADE then
        return routes.serve_push_connection(assert(ngx.req.socket(true)))
      end
      ngx.status, ngx.header.content_length = status, #body
      return ngx.print(body)
    end
    stock_call()
    if method == "POST" and path == "/configuration/backends" then
      routes.after_post()
    end
    if method == "POST" and POSTS[path] and ngx.status == CREATED then
      routes.after_accepted_post()
    end
  end
end

local function try(ctx)
  outcomes.before_try(ctx)
  return request.try(ctx)
end

local function answered(ctx)
  tries.answered(ctx)
  suspects.answered(ctx)
end

local function log(ctx)
  tries.ended(ctx)
  suspects.answered(ctx)
  outcomes.log(ctx)
end

local function hook_into_requests(balancer)
  local stock_rewrite, stock_balance, stock_log = balancer.rewrite, balancer.balance, balancer.log
  function balancer.rewrite()
    local outcome = request.run("rewrite", request.begin)
    if outcome == request.REFUSED then
      ngx.status = ngx.HTTP_SERVICE_UNAVAILABLE
      return ngx.exit(ngx.status)
    elseif outcome ~= request.ROUTED then
      return stock_rewrite()
    end
  end
  function balancer.balance()
    local outcome = request.run("balance", try)
    if outcome == request.REFUSED then
      -- Without a pod set, nginx would try the placeholder server in its upstream block.
      return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
    elseif outcome ~= request.SENT then
      return stock_balance()
    end
  end
  function balancer.log()
    local ctx = ngx.ctx
    guard.run("log", log, ctx)
    -- ingress-nginx's log phase only scores a pod for EWMA, and the fast path is round robin.
    if not ctx.endpointsync_backend then
      return stock_log()
    end
  end
end

-- A pod counts as having answered when its response header comes. The log phase would be too late:
-- for a WebSocket it may come hours later.
local function hook_into_headers(phases)
  local stock_header = type(phases) == "table" and phases.header
  if stock_header then
    function phases.header(...)
      if not (in_flight.is_idle and suspects.is_idle) then
        guard.run("header", answered, ngx.ctx)
      end
      return stock_header(...)
    end
  end
end

function _M.attach(balancer)
  attach(balancer, require("configuration"), EXPORTS, add_routes)
  hook_into_requests(balancer)
  hook_into_headers(package.loaded.lua_ingress)
end

return _M
