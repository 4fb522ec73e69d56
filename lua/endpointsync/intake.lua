-- How a worker takes in a post from the controller. The host's own timer and loop do the work.
-- Without a lease, all backends are decoded and rebuilt in one go. With one, only those that
-- changed are, in slices that give way to requests.
local cjson = require("cjson.safe")
local faults = require("cjson.endpointsync.faults")
local host = require("cjson.endpointsync.host")
local merge = require("cjson.endpointsync.merge")
local pace = require("cjson.endpointsync.pace")
local splitter = require("cjson.endpointsync.splitter")
local store = require("cjson.endpointsync.store")

local polling -- the coroutine that is inside poll
local leased, may_yield, posts_stored, posts_read

local _M = {}

local function between()
  if may_yield and coroutine.running() == polling then
    pace.breathe()
  end
end

local function decode(text)
  posts_read = posts_stored
  local definitions, err
  if leased then
    local ok, result = pcall(splitter.decode, text, between)
    if ok then
      definitions = result
    else
      faults.report("splitter", result)
    end
  end
  if not definitions then
    splitter.forget()
    definitions, err = cjson.decode(text)
  end
  if definitions then
    merge.define(definitions, between)
  end
  return definitions, err
end

local function sync_backend(definition)
  merge.sync(definition)
  between()
end

local function look_at_store()
  leased, posts_stored = store.stamp(), store.counter("posts")
  if leased and posts_stored ~= posts_read then
    host.forget_last_sync() -- stock misses the second of two posts within one second
  end
end

local function poll()
  if polling then
    return
  end
  local ok, err = pcall(look_at_store)
  if not ok then
    leased = false
    faults.report("intake", err)
  end
  local in_timer = ngx.get_phase() == "timer"
  local sliced = in_timer and leased
  local read_before = posts_read
  polling = in_timer and coroutine.running()
  may_yield = sliced
  ok, err = pcall(host.sync_backends)
  polling = nil
  may_yield = false
  assert(ok, err)
  if sliced and posts_read ~= read_before then
    pace.collect() -- or copies of the list pile up, to be freed in one long stall
  end
end

-- Hooks into the host, or raises having changed nothing.
function _M.attach(balancer, configuration, exports)
  assert(type(configuration.get_backends_data) == "function",
    "unknown host: it exports no get_backends_data")
  host.check(balancer, exports)
  store.open()
  host.intercept(poll, decode, sync_backend)
  local init_worker = balancer.init_worker
  function balancer.init_worker()
    pcall(store.register_worker)
    return init_worker()
  end
end

return _M
