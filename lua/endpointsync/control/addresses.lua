-- Checks that a list from the sidecar has only addresses that a pod can have, so that no list can
-- make nginx proxy to the node itself. A list is one string with spaces between its items, and a
-- *peer* is "address:port". peers.py makes the same check in the sidecar.
local ffi = require("ffi")
local peers = require("cjson.endpointsync.pick.peers")

ffi.cdef([[int endpointsync_inet_pton(int family, const char *text, void *out) asm("inet_pton");]])

local AF_INET6 = 10
local bytes = ffi.new("uint8_t[16]")

local _M = {}

-- Returns the peer's port, or a false value if its address is malformed, loopback, unspecified or
-- link-local.
local function port_of_pod(peer)
  local a, b, c, d, port = peer:match("^(%d%d?%d?)%.(%d%d?%d?)%.(%d%d?%d?)%.(%d%d?%d?):(%d+)$")
  if a then
    a, b = tonumber(a), tonumber(b)
    return math.max(a, b, tonumber(c), tonumber(d)) <= 255
      and a ~= 0 and a ~= 127 and not (a == 169 and b == 254) and tonumber(port)
  end
  local address
  address, port = peer:match("^%[([%x.]*:[%x:.]+)%]:(%d+)$")
  -- The prefix ::/8 holds the loopback, unspecified and IPv4-mapped addresses.
  return address and ffi.C.endpointsync_inet_pton(AF_INET6, address, bytes) == 1
    and bytes[0] ~= 0 and not (bytes[0] == 0xfe and bytes[1] >= 0x80 and bytes[1] < 0xc0)
    and tonumber(port)
end

-- Returns the number of peers, or nil if one of them is not a pod's address and port.
function _M.count_peers(list)
  local count = 0
  for _, peer in peers.each(list) do
    local port = port_of_pod(peer)
    if not (port and port >= 1 and port <= 65535) then
      return nil
    end
    count = count + 1
  end
  return count
end

-- Makes the same check for a list of addresses without ports, and returns true or false.
function _M.are_pods(list)
  for _, address in peers.each(list) do
    if not port_of_pod(peers.join(address, 1)) then
      return false
    end
  end
  return true
end

return _M
