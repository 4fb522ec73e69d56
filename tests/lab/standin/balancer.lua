-- Stand-in for ingress-nginx's HTTP balancer. It has the names that we attach to, and these quirks:
--  * it polls each second, and misses a post made in the same second as the last one it read;
--  * it drops every backend if it syncs when its dict has lost the post;
--  * it brackets IPv6 addresses in place, and drops a backend whose list is empty;
--  * a request keeps the balancer that it began with;
--  * it goes on syncing a backend that once was ExternalName, and yields while it does.
-- It proves nothing about ingress-nginx.
local cjson = require("cjson.safe")
local configuration = require("configuration")
local picker_for = require("pickers")
local upstream = require("ngx.balancer")

local balancers, externals = {}, {}
local backends_last_synced_at = 0

local _M = {}

local function is_external(backend)
  return backend.service and backend.service.spec.type == "ExternalName"
end

local function sync_backend(backend)
  local peers = {}
  for i, endpoint in ipairs(backend.endpoints or {}) do
    if is_external(backend) then
      ngx.sleep(0.001)
      peers[i] = endpoint.address:match("^[%d-]+"):gsub("-", ".") .. ":" .. endpoint.port
    else
      endpoint.address = endpoint.address:gsub("^.*:.*$", "[%0]")
      peers[i] = endpoint.address .. ":" .. endpoint.port
    end
  end
  local picker, balancer = picker_for(backend), balancers[backend.name]
  if getmetatable(balancer) ~= picker then
    balancer = setmetatable({ peers = {} }, picker)
  end
  if table.concat(peers, " ") ~= table.concat(balancer.peers, " ") then
    balancer.peers, balancer.turn = peers, nil
  end
  balancer.backend, balancer.alternative_backends = backend, backend.alternativeBackends
  if balancer.prepare then
    balancer:prepare()
  end
  balancers[backend.name] = peers[1] and balancer
end

local function sync_backends()
  local posted_at = configuration.get_raw_backends_last_synced_at()
  if posted_at <= backends_last_synced_at then
    return
  end
  local text = configuration.get_backends_data()
  if not text then
    balancers = {}
  end
  local backends = text and cjson.decode(text)
  if backends then
    local listed = {}
    for _, backend in ipairs(backends) do
      listed[backend.name] = true
      if is_external(backend) then
        externals[backend.name] = backend
      else
        sync_backend(backend)
      end
    end
    for name in pairs(balancers) do
      if not listed[name] then
        balancers[name], externals[name] = nil, nil
      end
    end
    backends_last_synced_at = posted_at
  end
end

local function sync_externals()
  for _, backend in pairs(externals) do
    sync_backend(backend)
  end
end

function _M.route_to_alternative_balancer(primary)
  local canary = balancers[(primary.alternative_backends or {})[1]]
  if not canary then
    return false
  end
  local policy = canary.backend.trafficShapingPolicy
  local header = ngx.req.get_headers()[policy.header]
  if header == (policy.headerValue ~= "" and policy.headerValue or "always") then
    return true
  end
  return header ~= "never" and math.random(100) <= policy.weight
end

local function choose()
  if not ngx.ctx.balancer then
    local primary = balancers[ngx.var.proxy_upstream_name]
    ngx.ctx.balancer = primary
    if primary and _M.route_to_alternative_balancer(primary) then
      ngx.var.proxy_alternative_upstream_name = primary.alternative_backends[1]
      ngx.ctx.balancer = balancers[primary.alternative_backends[1]]
    end
  end
  return ngx.ctx.balancer
end

function _M.init_worker()
  sync_backends()
  ngx.timer.every(1, sync_backends)
  ngx.timer.at(0, sync_externals)
  ngx.timer.every(1, sync_externals)
end

function _M.rewrite()
  return choose() or ngx.exit(503)
end

function _M.balance()
  local peer = choose() and choose():balance()
  if peer then
    upstream.set_more_tries(1)
    assert(upstream.set_current_peer(peer))
  end
end

function _M.log()
  local balancer = ngx.ctx.balancer
  if balancer and balancer.after_balance then
    balancer:after_balance()
  end
end

return _M
