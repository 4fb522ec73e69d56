-- Lets a long job in an nginx worker give way to requests. The job calls `yield_if_due` often,
-- which sleeps for a moment after each 0.5 ms of CPU time. Call it only where nginx allows Lua to
-- yield, as in a timer.
local SLICE_SECONDS = 0.0005
local resumed = 0

local _M = {}

function _M.yield_if_due()
  if os.clock() - resumed > SLICE_SECONDS then
    ngx.sleep(0.001)
    resumed = os.clock()
  end
end

return _M
