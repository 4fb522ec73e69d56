-- Lets a long job in an nginx worker give way to requests. The job calls `yield_if_due` often,
-- which sleeps for a moment after each 2 ms of CPU time. Call these functions only where nginx
-- allows Lua to yield, as in a timer.
local SLICE_SECONDS = 0.002
local STEP_KIB = 16
local resumed = 0

local _M = {}

function _M.yield_if_due()
  if os.clock() - resumed > SLICE_SECONDS then
    ngx.sleep(0.001)
    resumed = os.clock()
  end
end

-- Runs the garbage collector to the end of a cycle, in small steps.
function _M.collect()
  repeat
    _M.yield_if_due()
  until collectgarbage("step", STEP_KIB) or ngx.worker.exiting()
end

return _M
