-- Does a pending change cover this request? This file is pure. covers.py says what a change has.
--
-- The answer is a *cutoff*: the resource version of the oldest change that covers the request, or
-- NONE. It costs a few lookups, however many changes there are.
local NONE = math.huge
local DOT = ("."):byte()
local ANY_NAME = "*" -- stands for an alias that is a pattern

local _M = { NONE = NONE }

local function lower(parent, key, since)
  parent[key] = math.min(parent[key] or NONE, since)
end

local function child(parent, key)
  parent[key] = parent[key] or {}
  return parent[key]
end

function _M.new_index()
  return {
    everything = NONE,
    backends = {}, primaries = {}, -- the second is by the name of their canary
    ingresses = false, -- by namespace and name
    servers = false, -- by name: its `oldest` change, those of `plain_http`, and its `paths`
    names = {}, has_wildcards = false, -- the hosts and aliases that may get another server
  }
end

local function add_name(index, name, since)
  index.servers = index.servers or {}
  index.has_wildcards = index.has_wildcards or name:sub(1, 1) == "*"
  lower(index.names, name, since)
end

local function server_of(index, name, since)
  add_name(index, name, since)
  local server = child(index.servers, name)
  lower(server, "oldest", since)
  return server
end

-- Adds the requests that a change covers, apart from those for the backends that it names.
function _M.add(index, change, since)
  if change.everything then
    lower(index, "everything", since)
  end
  for _, key in ipairs(change.ingresses or {}) do
    local namespace, name = key:match("^([^/]*)/?(.*)$")
    index.ingresses = index.ingresses or {}
    lower(child(index.ingresses, namespace), name, since)
  end
  for _, name in ipairs(change.aliases or {}) do
    add_name(index, name, since)
  end
  for _, name in ipairs(change.plain_http or {}) do
    lower(server_of(index, name, since), "plain_http", since)
  end
  for _, path in ipairs(change.paths or {}) do
    table.insert(child(server_of(index, path[1], since), "paths"), { path[2], path[3], since })
  end
  for _, name in ipairs(change.is_canary_share and change.backends or {}) do
    lower(index.primaries, name, since)
  end
end

-- Adds the requests for the backends that a change names.
function _M.add_backends(index, change, since)
  for _, name in ipairs(change.backends or {}) do
    lower(index.backends, name, since)
  end
end

-- A tree of a server's paths, with a level for each byte. Where the start of a path ends, `ends`
-- has that path's length and its change's version. Only servers with traffic get one.
local function tree_of(server)
  if not server.tree then
    local tree = {}
    for _, path in ipairs(server.paths or {}) do
      local node, start = tree, path[1]
      for at = 1, #start do
        node = child(node, start:byte(at))
      end
      local ends = child(node, "ends")
      if not (ends[1] and ends[#ends].length >= path[2] and ends[#ends].since <= path[3]) then
        ends[#ends + 1] = { length = path[2], since = path[3] }
      end
    end
    server.tree = tree
  end
  return server.tree
end

-- In nginx the longer path wins. The controller may add a slash to one, so one byte less counts.
local function by_path(node, path, from, var, cutoff)
  for at = from, #path + 1 do
    local ends = node.ends
    for i = 1, ends and #ends or 0 do
      if ends[i].since < cutoff and ends[i].length + 1 >= #(var.location_path or "") then
        cutoff = ends[i].since
      end
    end
    local byte = path:byte(at)
    if node[DOT] and byte and byte ~= DOT then -- in a regular expression, a dot matches any byte
      cutoff = by_path(node[DOT], path, at + 1, var, cutoff)
    end
    node = byte and node[byte]
    if not node then
      break
    end
  end
  return cutoff
end

local function from_hex(digits)
  return string.char(tonumber(digits, 16))
end

-- $uri has chosen the location, unless a rewrite has replaced it since. So for an internal request
-- the path that the client has sent counts too, decoded as nginx does it.
local function on_own_server(server, var, is_internal, cutoff)
  if server.plain_http and var.scheme ~= "https" then
    cutoff = math.min(cutoff, server.plain_http)
  end
  cutoff = by_path(tree_of(server), var.uri:lower(), 1, var, cutoff)
  if not is_internal() then
    return cutoff
  end
  local sent = var.request_uri:match("^[^?#]*"):gsub("%%(%x%x)", from_hex):gsub("//+", "/")
  if (sent .. "/"):find("/%.%.?/") then
    return math.min(cutoff, server.oldest)
  end
  return by_path(server.tree, sent:lower(), 1, var, cutoff)
end

-- A wildcard, an alias or the catch-all serves this request. A new server for its host would take
-- it away, whichever paths that server has.
local function on_future_servers(index, host, own_name, cutoff)
  cutoff = math.min(cutoff, index.names[host] or NONE)
  local dot = index.has_wildcards and host:find(".", 1, true)
  while dot do
    local wildcard = "*" .. host:sub(dot)
    cutoff = math.min(cutoff, wildcard ~= own_name and index.names[wildcard] or NONE)
    dot = host:find(".", dot + 1, true)
  end
  return math.min(cutoff, index.names[ANY_NAME] or NONE)
end

-- The host of an Ingress's rule, from nginx's name for its server. A wildcard has become a pattern.
local hosts_of_patterns = {}
local function rule_host(server_name)
  if server_name:sub(-1) ~= "$" then
    return server_name
  elseif not hosts_of_patterns[server_name] then
    hosts_of_patterns[server_name] = "*" .. server_name:match("([^)]*)%$$"):gsub("\\", "")
  end
  return hosts_of_patterns[server_name]
end

-- `backend` has its `name`, that of its `canary` or false, and whether it `is_keyed`, that is
-- sticky or hashed. `var` has nginx's variables, and is false for TCP and UDP. `is_internal` tells
-- whether nginx has rewritten or redirected the request.
function _M.cutoff(index, backend, var, is_internal)
  local cutoff = math.min(index.everything, index.backends[backend.name] or NONE)
  cutoff = math.min(cutoff, index.primaries[backend.canary] or NONE)
  if not var then
    return cutoff
  end
  local ingresses = index.ingresses and index.ingresses[var.namespace]
  cutoff = math.min(cutoff, ingresses and ingresses[var.ingress_name] or NONE)
  if not index.servers then
    return cutoff
  end
  local name, host = rule_host(var.server_name), var.host
  local server = index.servers[name]
  if server and backend.is_keyed then -- or else a session would have a pod for each path
    cutoff = math.min(cutoff, server.oldest)
  elseif server then
    cutoff = on_own_server(server, var, is_internal, cutoff)
  end
  return host == name and cutoff or on_future_servers(index, host, name, cutoff)
end

return _M
