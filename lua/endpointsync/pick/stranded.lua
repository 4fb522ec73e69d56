-- Releases the tries that wait on a pod which has been ejected for its silence. nginx sees each of
-- them fail, and its own rules decide on a retry.
--
-- It touches only this worker's sockets to that address and port:
--  * one that is still connecting is reset at once;
--  * an established one is reset only if the pod's kernel does not answer ours: two retransmissions
--    or a keep-alive probe. So a pod that is there finishes its requests.
-- A reset is an error to nginx. After a shutdown, it could take a cut body for a whole one.
local clock = require("cjson.endpointsync.shared.clock")
local ffi = require("ffi")
local page = require("cjson.endpointsync.shared.page")
local store = require("cjson.endpointsync.shared.store")

ffi.cdef([[
int endpointsync_getsockopt(int fd, int level, int name, void *value, unsigned *size)
  asm("getsockopt");
int endpointsync_setsockopt(int fd, int level, int name, const void *value, unsigned size)
  asm("setsockopt");
int endpointsync_disconnect(int fd, const void *nowhere, unsigned size) asm("connect");
]])

local SOCKET, TCP, PEER_NAME, TCP_INFO = 1, 6, 28, 11
local AF_INET, AF_INET6 = 2, 10
local ESTABLISHED, CONNECTING = 1, 2
local RETRANSMISSIONS = 2
-- Each option's level, name and value: one probe now, and a second to answer it.
local PROBING = { { SOCKET, 9, 1 }, { TCP, 6, 1 }, { TCP, 5, 1 }, { TCP, 4, 1 } }
local WATCH_MS = 2000 -- after which a socket has its own options again
local MOST_MISSES = 4096 -- descriptors in a row with no other end; the lowest are given out first

local NOWHERE = ffi.new("uint8_t[16]")
local bytes, size = ffi.new("uint8_t[32]"), ffi.new("unsigned[1]")
local number = ffi.new("int[1]")

local watched = {} -- by descriptor
local seen -- how many pods had been lost when we last looked

local _M = {}

local function read(fd, level, name, into, length)
  size[0] = length
  return ffi.C.endpointsync_getsockopt(fd, level, name, into, size) == 0
end

-- The port and the address of the other end, as they are sent.
local function other_end(fd)
  if not read(fd, SOCKET, PEER_NAME, bytes, 16) then
    return nil
  end
  local family = ffi.cast("uint16_t *", bytes)[0]
  if family == AF_INET6 and read(fd, SOCKET, PEER_NAME, bytes, 28) then
    return ffi.string(bytes + 2, 2) .. ffi.string(bytes + 8, 16)
  end
  return family == AF_INET and ffi.string(bytes + 2, 6)
end

-- Returns the values that they have had.
local function set_options(fd, options)
  local before = {}
  for i, option in ipairs(options) do
    read(fd, option[1], option[2], number, 4)
    before[i], number[0] = { option[1], option[2], number[0] }, option[3]
    ffi.C.endpointsync_setsockopt(fd, option[1], option[2], number, 4)
  end
  return before
end

local function find(lost)
  local fd, misses = 0, 0
  while misses < MOST_MISSES do
    local pod = other_end(fd)
    if lost[pod] and not (watched[fd] and watched[fd].pod == pod) then
      watched[fd] = { pod = pod, ends_at = clock.ms() + WATCH_MS }
    end
    fd, misses = fd + 1, pod and 0 or misses + 1
  end
end

-- Returns whether to go on watching it.
local function examine(fd, socket)
  if other_end(fd) ~= socket.pod or not read(fd, TCP, TCP_INFO, bytes, 8) then
    return false
  end
  local state, retransmissions = bytes[0], bytes[2]
  if state == CONNECTING or state == ESTABLISHED and retransmissions >= RETRANSMISSIONS then
    ffi.C.endpointsync_disconnect(fd, NOWHERE, ffi.sizeof(NOWHERE))
    return false
  end
  socket.own_options = socket.own_options or set_options(fd, PROBING)
  if clock.ms() < socket.ends_at and not ngx.worker.exiting() then
    return true
  end
  set_options(fd, socket.own_options)
  return false
end

-- Takes the sidecar's message: the port and the address in hex. Returns whether it is that.
function _M.announce(hex)
  if (#hex ~= 12 and #hex ~= 36) or hex:find("%X") then
    return false
  end
  store.add_lost((hex:gsub("..", function(pair) return string.char(tonumber(pair, 16)) end)))
  return true
end

-- Call it several times a second.
function _M.follow()
  if seen ~= page.lost() then
    local last = page.lost()
    local lost = store.lost((seen or last) + 1, last)
    seen = last
    if next(lost) then
      find(lost)
    end
  end
  for fd, socket in pairs(watched) do
    watched[fd] = examine(fd, socket) and socket or nil
  end
end

return _M
