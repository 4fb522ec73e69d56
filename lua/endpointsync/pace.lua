-- Lets a long job give way to requests. Call it only where yielding is allowed.
local SLICE_SECONDS = 0.002
local resumed = 0

local _M = {}

function _M.breathe()
  if os.clock() - resumed > SLICE_SECONDS then
    ngx.sleep(0.001)
    resumed = os.clock()
  end
end

return _M
