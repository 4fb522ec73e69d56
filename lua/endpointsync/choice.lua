-- From an entry and the controller's definition to the endpoints that a backend may use.
local identity = require("cjson.endpointsync.identity")
local peers = require("cjson.endpointsync.peers")

local NONE = {}

local _M = {}

-- Whether the entry is about the Service that this definition stands for.
function _M.confirms(entry, definition)
  local wanted = identity.of(definition)
  for _, confirmed in ipairs(entry.identities) do
    if confirmed == wanted then
      return true
    end
  end
  return false
end

-- The entry's ready pods, less those that are ejected unless that leaves none. If this worker has
-- other canary rules than those under which they have entered, as it does for up to a second around
-- a post, only the pods that came with its own rules.
function _M.ready(entry, definition)
  local ready = peers.endpoints(entry.peers)
  if entry.canary and definition.noServer and entry.canary ~= identity.canary_rules(definition) then
    ready = peers.divide(ready, definition.endpoints or NONE)
  end
  if entry.ejected then
    local _, alive = peers.divide(ready, peers.endpoints(entry.ejected))
    return #alive > 0 and alive or ready
  end
  return ready
end

-- The terminating pods that the controller still lists.
function _M.last_resort(entry, definition)
  local found = {}
  if entry.last_resort then
    local allowed = peers.set(entry.last_resort)
    for _, endpoint in ipairs(definition.endpoints or NONE) do
      if allowed[peers.bare(endpoint.address)] then
        found[#found + 1] = endpoint
      end
    end
  end
  return found
end

-- The terminating peers that a try may go to, as a set, or nil.
function _M.leftovers(entry, definition)
  if entry.draining == "" and not entry.last_resort then
    return nil
  end
  local found = peers.names(_M.last_resort(entry, definition))
  for peer in pairs(peers.set(entry.draining)) do
    found[peer] = true
  end
  for _, peer in peers.each(entry.peers) do
    found[peer] = nil -- a blind sidecar makes every pod a last resort
  end
  return next(found) and found
end

return _M
