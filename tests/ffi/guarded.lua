-- The ffi library, but with guard bytes around each buffer. They are checked after each C call.
local ffi = require("ffi")

local GUARD = ("\xa5"):rep(64)
local buffers = {}

local _M = setmetatable({ called = {} }, { __index = ffi })

function _M.new(...)
  local plain = ffi.new(...)
  local size = ffi.sizeof(plain)
  local memory = ffi.new("uint8_t[?]", size + 2 * #GUARD)
  ffi.copy(memory, GUARD .. ffi.string(plain, size) .. GUARD, size + 2 * #GUARD)
  buffers[memory] = size
  return ffi.cast(ffi.typeof("$ *", ffi.typeof(plain)), memory + #GUARD)[0]
end

local function checked(name, result)
  for memory, size in pairs(buffers) do
    local before, after = ffi.string(memory, #GUARD), ffi.string(memory + #GUARD + size, #GUARD)
    assert(before == GUARD and after == GUARD, name .. " has written outside its buffer")
  end
  return result
end

_M.C = setmetatable({}, {
  __index = function(_, name)
    local call = ffi.C[name]
    return function(...)
      _M.called[name] = true
      return checked(name, call(...))
    end
  end,
})

return _M
