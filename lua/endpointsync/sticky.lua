-- Draining peers stay in a sticky balancer, so their cookies still find them, but are never chosen
-- for a new session.
local peers = require("cjson.endpointsync.peers")

local TRIES = 50 -- the balanced mode draws at random and gives up after a few misses

local _M = {}

function _M.applies(definition)
  local affinity = definition.sessionAffinityConfig
  return type(affinity) == "table" and affinity.name == "cookie"
end

-- `draining` is a list of endpoints, and empty to give the balancer its own choice back.
function _M.avoid(balancer, draining)
  balancer.pick_new_upstream = nil
  if #draining == 0 then
    return
  end
  local pick = assert(balancer.pick_new_upstream, "unknown host: it has no pick_new_upstream")
  local avoided = peers.names(draining)
  function balancer.pick_new_upstream(self, failed)
    for peer in pairs(avoided) do
      failed[peer] = true
    end
    for _ = 1, TRIES do
      local peer, key = pick(self, failed)
      if peer then
        return peer, key
      end
    end
    ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
  end
end

return _M
