-- All that we assume about the host's balancer module. The host reaches its own functions through
-- locals, so wrapping exported names would intercept nothing: we replace its upvalues.
-- We have it build and drop only backends that are ours, or that were and go back to its list.
local peers = require("cjson.endpointsync.peers")

local IS_STREAM = ngx.config.subsystem == "stream"

local slots = {}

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
end

function _M.intercept(poll, decode, sync_backend)
  set("sync_backends", poll)
  set("cjson", setmetatable({ decode = decode }, { __index = require("cjson.safe") }))
  set("sync_backend", sync_backend)
end

function _M.balancer(name)
  return balancers()[name]
end

function _M.drop(name)
  balancers()[name] = nil
end

-- The host brackets IPv6 addresses in place, so it gets a copy every time.
local function sync_copy(definition, endpoints)
  local copy = {}
  for key, value in pairs(definition) do
    copy[key] = value
  end
  copy.endpoints = {}
  for i, endpoint in ipairs(endpoints) do
    copy.endpoints[i] = { address = peers.bare(endpoint.address), port = endpoint.port }
  end
  _M.sync_backend(copy)
end

-- Has the host build a backend from the controller's definition and these endpoints.
function _M.build(definition, endpoints)
  local name = definition.name
  if #endpoints == 0 then
    _M.drop(name) -- the stream host would keep the old pods
    return nil
  end
  if IS_STREAM and not _M.balancer(name) then
    sync_copy(definition, endpoints) -- it brackets IPv6 only from the second call on
  end
  sync_copy(definition, endpoints)
  return _M.balancer(name)
end

return _M
