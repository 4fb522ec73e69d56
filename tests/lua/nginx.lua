-- As much of nginx as in_flight.lua and trial.lua use: workers, requests, timers and a shared dict.
require("tests.lua.fixtures")

local PREFIX = "cjson.endpointsync."
local now, timers, workers, running, request_address

local _M = {}

local function new_dict()
  local dict, values, ends = {}, {}, {}
  function dict.get(_, key)
    return (ends[key] or math.huge) > now and values[key] or nil
  end
  function dict.set(_, key, value, seconds)
    values[key], ends[key] = value, seconds and now + seconds
    return true
  end
  function dict.add(_, key, ...)
    return not dict:get(key) and dict:set(key, ...)
  end
  dict.safe_add = dict.add
  function dict.incr(_, key, amount, first, seconds)
    dict:set(key, (dict:get(key) or first) + amount, seconds)
    return dict:get(key)
  end
  function dict.delete(_, key)
    values[key] = nil
  end
  return dict
end

local function at(seconds, action, argument)
  timers[#timers + 1] = { at = now + seconds, action = action, argument = argument }
  return true
end

function _M.start()
  now, timers, workers, request_address = 1000, {}, {}, 0
  _G.ngx = {
    shared = { endpointsync_trials = new_dict() }, crc32_long = string.byte, timer = { at = at },
    now = function() return now end, time = function() return math.floor(now) end,
    get_phase = function() return "init" end,
    worker = { pid = function() return running.pid end, id = function() return 0 end },
  }
  package.loaded[PREFIX .. "shared.clock"] = { ms = function() return now * 1000 end }
  package.loaded[PREFIX .. "guard"] = { run = function(_, action, value) return action(value) end }
  package.loaded[PREFIX .. "shared.store"] = {
    is_alive = function(pid) return not workers[pid].is_dead end,
  }
  package.loaded["resty.core.base"] = { get_request = function() return request_address end }
  -- Its C types can be declared only once.
  _M.memory = _M.memory or require(PREFIX .. "shared.memory")
  package.loaded[PREFIX .. "shared.memory"] = _M.memory
  _M.memory.open(new_dict())
end

function _M.new_worker()
  package.loaded[PREFIX .. "pick.in_flight"], package.loaded[PREFIX .. "pick.trial"] = nil, nil
  local worker = { pid = #workers + 1, in_flight = require(PREFIX .. "pick.in_flight") }
  workers[worker.pid], worker.trial = worker, require(PREFIX .. "pick.trial")
  return worker
end

function _M.new_request(worker)
  running, request_address = worker, request_address + 1
  return {}
end

function _M.repair(worker)
  running = worker
  worker.in_flight.repair()
end

function _M.set_time(time)
  now = time
  for i, timer in pairs(timers) do
    if timer.at <= now then
      timers[i] = nil
      timer.action(false, timer.argument)
    end
  end
end

return _M
