-- How many tries are in flight at each pod, over all workers: for trials and least-busy picks.
--
-- A try is in flight until its response's header comes, so a long stream is no load. One that fails
-- goes on counting for some seconds, or a pod that fails fast would look idle.
--
-- The sums are in a dict, and each worker knows what it has added. If that is ever lost, because a
-- worker has died or a request has ended without any hook of ours, a new *era* begins: its sums
-- start at zero, and each worker adds what it has in flight.
local base = require("resty.core.base")
local ffi = require("ffi")
local guard = require("cjson.endpointsync.guard")
local page = require("cjson.endpointsync.shared.page")
local store = require("cjson.endpointsync.shared.store")

local sums = ngx.shared.endpointsync_trials -- absent in the stream subsystem

-- By the address of nginx's request, which outlasts a redirect. Only a request keeps its try alive.
local open = setmetatable({}, { __mode = "v" })
local failed = {} -- by the second until which they count: how many each pod has
local size = 0 -- of both
local era, place -- this worker's

local _M = { is_idle = true } -- whether this worker counts no try

local function pod_of(backend, peer)
  backend.pods = backend.pods or {}
  backend.pods[peer] = backend.pods[peer] or { name = backend.name .. " " .. peer }
  return backend.pods[peer]
end

local function key_of(pod)
  if pod.era ~= era then
    pod.era, pod.key = era, era .. " " .. pod.name
  end
  return pod.key
end

local function add(pod, amount)
  local sum = sums:incr(key_of(pod), amount, 0) or 1
  if sum < 0 then -- a full dict has forgotten it
    sums:incr(key_of(pod), -sum)
  end
  return sum
end

local function set_size(count)
  size, _M.is_idle = count, count == 0
  page.set_in_flight(place, count)
end

local function each_own(action)
  for _, try in pairs(open) do
    action(try.pod, 1)
  end
  for _, counts in pairs(failed) do
    for pod, count in pairs(counts) do
      action(pod, count)
    end
  end
end

local function follow_era()
  if era ~= page.flight_era() then
    era = page.flight_era()
    each_own(add)
  end
end

local function change(pod, amount)
  follow_era()
  place = place or page.take_place(sums:incr("workers", 1, 0) or 0, ngx.worker.pid())
  set_size(size + amount)
  return add(pod, amount)
end

local function forgive(second)
  local counts = failed[second]
  for pod, count in pairs(counts) do
    change(pod, -count)
    counts[pod] = nil
  end
  failed[second] = nil
end

-- It comes early when a reload makes this an old worker, which then gets no timer.
local function on_timer(_, second)
  guard.run("flight", forgive, second)
end

local function this_request()
  return tonumber(ffi.cast("uintptr_t", base.get_request()))
end

function _M.count(backend, peer)
  follow_era()
  return sums:get(key_of(pod_of(backend, peer))) or 0
end

-- The try that this request has in flight, if any.
function _M.present()
  return next(open) and open[this_request()]
end

-- If it has failed, it counts for so many more seconds.
function _M.finish(try, seconds)
  if open[try.at] ~= try then
    return
  end
  local second = seconds and ngx.time() + seconds + 1
  if second and (failed[second] or ngx.timer.at(second - ngx.now(), on_timer, second)) then
    failed[second] = failed[second] or {}
    failed[second][try.pod] = (failed[second][try.pod] or 0) + 1
  else
    change(try.pod, -1)
  end
  open[try.at] = nil
end

-- Returns the try, and how many the pod has with it. The caller must keep it with the request.
function _M.begin(backend, peer)
  local try = { at = this_request(), pod = pod_of(backend, peer), backend = backend, peer = peer }
  if open[try.at] then
    _M.finish(open[try.at])
  end
  local sum = change(try.pod, 1)
  open[try.at] = try
  return try, sum
end

-- Call it every second.
function _M.audit()
  local alive = 0
  each_own(function(_, count) alive = alive + count end)
  if alive ~= size then
    set_size(alive)
    page.begin_flight_era()
  end
  if sums and ngx.worker.id() == 0 and page.bury_workers(store.is_alive) then
    page.begin_flight_era()
  end
  return sums and follow_era()
end

return _M
