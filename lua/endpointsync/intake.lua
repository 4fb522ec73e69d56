-- How a worker takes in a post from the controller. The host's own timer and loop do the work, and
-- only the host decides when: its store may have lost the post, and a sync would then drop every
-- backend.
--
-- Without a lease, all backends are decoded and rebuilt in one go, as in stock. With one, only
-- those that changed are decoded and, for HTTP, in slices that give way to requests.
local cjson = require("cjson.safe")
local faults = require("cjson.endpointsync.faults")
local host = require("cjson.endpointsync.host")
local merge = require("cjson.endpointsync.merge")
local pace = require("cjson.endpointsync.pace")
local removed = require("cjson.endpointsync.removed")
local splitter = require("cjson.endpointsync.splitter")
local store = require("cjson.endpointsync.store")
local suspects = require("cjson.endpointsync.suspects")

-- The stream host waits for DNS inside its sync, and counts on its next tick to run meanwhile.
local MAY_SLICE = ngx.config.subsystem == "http"

local slicing -- the coroutine of the poll that is giving way, if there is one
local posts_read = 0

local _M = {}

local function between()
  if slicing and coroutine.running() == slicing then
    pace.breathe()
  end
end

local function split(text)
  local ok, definitions = pcall(splitter.decode, text, between)
  if ok then
    return definitions
  end
  faults.report("splitter", definitions)
end

local function decode(text)
  local definitions, err
  if not merge.is_dormant() then
    definitions = split(text)
  end
  if not definitions then
    splitter.forget()
    definitions, err = cjson.decode(text)
  end
  if type(definitions) == "table" then
    posts_read = posts_read + 1
    merge.define(definitions, between)
  end
  return definitions, err
end

local function sync_backend(definition)
  merge.sync(definition)
  between()
end

local function in_slices(job)
  slicing = MAY_SLICE and ngx.get_phase() == "timer" and coroutine.running() or nil
  local ok, result = pcall(job, between)
  slicing = nil
  assert(ok, result)
  return result
end

-- Returns whether there was one, and it was read in slices.
local function read_a_post()
  local read_before = posts_read
  host.sync_backends()
  return slicing and posts_read ~= read_before
end

local function follow_sidecar()
  suspects.follow_sidecar()
  removed.follow_sidecar()
end

local function poll()
  local ok, err = pcall(follow_sidecar)
  if not ok then
    faults.report("poll", err)
  end
  if slicing then
    return -- in stock, this tick would have had to wait too
  end
  if in_slices(merge.settle) then
    host.sync_backends()
  elseif in_slices(read_a_post) then
    pace.collect() -- or copies of the post pile up, to be freed in one long stall
  end
end

-- Hooks into the host, or raises having changed nothing.
function _M.attach(balancer, configuration, exports)
  assert(type(configuration.get_backends_data) == "function",
    "unknown host: it exports no get_backends_data")
  host.check(balancer, exports)
  store.open()
  removed.attach(balancer)
  suspects.attach(balancer)
  host.intercept(poll, decode, sync_backend)
  local init_worker = balancer.init_worker
  function balancer.init_worker()
    pcall(store.register_worker)
    return init_worker()
  end
end

return _M
