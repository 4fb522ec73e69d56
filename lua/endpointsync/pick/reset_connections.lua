-- Frees the requests that wait on a dead pod, as after its node is lost. Such a pod sends no reset,
-- so they would wait for nginx's time-outs. When the sidecar ejects a pod that does not answer, it
-- names the pod to nginx, and each worker resets its own connections to it. nginx sees those fail,
-- and its own rules decide on a retry.
--
-- A worker finds the sockets by going through its file descriptors, and touches only those to that
-- address and port:
--  * One that is still connecting is reset at once.
--  * An established one is reset only if the pod's kernel does not answer ours, after two
--    retransmissions or a keep-alive probe. So a pod that is alive finishes its requests.
--
-- We reset a connection because nginx sees that as an error. After a shutdown(), it could take a
-- truncated body for a whole one.
local clock = require("cjson.endpointsync.shared.clock")
local ffi = require("ffi")
local memory = require("cjson.endpointsync.shared.memory")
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
-- The level, name and value of SO_KEEPALIVE, TCP_KEEPCNT, TCP_KEEPINTVL and TCP_KEEPIDLE. They make
-- the kernel send one probe as soon as it can, and wait a second for the answer.
local KEEP_ALIVE = { { SOCKET, 9, 1 }, { TCP, 6, 1 }, { TCP, 5, 1 }, { TCP, 4, 1 } }
local WATCH_MS = 2000 -- after this time, a socket gets its own options back
-- The search ends after this many descriptors in a row that are not connected sockets. The kernel
-- gives out the lowest free descriptor, so a later one is unlikely.
local MOST_MISSES = 4096

local NOWHERE = ffi.new("uint8_t[16]") -- connecting to this AF_UNSPEC address resets a socket
local bytes, size = ffi.new("uint8_t[32]"), ffi.new("unsigned[1]")
local number = ffi.new("int[1]")

local watched = {} -- the sockets to dead pods, by descriptor
local seen -- how many pods had been announced when we last looked

local _M = {}

local function read(fd, level, name, into, length)
  size[0] = length
  return ffi.C.endpointsync_getsockopt(fd, level, name, into, size) == 0
end

-- Returns the port and the address of a socket's other end as raw bytes, or a false value.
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

-- Sets socket options, and returns their earlier values in the same form.
local function set_options(fd, options)
  local before = {}
  for i, option in ipairs(options) do
    read(fd, option[1], option[2], number, 4)
    before[i], number[0] = { option[1], option[2], number[0] }, option[3]
    ffi.C.endpointsync_setsockopt(fd, option[1], option[2], number, 4)
  end
  return before
end

local function find(dead_pods)
  local fd, misses = 0, 0
  while misses < MOST_MISSES do
    local pod = other_end(fd)
    if dead_pods[pod] and not (watched[fd] and watched[fd].pod == pod) then
      watched[fd] = { pod = pod, ends_at = clock.ms() + WATCH_MS }
    end
    fd, misses = fd + 1, pod and 0 or misses + 1
  end
end

-- Resets the socket if its pod is dead, or else has the kernel probe it. Returns whether to go on
-- watching it.
local function check_socket(fd, socket)
  if other_end(fd) ~= socket.pod or not read(fd, TCP, TCP_INFO, bytes, 8) then
    return false
  end
  local state, retransmissions = bytes[0], bytes[2]
  if state == CONNECTING or state == ESTABLISHED and retransmissions >= RETRANSMISSIONS then
    ffi.C.endpointsync_disconnect(fd, NOWHERE, ffi.sizeof(NOWHERE))
    return false
  end
  socket.own_options = socket.own_options or set_options(fd, KEEP_ALIVE)
  if clock.ms() < socket.ends_at and not ngx.worker.exiting() then
    return true
  end
  set_options(fd, socket.own_options)
  return false
end

-- Publishes a dead pod to all workers. The sidecar gives its port and address in hex. Returns false
-- if the text is malformed.
function _M.announce(hex)
  if (#hex ~= 12 and #hex ~= 36) or hex:find("%X") then
    return false
  end
  store.add_dead_pod((hex:gsub("..", function(pair) return string.char(tonumber(pair, 16)) end)))
  return true
end

-- Looks for newly announced pods, and checks the watched sockets. Call it several times a second.
function _M.follow()
  if seen ~= memory.dead_pods() then
    local last = memory.dead_pods()
    local dead_pods = store.dead_pods((seen or last) + 1, last)
    seen = last
    if next(dead_pods) then
      find(dead_pods)
    end
  end
  for fd, socket in pairs(watched) do
    watched[fd] = check_socket(fd, socket) and socket or nil
  end
end

return _M
