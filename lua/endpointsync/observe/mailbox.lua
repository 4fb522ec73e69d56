-- Datagrams to the sidecar, through a socket in the shared volume. It listens only while ejection
-- is on. nginx's own sockets would log an error each time that it does not.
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

-- Whether a sidecar listens. This sends nothing, and finds a new sidecar's socket.
function _M.connect()
  if descriptor < 0 then
    descriptor = ffi.C.endpointsync_socket(AF_UNIX, SOCK_DGRAM, 0)
  end
  return ffi.C.endpointsync_connect(descriptor, address, ffi.sizeof(address)) == 0
end

-- Never waits. Returns whether the text has been queued.
function _M.send(text)
  return ffi.C.endpointsync_send(descriptor, text, #text, MSG_DONTWAIT) >= 0
end

return _M
