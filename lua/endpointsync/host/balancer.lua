-- All that we assume about the host's balancer module. The host reaches its own functions through
-- locals, so wrapping exported names would intercept nothing: we replace its upvalues.
--
-- Its own table of balancers has only the controller's lists. It builds ours too, but we keep them.
local peers = require("cjson.endpointsync.pick.peers")
local reseat = require("cjson.endpointsync.host.reseat")

local IS_STREAM = ngx.config.subsystem == "stream"

local slots = {}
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

-- The host sometimes replaces this table, so it is never cached.
local function balancers()
  return (select(2, debug.getupvalue(slots.balancers.owner, slots.balancers.index)))
end

-- Raises, having changed nothing, unless the host has the interface that we know.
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

function _M.intercept(poll, decode, sync_backend)
  set("sync_backends", poll)
  set("cjson", setmetatable({ decode = decode }, { __index = require("cjson.safe") }))
  set("sync_backend", sync_backend)
end

-- The host's own balancer for a backend.
function _M.stock(name)
  return balancers()[name]
end

-- Runs a function of the host, which must not yield, with a balancer of ours in its table.
-- Returns the result, and the balancer that is in that place afterwards.
local function lend(name, ours, action, argument)
  local table_of_host = balancers()
  local own = table_of_host[name]
  table_of_host[name] = ours
  local ok, result = pcall(action, argument)
  ours, table_of_host[name] = table_of_host[name], own
  assert(ok, result)
  return result, ours
end

-- The host brackets IPv6 addresses in place, so it gets new endpoints every time.
local function with_peers(definition, list)
  local copy = {}
  for key, value in pairs(definition) do
    copy[key] = value
  end
  copy.endpoints = peers.endpoints(list)
  return copy
end

-- Brings the host's own balancer up to the controller's definition.
function _M.sync_stock(definition)
  _M.sync_backend(with_peers(definition, peers.of(definition)))
end

-- A balancer with the controller's rules and these peers. `previous` is updated, if it can be.
function _M.build(definition, list, previous)
  if #list == 0 then
    return nil
  end
  local name = definition.name
  if IS_STREAM and not previous then -- it brackets IPv6 only from the second call on
    previous = select(2, lend(name, nil, _M.sync_backend, with_peers(definition, list)))
  end
  local _, built
  reseat.during(previous, function()
    _, built = lend(name, previous, _M.sync_backend, with_peers(definition, list))
  end)
  return built
end

-- The backend that takes a share of this one's requests.
function _M.canary_of(definition)
  local names = definition.alternativeBackends
  return type(names) == "table" and names[1] or nil
end

local function never()
  return false
end

-- Whether the canary's rules select this request. A primary without a pod has no balancer.
function _M.selects_canary(primary, name, canary)
  primary = primary or { alternative_backends = { name }, is_affinitized = never }
  return (lend(name, canary, route_to_canary, primary))
end

return _M
