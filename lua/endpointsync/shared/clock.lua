-- A monotonic clock in milliseconds. It is the same in all nginx workers and in the sidecar, and no
-- step of the wall clock moves it. lua-resty-core has such a clock, but not in every supported
-- image, and it overflows on 32 bits.
local ffi = require("ffi")

-- In struct timespec, each of the two fields takes 64 bits, low half first, even in 32-bit musl.
-- There the function has another name.
ffi.cdef(([[
typedef struct { uint32_t seconds, unused, nanoseconds, padding; } endpointsync_timespec;
int endpointsync_clock_gettime(int clock, endpointsync_timespec *out) asm("%s");
]]):format(ffi.abi("32bit") and "__clock_gettime64" or "clock_gettime"))

local MONOTONIC_COARSE = 6 -- needs no system call, and is right to a few milliseconds
local now = ffi.new("endpointsync_timespec")

local _M = {}

function _M.ms()
  ffi.C.endpointsync_clock_gettime(MONOTONIC_COARSE, now)
  return now.seconds * 1000 + math.floor(now.nanoseconds / 1e6)
end

return _M
