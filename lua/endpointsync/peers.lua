-- Lists of peers as the sidecar writes them: "192.0.2.1:80 [2001:db8::1]:80".
local ffi = require("ffi")

ffi.cdef([[int endpointsync_inet_pton(int family, const char *text, void *out) asm("inet_pton");]])

local AF_INET6 = 10
local BRACKET, SPACE = ("[ "):byte(1, 2)
local bytes = ffi.new("uint8_t[16]")

local _M = {}

local function join(address, port)
  return (address:find(":", 1, true) and "[" .. address .. "]" or address) .. ":" .. port
end

local function next_item(list, from)
  while list:byte(from) == SPACE do
    from = from + 1
  end
  if from <= #list then
    local space = list:find(" ", from, true) or #list + 1
    return space + 1, list:sub(from, space - 1)
  end
end

-- Iterates over a list. LuaJIT compiles this, but not gmatch.
function _M.each(list)
  return next_item, list, 1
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
  address, port = peer:match("^%[([%x.]*:[%x:.]+)%]:(%d+)$")
  -- The prefix ::/8 holds the loopback, unspecified and IPv4-mapped addresses.
  return address and ffi.C.endpointsync_inet_pton(AF_INET6, address, bytes) == 1
    and bytes[0] ~= 0 and not (bytes[0] == 0xfe and bytes[1] >= 0x80 and bytes[1] < 0xc0)
    and tonumber(port)
end

-- The number of peers, or nil if one of them is not a pod's address and port.
function _M.check(list)
  local count = 0
  for _, peer in _M.each(list) do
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
  for _, peer in _M.each(list) do
    local colon = peer:find(":", peer:find("]", 1, true) or 1, true)
    local address, port = _M.bare(peer:sub(1, colon - 1)), peer:sub(colon + 1)
    endpoints[#endpoints + 1] = { address = address, port = port }
  end
  return endpoints
end

-- Whether a list of addresses, without ports, has only those of pods.
function _M.check_addresses(list)
  for _, address in _M.each(list) do
    if not port_of_pod(join(address, 1)) then
      return false
    end
  end
  return true
end

function _M.set(list)
  local set = {}
  for _, item in _M.each(list) do
    set[item] = true
  end
  return set
end

-- Without the brackets that the host puts around an IPv6 address, in its own tables.
function _M.bare(address)
  return address:byte() == BRACKET and address:sub(2, -2) or address
end

local function name_of(endpoint)
  return join(_M.bare(endpoint.address), endpoint.port)
end

-- The endpoints as a set of peers.
function _M.names(endpoints)
  local names = {}
  for _, endpoint in ipairs(endpoints) do
    names[name_of(endpoint)] = true
  end
  return names
end

-- Those of `endpoints` that are in `others` too, and the rest.
function _M.divide(endpoints, others)
  local names, common, rest = _M.names(others), {}, {}
  for _, endpoint in ipairs(endpoints) do
    local part = names[name_of(endpoint)] and common or rest
    part[#part + 1] = endpoint
  end
  return common, rest
end

return _M
