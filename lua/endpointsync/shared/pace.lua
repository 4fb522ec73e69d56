-- Lets a long job give way to requests. Call these only where yielding is allowed.
local SLICE_SECONDS = 0.002
local STEP_KIB = 16
local resumed = 0

local _M = {}

function _M.breathe()
  if os.clock() - resumed > SLICE_SECONDS then
    ngx.sleep(0.001)
    resumed = os.clock()
  end
end

-- Runs the garbage collector to the end of a cycle.
function _M.collect()
  repeat
    _M.breathe()
  until collectgarbage("step", STEP_KIB) or ngx.worker.exiting()
end

return _M
