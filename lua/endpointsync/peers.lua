-- Lists of peers as the sidecar writes them: "192.0.2.1:80 [2001:db8::1]:80".
local ffi = require("ffi")

ffi.cdef([[int endpointsync_inet_pton(int family, const char *text, void *out) asm("inet_pton");]])

local AF_INET6 = 10
local bytes = ffi.new("uint8_t[16]")

local _M = {}

local function split(peer)
  local address, port = peer:match("^([%d.]+):(%d+)$")
  if address then
    return address, port
  end
  return peer:match("^%[([%x.]*:[%x:.]+)%]:(%d+)$")
end

-- The port, unless the address is no pod's. Loopback, unspecified and link-local addresses would
-- reach the node itself.
local function port_of_pod(peer)
  local a, b, c, d, port = peer:match("^(%d%d?%d?)%.(%d%d?%d?)%.(%d%d?%d?)%.(%d%d?%d?):(%d+)$")
  if a then
    a, b = tonumber(a), tonumber(b)
    return math.max(a, b, tonumber(c), tonumber(d)) <= 255
      and a ~= 0 and a ~= 127 and not (a == 169 and b == 254) and tonumber(port)
  end
  local address
  address, port = split(peer)
  -- The prefix ::/8 holds the loopback, unspecified and IPv4-mapped addresses.
  return address and ffi.C.endpointsync_inet_pton(AF_INET6, address, bytes) == 1
    and bytes[0] ~= 0 and not (bytes[0] == 0xfe and bytes[1] >= 0x80 and bytes[1] < 0xc0)
    and tonumber(port)
end

-- The number of peers, or nil if one of them is not a pod's address and port.
function _M.check(list)
  local count = 0
  for peer in list:gmatch("[^ ]+") do
    local port = port_of_pod(peer)
    if not (port and port >= 1 and port <= 65535) then
      return nil
    end
    count = count + 1
  end
  return count
end

-- A checked list in the controller's form.
function _M.endpoints(list)
  local endpoints = {}
  for peer in list:gmatch("[^ ]+") do
    local address, port = split(peer)
    endpoints[#endpoints + 1] = { address = address, port = port }
  end
  return endpoints
end

-- Whether `theirs` has an endpoint that `ours` lacks.
function _M.has_extra(theirs, ours)
  local known = {}
  for _, endpoint in ipairs(ours) do
    known[endpoint.address .. " " .. endpoint.port] = true
  end
  for _, endpoint in ipairs(theirs) do
    if not known[endpoint.address .. " " .. endpoint.port] then
      return true
    end
  end
  return false
end

return _M
