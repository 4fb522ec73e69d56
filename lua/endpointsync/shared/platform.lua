-- Checks that nginx runs on a CPU and a C library that we have tested. Our Lua calls C functions
-- through the FFI, and its declarations are known to be right only where tests/ffi has run them.
-- Elsewhere a wrong size or number could crash nginx, so nothing may call one before `check` has
-- passed.
local ffi = require("ffi")

-- Neither function is ever called. Which of them exists tells which C library this is.
ffi.cdef([[
void endpointsync_musl(void) asm("__dls3");
void endpointsync_glibc(void) asm("gnu_get_libc_version");
]])

local TESTED = {
  ["Linux x64 musl"] = true, ["Linux arm64 musl"] = true, ["Linux arm musl"] = true,
  ["Linux x64 glibc"] = true, ["Linux arm64 glibc"] = true,
}

local _M = {}

local function has(symbol)
  return (pcall(function() return ffi.C[symbol] end))
end

function _M.check()
  -- musl is tried first, because its compatibility layer for glibc programs has glibc's symbol too.
  local libc = has("endpointsync_musl") and "musl" or has("endpointsync_glibc") and "glibc"
  local name = table.concat({ ffi.os, ffi.arch, libc or "with an unknown C library" }, " ")
  if not TESTED[name] then
    error("untested platform: " .. name, 0)
  end
end

return _M
