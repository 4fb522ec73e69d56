-- Has all that we assume about the balancer module of ingress-nginx's own Lua (the *host*). The
-- host calls its own functions through local variables, so wrapping its exported names would
-- intercept nothing. We replace its upvalues instead.
--
-- A *definition* is one backend as the ingress controller has sent it, and a *peer* is a pod's
-- "address:port". The host keeps a table with a balancer object for each backend. Those only ever
-- have the controller's peers, so they are always there to fall back to. We have the host build
-- balancers for the sidecar's peers too, but keep them outside its table.
local peers = require("cjson.endpointsync.pick.peers")
local reseat = require("cjson.endpointsync.host.reseat")

local IS_STREAM = ngx.config.subsystem == "stream"

local slots = {} -- where each upvalue of the host is: its function and its index
local route_to_canary

local _M = {}

local function find(owner, name, kind)
  for index = 1, debug.getinfo(owner, "u").nups do
    local found, value = debug.getupvalue(owner, index)
    if found == name and type(value) == kind then
      slots[name] = { owner = owner, index = index }
      return value
    end
  end
  error("unknown host: it has no " .. kind .. " named " .. name, 0)
end

local function set(name, value)
  debug.setupvalue(slots[name].owner, slots[name].index, value)
end

-- Returns the host's table of balancers. The host sometimes replaces it, so it is never cached.
local function balancers()
  return (select(2, debug.getupvalue(slots.balancers.owner, slots.balancers.index)))
end

-- Finds the host's internals. Raises, having changed nothing, if they are not as we know them.
function _M.check(balancer, exports)
  for _, name in ipairs(exports) do
    assert(type(balancer[name]) == "function", "unknown host: it exports no " .. name)
  end
  _M.sync_backends = find(balancer.init_worker, "sync_backends", "function")
  _M.sync_backend = find(_M.sync_backends, "sync_backend", "function")
  find(_M.sync_backends, "balancers", "table")
  find(_M.sync_backends, "cjson", "table")
  route_to_canary = balancer.route_to_alternative_balancer
end

-- Replaces three of the host's functions: its timer that looks for a new update from the
-- controller, the JSON decoder which that uses, and the function that builds one backend's
-- balancer.
function _M.intercept(poll, decode, sync_backend)
  set("sync_backends", poll)
  set("cjson", setmetatable({ decode = decode }, { __index = require("cjson.safe") }))
  set("sync_backend", sync_backend)
end

-- Returns the host's own balancer for a backend, which has the controller's peers.
function _M.stock(name)
  return balancers()[name]
end

-- Runs a function of the host while our balancer takes the place of its own in its table. The
-- function must not yield, or another request would see the swap. Returns the function's result,
-- and the balancer that it has left in that place.
local function lend(name, ours, action, argument)
  local table_of_host = balancers()
  local own = table_of_host[name]
  table_of_host[name] = ours
  local ok, result = pcall(action, argument)
  ours, table_of_host[name] = table_of_host[name], own
  assert(ok, result)
  return result, ours
end

-- Returns a copy of the definition with these peers. The host puts brackets around IPv6 addresses
-- in place, so it must get new endpoint tables every time.
local function with_peers(definition, list)
  local copy = {}
  for key, value in pairs(definition) do
    copy[key] = value
  end
  copy.endpoints = peers.endpoints(list)
  return copy
end

-- Updates the host's own balancer to the controller's definition.
function _M.sync_stock(definition)
  _M.sync_backend(with_peers(definition, peers.of(definition)))
end

-- Returns a balancer with the definition's settings and the peers in `list`, or nil if there are
-- none. The host updates and returns `previous` if it can.
function _M.build(definition, list, previous)
  if #list == 0 then
    return nil
  end
  local name = definition.name
  -- For TCP and UDP, the host brackets IPv6 addresses only when it updates a balancer, and not when
  -- it creates one. So a new balancer is synced twice.
  if IS_STREAM and not previous then
    previous = select(2, lend(name, nil, _M.sync_backend, with_peers(definition, list)))
  end
  local _, built
  reseat.during(previous, function()
    _, built = lend(name, previous, _M.sync_backend, with_peers(definition, list))
  end)
  return built
end

-- Returns the name of the canary backend that takes a share of this one's requests, if any.
function _M.canary_of(definition)
  local names = definition.alternativeBackends
  return type(names) == "table" and names[1] or nil
end

local function never()
  return false
end

-- Asks the host whether the canary's rules select the present request. A primary backend without a
-- pod has no balancer, so the host gets a stub for it.
function _M.selects_canary(primary, name, canary)
  primary = primary or { alternative_backends = { name }, is_affinitized = never }
  return (lend(name, canary, route_to_canary, primary))
end

return _M
