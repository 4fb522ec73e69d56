-- Milliseconds that all workers share and that no step of the wall clock moves.
-- lua-resty-core has such a clock, but not in every supported image, and it overflows on 32 bits.
local ffi = require("ffi")

-- Each field has 64 bits, low half first, also in 32-bit musl. There the function has another name.
ffi.cdef(([[
typedef struct { uint32_t seconds, unused, nanoseconds, padding; } endpointsync_timespec;
int endpointsync_clock_gettime(int clock, endpointsync_timespec *out) asm("%s");
]]):format(ffi.abi("32bit") and "__clock_gettime64" or "clock_gettime"))

local MONOTONIC_COARSE = 6 -- never a system call, and right to a few milliseconds
local now = ffi.new("endpointsync_timespec")

local _M = {}

function _M.ms()
  ffi.C.endpointsync_clock_gettime(MONOTONIC_COARSE, now)
  return now.seconds * 1000 + math.floor(now.nanoseconds / 1e6)
end

return _M
