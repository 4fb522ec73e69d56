-- Changes how a worker takes in a *post*: the ingress controller's update with the *definitions* of
-- all backends. ingress-nginx's own Lua (the *host*) looks for a new post every second, decodes all
-- of it and syncs every backend's balancer, which blocks the worker in a large cluster.
--
-- While the sidecar has its *lease* (the time for which nginx trusts its addresses), most requests
-- do not use the host's balancers. So we decode only the backends that have changed, in slices of
-- time that give way to requests. The host's balancers for those stay *behind* until a request
-- needs one, or the lease ends. Without a lease, and for TCP and UDP, the host does it all in one
-- go, as usual.
--
-- The host's own timer and loop still do the work, and only the host decides when to read a post.
-- Its dict may have lost the post, and a sync that we forced would then drop every backend.
local cjson = require("cjson.safe")
local guard = require("cjson.endpointsync.guard")
local host = require("cjson.endpointsync.host.balancer")
local pace = require("cjson.endpointsync.shared.pace")
local page = require("cjson.endpointsync.shared.page")
local progress = require("cjson.endpointsync.host.progress")
local splitter = require("cjson.endpointsync.host.splitter")
local store = require("cjson.endpointsync.shared.store")

-- For TCP and UDP, the host waits for DNS inside its sync, and relies on the next tick of its timer
-- running meanwhile. We skip ticks while we work in slices, so that is for HTTP only.
local MAY_DEFER = ngx.config.subsystem == "http"

local posted = {} -- the definitions in the last post that the host has read
local by_name -- the same by name, built on first use
local behind = {} -- the definitions that the host's own balancers lack, by name
local is_deferred, is_caught_up = false, true
local count = 0 -- how many posts this worker has read
local slicing -- the coroutine of the poll that is giving way, if there is one
local every_second

local _M = {}

local function between()
  if slicing and coroutine.running() == slicing then
    pace.breathe()
  end
end

-- The host resolves an ExternalName Service's name while it syncs, so we never defer that.
local function is_external(definition)
  local service = definition.service
  return type(service) == "table" and type(service.spec) == "table"
    and service.spec.type == "ExternalName"
end

function _M.count()
  return count
end

function _M.definition(name)
  if not by_name then
    by_name = {}
    for _, definition in ipairs(posted) do
      by_name[definition.name] = definition
    end
  end
  return by_name[name]
end

function _M.is_caught_up()
  return is_caught_up
end

-- Updates the host's own balancer for one backend, if it is behind.
function _M.catch_up(name)
  local definition = behind[name]
  if definition then
    host.sync_stock(definition)
    behind[name] = nil
  end
end

-- Updates all of the host's balancers that are behind. This is also how we fall back after an error
-- in our Lua, so it must depend on as little of our code as possible.
function _M.catch_up_all()
  for name in pairs(behind) do
    _M.catch_up(name)
    between()
  end
  is_caught_up = true
end

-- Decodes a post in slices, and notes the changed backends as behind. Returns nil if the post must
-- be decoded in one go.
local function defer(text)
  local definitions = MAY_DEFER and page.has_lease() and splitter.decode(text, between)
  if not definitions then
    splitter.forget()
    return nil
  end
  local named, changed = {}, {}
  for _, definition in ipairs(definitions) do
    local name = definition.name
    local is_new = behind[name] or not (by_name and by_name[name] == definition)
    named[name] = definition
    changed[name] = is_new and not is_external(definition) and definition or nil
    between()
  end
  posted, by_name, behind, is_caught_up = definitions, named, changed, false
  return definitions
end

local function decode(text)
  local _, definitions = guard.run("post", defer, text)
  is_deferred, count = definitions ~= nil, count + 1
  if is_deferred then
    return definitions
  end
  local err
  definitions, err = cjson.decode(text)
  if type(definitions) == "table" then
    posted, by_name, behind, is_caught_up = definitions, nil, {}, true
  end
  return definitions, err
end

local function sync_backend(definition)
  if is_deferred and not is_external(definition) then
    return guard.run("post", between)
  end
  return host.sync_backend(definition)
end

local function in_slices(job)
  slicing = MAY_DEFER and ngx.get_phase() == "timer" and coroutine.running() or nil
  local ok, err = pcall(job)
  slicing = nil
  assert(ok, err)
end

local function let_host_poll()
  local before = count
  if not (is_caught_up or page.has_lease()) then
    in_slices(_M.catch_up_all)
  end
  in_slices(host.sync_backends)
  return count ~= before
end

local function read_post()
  local before = count
  progress.around_poll(let_host_poll)
  if count ~= before and is_deferred and ngx.get_phase() == "timer" then
    pace.collect() -- otherwise copies of the post pile up, and are freed in one long stall
  end
end

-- Takes the place of the host's timer function. If our code fails, the host's own runs after all.
local function poll()
  guard.run("poll", every_second)
  -- While an earlier tick is still working in slices, this one reads no post. Without us, it would
  -- have had to wait for that work too.
  if not slicing and not guard.run("poll", read_post) then
    host.sync_backends()
    guard.run("poll", _M.catch_up_all)
  end
end

function _M.attach(balancer, each_second)
  every_second = each_second
  host.intercept(poll, decode, sync_backend)
  local init_worker = balancer.init_worker
  function balancer.init_worker()
    guard.run("init", store.register_worker)
    return init_worker()
  end
end

return _M
