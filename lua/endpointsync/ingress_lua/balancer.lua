-- Has all that we assume about the balancer module of ingress-nginx's own Lua. That module calls
-- its own functions through local variables, so wrapping its exported names would intercept
-- nothing. We replace its upvalues instead.
--
-- A *peer* is a pod's "address:port". ingress-nginx keeps a table with a balancer object for each
-- backend. Those only ever have the controller's peers, so they are always there to fall back to.
-- We have ingress-nginx build balancers for the sidecar's peers too, but keep them outside its
-- table.
local peers = require("cjson.endpointsync.pick.peers")
local update_ring = require("cjson.endpointsync.ingress_lua.update_ring")

local IS_STREAM = ngx.config.subsystem == "stream"

local slots = {} -- where each of its upvalues is: its function and its index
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
  error("unknown ingress-nginx: it has no " .. kind .. " named " .. name, 0)
end

local function set(name, value)
  debug.setupvalue(slots[name].owner, slots[name].index, value)
end

-- Returns ingress-nginx's table of balancers. That is sometimes replaced, so it is never cached.
local function balancers()
  return (select(2, debug.getupvalue(slots.balancers.owner, slots.balancers.index)))
end

-- Finds ingress-nginx's internals. Raises, having changed nothing, if they are not as we know them.
function _M.check(balancer, exports)
  for _, name in ipairs(exports) do
    assert(type(balancer[name]) == "function", "unknown ingress-nginx: it exports no " .. name)
  end
  _M.sync_backends = find(balancer.init_worker, "sync_backends", "function")
  _M.sync_backend = find(_M.sync_backends, "sync_backend", "function")
  find(_M.sync_backends, "balancers", "table")
  find(_M.sync_backends, "cjson", "table")
  route_to_canary = balancer.route_to_alternative_balancer
end

-- Replaces three of ingress-nginx's functions: its timer that looks for a new update from the
-- controller, the JSON decoder which that uses, and the function that builds one backend's
-- balancer.
function _M.intercept(poll, decode, sync_backend)
  set("sync_backends", poll)
  set("cjson", setmetatable({ decode = decode }, { __index = require("cjson.safe") }))
  set("sync_backend", sync_backend)
end

-- Returns ingress-nginx's own balancer for a backend, which has the controller's peers.
function _M.stock(name)
  return balancers()[name]
end

-- Runs one of ingress-nginx's functions while our balancer takes the place of its own in its table.
-- The function must not yield, or another request would see the swap. Returns the function's
-- result, and the balancer that it has left in that place.
local function with_our_balancer(name, ours, action, argument)
  local theirs = balancers()
  local own = theirs[name]
  theirs[name] = ours
  local ok, result = pcall(action, argument)
  ours, theirs[name] = theirs[name], own
  assert(ok, result)
  return result, ours
end

-- Returns a copy of the controller's backend with these peers. ingress-nginx puts brackets around
-- IPv6 addresses in place, so it must get new endpoint tables every time.
local function with_peers(controller_backend, list)
  local copy = {}
  for key, value in pairs(controller_backend) do
    copy[key] = value
  end
  copy.endpoints = peers.endpoints(list)
  return copy
end

-- Updates ingress-nginx's own balancer to the controller's backend.
function _M.sync_stock(controller_backend)
  _M.sync_backend(with_peers(controller_backend, peers.of(controller_backend)))
end

-- Returns a balancer with the settings of the controller's backend and the peers in `list`, or nil
-- if there are none. ingress-nginx updates and returns `previous` if it can.
function _M.build(controller_backend, list, previous)
  if #list == 0 then
    return nil
  end
  local function sync(balancer)
    local backend = with_peers(controller_backend, list)
    return (select(2, with_our_balancer(backend.name, balancer, _M.sync_backend, backend)))
  end
  -- For TCP and UDP, ingress-nginx brackets IPv6 addresses only when it updates a balancer, and not
  -- when it creates one. So a new balancer is synced twice.
  if IS_STREAM and not previous then
    previous = sync(nil)
  end
  local built
  update_ring.during(previous, function()
    built = sync(previous)
  end)
  return built
end

-- Returns the name of the canary backend that takes a share of this one's requests, if any.
function _M.canary_of(controller_backend)
  local names = controller_backend.alternativeBackends
  return type(names) == "table" and names[1] or nil
end

local function never()
  return false
end

-- Asks ingress-nginx whether the canary's rules select the present request. A primary backend
-- without a pod has no balancer, so ingress-nginx gets a stub for it.
function _M.selects_canary(primary, name, canary)
  primary = primary or { alternative_backends = { name }, is_affinitized = never }
  return (with_our_balancer(name, canary, route_to_canary, primary))
end

return _M
