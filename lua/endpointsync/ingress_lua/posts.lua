-- Changes how a worker takes in a *post*: the ingress controller's update with all backends.
-- ingress-nginx's own Lua looks for a new post every second, decodes all of it and syncs every
-- backend's balancer, which blocks the worker in a large cluster.
--
-- While the sidecar has its *lease* (the time for which nginx trusts its addresses), most requests
-- do not use ingress-nginx's balancers. So we decode only the backends that have changed, in slices
-- of time that give way to requests. ingress-nginx's balancers for those stay outdated until a
-- request needs one, or the lease ends. Without a lease, and for TCP and UDP, ingress-nginx does it
-- all in one go, as usual.
--
-- ingress-nginx's own timer and loop still do the work, and only ingress-nginx decides when to read
-- a post. Its dict may have lost the post, and a sync that we forced would then drop every backend.
local cjson = require("cjson.safe")
local guard = require("cjson.endpointsync.guard")
local incremental_decode = require("cjson.endpointsync.ingress_lua.incremental_decode")
local ingress_lua = require("cjson.endpointsync.ingress_lua.balancer")
local memory = require("cjson.endpointsync.shared.memory")
local progress = require("cjson.endpointsync.ingress_lua.progress")
local store = require("cjson.endpointsync.shared.store")
local time_slices = require("cjson.endpointsync.shared.time_slices")

-- For TCP and UDP, ingress-nginx waits for DNS inside its sync, and relies on the next tick of its
-- timer running meanwhile. We skip ticks while we work in slices, so that is for HTTP only.
local MAY_DEFER = ngx.config.subsystem == "http"

local posted = {} -- the backends in the last post that ingress-nginx has read
local by_name -- the same by name, built on first use
local outdated = {} -- the backends that ingress-nginx's own balancers lack, by name
local is_deferred, is_caught_up = false, true
local count = 0 -- how many posts this worker has read
local slicing -- the coroutine of the poll that is giving way, if there is one
local every_second

local _M = {}

local function between()
  if slicing and coroutine.running() == slicing then
    time_slices.yield_if_due()
  end
end

-- ingress-nginx resolves an ExternalName Service's name while it syncs, so we never defer that.
local function is_external(controller_backend)
  local service = controller_backend.service
  return type(service) == "table" and type(service.spec) == "table"
    and service.spec.type == "ExternalName"
end

function _M.count()
  return count
end

function _M.controller_backend(name)
  if not by_name then
    by_name = {}
    for _, controller_backend in ipairs(posted) do
      by_name[controller_backend.name] = controller_backend
    end
  end
  return by_name[name]
end

function _M.is_caught_up()
  return is_caught_up
end

-- Updates ingress-nginx's own balancer for one backend, if it is outdated.
function _M.catch_up(name)
  local controller_backend = outdated[name]
  if controller_backend then
    ingress_lua.sync_stock(controller_backend)
    outdated[name] = nil
  end
end

-- Updates all of ingress-nginx's balancers that are outdated. This is also how we fall back after
-- an error in our Lua, so it must depend on as little of our code as possible.
function _M.catch_up_all()
  for name in pairs(outdated) do
    _M.catch_up(name)
    between()
  end
  is_caught_up = true
end

-- Decodes a post in slices, and notes the changed backends as outdated. Returns nil if the post
-- must be decoded in one go.
local function defer(text)
  local controller_backends = MAY_DEFER and memory.has_lease()
    and incremental_decode.decode(text, between)
  if not controller_backends then
    incremental_decode.forget()
    return nil
  end
  local named, changed = {}, {}
  for _, controller_backend in ipairs(controller_backends) do
    local name = controller_backend.name
    local is_new = outdated[name] or not (by_name and by_name[name] == controller_backend)
    named[name] = controller_backend
    changed[name] = is_new and not is_external(controller_backend) and controller_backend or nil
    between()
  end
  posted, by_name, outdated, is_caught_up = controller_backends, named, changed, false
  return controller_backends
end

local function decode(text)
  local _, controller_backends = guard.run("post", defer, text)
  is_deferred, count = controller_backends ~= nil, count + 1
  if is_deferred then
    return controller_backends
  end
  local err
  controller_backends, err = cjson.decode(text)
  if type(controller_backends) == "table" then
    posted, by_name, outdated, is_caught_up = controller_backends, nil, {}, true
  end
  return controller_backends, err
end

local function sync_backend(controller_backend)
  if is_deferred and not is_external(controller_backend) then
    return guard.run("post", between)
  end
  return ingress_lua.sync_backend(controller_backend)
end

local function in_slices(job)
  slicing = MAY_DEFER and ngx.get_phase() == "timer" and coroutine.running() or nil
  local ok, err = pcall(job)
  slicing = nil
  assert(ok, err)
end

local function poll_as_in_stock()
  local before = count
  if not (is_caught_up or memory.has_lease()) then
    in_slices(_M.catch_up_all)
  end
  in_slices(ingress_lua.sync_backends)
  return count ~= before
end

-- Takes the place of ingress-nginx's timer function. If our code fails, ingress-nginx's own runs
-- after all.
local function poll()
  guard.run("poll", every_second)
  -- While an earlier tick is still working in slices, this one reads no post. Without us, it would
  -- have had to wait for that work too.
  if not slicing and not guard.run("poll", progress.around_poll, poll_as_in_stock) then
    ingress_lua.sync_backends()
    guard.run("poll", _M.catch_up_all)
  end
end

function _M.attach(balancer, each_second)
  every_second = each_second
  ingress_lua.intercept(poll, decode, sync_backend)
  local init_worker = balancer.init_worker
  function balancer.init_worker()
    guard.run("init", store.register_worker)
    return init_worker()
  end
end

return _M
