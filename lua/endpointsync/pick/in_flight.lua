-- Counts the *tries* (attempts to proxy a request) that are in flight at each pod, over all
-- workers. Least-busy balancing uses the counts, and so does the limit on a new pod's first
-- requests.
--
-- A try is in flight until its response's header comes, so a long stream does not count as load. A
-- try that fails goes on counting for some seconds, or a pod that fails fast would look idle.
--
-- The sums are in a shared dict, and each worker knows what it has added. A sum stays too high if a
-- worker dies, or if a request ends without running any hook of ours. When `repair` finds that, it
-- resets the sums: they get new keys and so start at zero, and each worker adds what it has in
-- flight.
local base = require("resty.core.base")
local clock = require("cjson.endpointsync.shared.clock")
local ffi = require("ffi")
local guard = require("cjson.endpointsync.guard")
local memory = require("cjson.endpointsync.shared.memory")
local store = require("cjson.endpointsync.shared.store")

local sums = ngx.shared.endpointsync_trials -- absent in the stream subsystem

-- This worker's tries in flight, by the address of nginx's request, which stays the same after an
-- internal redirect. The table is weak, so the try of a request that has ended unseen vanishes from
-- it.
local open = setmetatable({}, { __mode = "v" })
local failed = {} -- failed tries: by the second at which they stop counting, and then by pod
local size = 0 -- how many tries this worker has added, open and failed
local resets -- how many resets of the sums this worker has followed
local worker_index -- in memory.lua's `workers`

local _M = { is_idle = true } -- true while this worker counts no try

local function pod_of(backend, peer)
  backend.pods = backend.pods or {}
  backend.pods[peer] = backend.pods[peer] or { name = backend.name .. " " .. peer }
  return backend.pods[peer]
end

local function key_of(pod)
  if pod.resets ~= resets then
    pod.resets, pod.key = resets, resets .. " " .. pod.name
  end
  return pod.key
end

local function add(pod, amount)
  local sum = sums:incr(key_of(pod), amount, 0) or 1
  if sum < 0 then -- the dict was full, and has evicted the sum
    sums:incr(key_of(pod), -sum)
  end
  return sum
end

local function set_size(count)
  size, _M.is_idle = count, count == 0
  memory.set_in_flight(worker_index, count)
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

local function follow_resets()
  if resets ~= memory.in_flight_resets() then
    resets = memory.in_flight_resets()
    each_own(add)
  end
end

local function change(pod, amount)
  follow_resets()
  worker_index = worker_index
    or memory.register_worker(sums:incr("workers", 1, 0) or 0, ngx.worker.pid())
  set_size(size + amount)
  return add(pod, amount)
end

-- Stops counting the failed tries whose time is up at this second.
local function expire_failures(second)
  local counts = failed[second]
  for pod, count in pairs(counts) do
    change(pod, -count)
    counts[pod] = nil
  end
  failed[second] = nil
end

-- At a reload, nginx runs the old worker's timers early. That worker gets no new timer, so `finish`
-- then stops counting a failed try at once.
local function on_timer(_, second)
  guard.run("flight", expire_failures, second)
end

local function this_request()
  return tonumber(ffi.cast("uintptr_t", base.get_request()))
end

function _M.count(backend, peer)
  follow_resets()
  return sums:get(key_of(pod_of(backend, peer))) or 0
end

-- Returns the try that the present request has in flight, if any.
function _M.present()
  return next(open) and open[this_request()]
end

-- Ends a try. For a failed one, `seconds` says how much longer it counts.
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

-- Counts a new try. Returns it, and the pod's count including it. The caller must store the try
-- with the request, or the garbage collector takes it.
function _M.begin(backend, peer)
  local try = {
    at = this_request(), pod = pod_of(backend, peer), backend = backend, peer = peer,
    began_ms = clock.ms(),
  }
  if open[try.at] then
    _M.finish(open[try.at])
  end
  local sum = change(try.pod, 1)
  open[try.at] = try
  return try, sum
end

-- Resets the sums if this worker has lost a try, or a worker has died with some. Call it every
-- second.
function _M.repair()
  local alive = 0
  each_own(function(_, count) alive = alive + count end)
  if alive ~= size then
    set_size(alive)
    memory.reset_in_flight()
  end
  if sums and ngx.worker.id() == 0 and memory.clear_dead_workers(store.is_alive) then
    memory.reset_in_flight()
  end
  return sums and follow_resets()
end

return _M
