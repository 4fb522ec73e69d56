-- Matches a request against the changes of Ingresses and ConfigMaps that this worker has yet to
-- load. A change *covers* the requests that nginx may treat differently once it has loaded it, and
-- those must be kept from pods that are newer than the change. This file reads only its arguments.
--
-- The sidecar describes each change (covers.py) by its resource version, `since`, and by any of:
--   everything  it covers all requests
--   ingresses   the requests that nginx serves through these Ingresses
--   paths       the requests that these paths of an Ingress can match, each as {server name, the
--               text with which the path starts, the length of the whole path}
--   aliases     the requests for these hosts, while they have no server of their own
--   plain_http  the requests without TLS to these servers
--   backends    the requests for these canary, TCP or UDP backends
--
-- The changes are added to an *index*, so that a request costs a few lookups however many there
-- are. The answer is a *cutoff*: the version of the oldest change that covers the request, or NONE.
local NONE = math.huge
local DOT = ("."):byte()
local ANY_NAME = "*" -- stands for any host, in place of an alias that is a pattern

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
    -- `backends` is by the backend's name. `primaries` covers the backends from which a changed
    -- canary takes requests, and is by that canary's name.
    backends = {}, primaries = {},
    ingresses = false, -- by namespace and name
    servers = false, -- by name; each has its `oldest` change, `plain_http` and `paths`
    names = {}, has_wildcards = false, -- hosts and aliases that may get another server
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
    local server = server_of(index, path[1], since)
    table.insert(child(server, "paths"), { path[2], path[3], since })
    server.tree = nil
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

-- Returns a trie of a server's changed paths, with a level for each byte. At the node where the
-- start of a path ends, `ends` has that path's length and its change's version. The trie is built
-- on first use, so only servers with traffic get one.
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

-- Lowers `cutoff` to the oldest change whose path matches the request's. In nginx the longer
-- location wins, so a changed path counts only if it is at least as long as the location that now
-- serves the request (`length`). The ingress controller may add a slash to a location, so a path
-- that is one byte shorter counts too.
local function by_path(node, path, from, length, cutoff)
  for at = from, #path + 1 do
    local ends = node.ends
    for i = 1, ends and #ends or 0 do
      if ends[i].since < cutoff and ends[i].length + 1 >= length then
        cutoff = ends[i].since
      end
    end
    local byte = path:byte(at)
    if node[DOT] and byte and byte ~= DOT then -- in a regular expression, a dot matches any byte
      cutoff = by_path(node[DOT], path, at + 1, length, cutoff)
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

-- Matches the changes of the server that has the request. nginx has chosen the location by $uri,
-- unless a rewrite has replaced $uri since. So for an internal request the path that the client has
-- sent counts too, decoded as nginx does it. If that has "." or ".." segments, any change counts.
local function on_own_server(server, var, is_internal, cutoff)
  if server.plain_http and var.scheme ~= "https" then
    cutoff = math.min(cutoff, server.plain_http)
  end
  -- Both are read before the loop, after which LuaJIT would interpret these calls into C.
  local length, internal = #(var.location_path or ""), is_internal()
  cutoff = by_path(tree_of(server), var.uri:lower(), 1, length, cutoff)
  if not internal then
    return cutoff
  end
  local sent = var.request_uri:match("^[^?#]*"):gsub("%%(%x%x)", from_hex):gsub("//+", "/")
  if (sent .. "/"):find("/%.%.?/") then
    return math.min(cutoff, server.oldest)
  end
  return by_path(server.tree, sent:lower(), 1, length, cutoff)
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

-- Returns the host of an Ingress's rule, given nginx's $server_name. The controller turns a
-- wildcard host into a regular expression, and this turns it back.
local hosts_of_patterns = {}
local function rule_host(server_name)
  if server_name:sub(-1) ~= "$" then
    return server_name
  elseif not hosts_of_patterns[server_name] then
    hosts_of_patterns[server_name] = "*" .. server_name:match("([^)]*)%$$"):gsub("\\", "")
  end
  return hosts_of_patterns[server_name]
end

-- Returns the request's cutoff. `backend` has its `name`, that of its `canary` or false, and
-- whether it `is_keyed`, that is sticky or hashed. `var` has nginx's variables, and is false for
-- TCP and UDP. The function `is_internal` tells whether nginx has rewritten or redirected the
-- request.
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
  -- On a sticky or hashed backend, a change covers all paths of its server. Otherwise a session
  -- could have one pod for the covered paths and another for the rest.
  if server and backend.is_keyed then
    cutoff = math.min(cutoff, server.oldest)
  elseif server then
    cutoff = on_own_server(server, var, is_internal, cutoff)
  end
  return host == name and cutoff or on_future_servers(index, host, name, cutoff)
end

return _M
