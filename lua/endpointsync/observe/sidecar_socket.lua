-- Sends the sidecar a worker's reports of pods that may be dead, as datagrams to a Unix socket in
-- the shared volume. The sidecar listens only while the ejection of dead pods is on. This file
-- calls the C library, because nginx's own sockets would log an error each time that nobody
-- listens.
local ffi = require("ffi")
local files = require("cjson.endpointsync.shared.files")

ffi.cdef([[
typedef struct { unsigned short family; char path[108]; } endpointsync_address;
int endpointsync_socket(int family, int type, int protocol) asm("socket");
int endpointsync_connect(int fd, const endpointsync_address *to, unsigned size) asm("connect");
long endpointsync_send(int fd, const char *data, size_t size, int flags) asm("send");
]])

local AF_UNIX, SOCK_DGRAM, MSG_DONTWAIT = 1, 2, 0x40
local PATH = files.path("suspects-" .. ngx.config.subsystem)
local address = ffi.new("endpointsync_address", AF_UNIX, PATH:sub(1, 107))
local descriptor = -1

local _M = {}

-- Returns whether a sidecar listens. This sends nothing. Calling it again finds the new socket of a
-- sidecar that has restarted.
function _M.connect()
  if descriptor < 0 then
    descriptor = ffi.C.endpointsync_socket(AF_UNIX, SOCK_DGRAM, 0)
  end
  return ffi.C.endpointsync_connect(descriptor, address, ffi.sizeof(address)) == 0
end

-- Returns whether the kernel has queued the text. It never blocks the worker.
function _M.send(text)
  return ffi.C.endpointsync_send(descriptor, text, #text, MSG_DONTWAIT) >= 0
end

return _M
