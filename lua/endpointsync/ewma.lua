-- The host's EWMA scores only a request's last try. So a pod that fails at once keeps the best
-- score, and wins whenever it is one of the two that are drawn: twice its share of first tries.
--
-- A pod that has failed is passed over in three of four wins, until it is given a request again.
local ring = require("cjson.endpointsync.ring")
local sticky = require("cjson.endpointsync.sticky")

local ONE_IN = 4

local _M = {}

local function balance(self)
  local pick, failed = getmetatable(self).balance, self.endpointsync_failed
  local peer = pick(self)
  if failed[peer] and math.random(ONE_IN) > 1 then
    peer = pick(self) -- within a request, the host picks no peer twice
  end
  failed[peer] = nil
  if next(failed) == nil then
    self.balance = nil
  end
  return peer
end

function _M.applies(definition)
  return definition["load-balance"] == "ewma"
    and not (sticky.applies(definition) or ring.applies(definition))
end

-- It lasts until record.lua next builds the balancer.
function _M.note_failure(balancer, peer)
  if balancer.balance ~= balance then
    balancer.balance = balance
    balancer.endpointsync_failed = {}
  end
  balancer.endpointsync_failed[peer] = true
end

return _M
