-- How a worker takes in a post from the controller. The host's own timer and loop do the work, and
-- only the host decides when: its store may have lost the post, and a sync would then drop every
-- backend.
--
-- Without a lease, and for TCP and UDP, all backends are decoded and rebuilt in one go, as in
-- stock. Otherwise only those that changed are decoded, in slices that give way to requests. The
-- host's own balancers for them stay *behind* until a request needs one, or the lease ends.
local cjson = require("cjson.safe")
local guard = require("cjson.endpointsync.guard")
local host = require("cjson.endpointsync.host.balancer")
local pace = require("cjson.endpointsync.shared.pace")
local page = require("cjson.endpointsync.shared.page")
local progress = require("cjson.endpointsync.host.progress")
local splitter = require("cjson.endpointsync.host.splitter")
local store = require("cjson.endpointsync.shared.store")

-- The stream host waits for DNS inside its sync, and counts on its next tick to run meanwhile.
local MAY_DEFER = ngx.config.subsystem == "http"

local posted = {} -- the definitions in the last post that the host has read
local by_name -- the same, once somebody has asked
local behind = {} -- the definitions that the host's own balancers lack, by name
local is_deferred, is_caught_up = false, true
local count = 0
local slicing -- the coroutine of the poll that is giving way, if there is one
local every_second

local _M = {}

local function between()
  if slicing and coroutine.running() == slicing then
    pace.breathe()
  end
end

-- The host builds these itself, after a name lookup.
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

function _M.catch_up(name)
  local definition = behind[name]
  if definition then
    host.sync_stock(definition)
    behind[name] = nil
  end
end

-- This is also the way back to stock after a fault, so it needs nothing of ours but a copy.
function _M.catch_up_all()
  for name in pairs(behind) do
    _M.catch_up(name)
    between()
  end
  is_caught_up = true
end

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
    pace.collect() -- or copies of the post pile up, to be freed in one long stall
  end
end

local function poll()
  guard.run("poll", every_second)
  -- While a poll is giving way, this tick would have had to wait in stock too.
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
