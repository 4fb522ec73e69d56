-- Milliseconds that all workers share and that no step of the wall clock moves.
-- lua-resty-core has such a clock, but not in every supported image, and it overflows on 32 bits.
local ffi = require("ffi")

ffi.cdef([[
typedef struct { long seconds; long nanoseconds; } endpointsync_timespec;
int endpointsync_clock_gettime(int clock, endpointsync_timespec *out) asm("clock_gettime");
]])

local MONOTONIC_COARSE = 6 -- never a system call, and right to a few milliseconds
local now = ffi.new("endpointsync_timespec")

local _M = {}

function _M.ms()
  ffi.C.endpointsync_clock_gettime(MONOTONIC_COARSE, now)
  return tonumber(now.seconds) * 1000 + math.floor(tonumber(now.nanoseconds) / 1e6)
end

return _M
