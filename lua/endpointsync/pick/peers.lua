-- Converts between the forms of a list of peers. A *peer* is a pod's address and port as one
-- string, such as "192.0.2.1:80" or "[2001:db8::1]:80". The sidecar writes a list as one string
-- with spaces, and the ingress controller as an array of endpoints, each with an `address` and a
-- `port`.
local BRACKET, SPACE = ("[ "):byte(1, 2)

local _M = {}

-- Strips the brackets from an IPv6 address. ingress-nginx's Lua adds them to endpoints in place.
local function bare(address)
  return address:byte() == BRACKET and address:sub(2, -2) or address
end

function _M.join(address, port)
  return (address:find(":", 1, true) and "[" .. address .. "]" or address) .. ":" .. port
end

-- Returns a peer's address and its port.
function _M.split(peer)
  local colon = peer:find(":", peer:find("]", 1, true) or 1, true)
  return bare(peer:sub(1, colon - 1)), peer:sub(colon + 1)
end

local function next_item(text, from)
  while text:byte(from) == SPACE do
    from = from + 1
  end
  if from <= #text then
    local space = text:find(" ", from, true) or #text + 1
    return space + 1, text:sub(from, space - 1)
  end
end

-- Iterates over the words of a string. LuaJIT can compile this loop, but not one over gmatch.
function _M.each(text)
  return next_item, text, 1
end

-- Returns the words of a string as an array. nil gives an empty array.
function _M.list(text)
  local list = {}
  for _, item in _M.each(text or "") do
    list[#list + 1] = item
  end
  return list
end

function _M.set(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

-- Returns the peers of one of the controller's backends, or of any table with `endpoints`.
function _M.of(controller_backend)
  local list = {}
  for i, endpoint in ipairs(controller_backend.endpoints or {}) do
    list[i] = _M.join(bare(endpoint.address), endpoint.port)
  end
  return list
end

-- Turns an array of peers into the controller's form.
function _M.endpoints(list)
  local endpoints = {}
  for i, peer in ipairs(list) do
    local address, port = _M.split(peer)
    endpoints[i] = { address = address, port = port }
  end
  return endpoints
end

return _M
