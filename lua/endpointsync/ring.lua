-- Walks the hash ring of a backend with upstream-hash-by. The host offers only a key's first node,
-- so this knows how its two hashing balancers are built.
local sticky = require("cjson.endpointsync.sticky")

local _M = {}

function _M.applies(definition)
  local hashing = definition.upstreamHashByConfig
  return type(hashing) == "table" and hashing["upstream-hash-by"] ~= nil
    and not sticky.applies(definition)
end

-- With subsets, a node of the ring stands for several peers, and any of them will do.
local function wanted_in_subset(endpoints, is_wanted)
  local start = math.random(#endpoints)
  for step = 1, #endpoints do
    local endpoint = endpoints[(start + step) % #endpoints + 1]
    local peer = endpoint.address .. ":" .. endpoint.port
    if is_wanted(peer) then
      return peer
    end
  end
end

-- The first peer that is wanted, from this request's place on the ring.
function _M.first(balancer, is_wanted)
  local ring = balancer.instance
  local node, index = ring:find(require("util").generate_var_value(balancer.hash_by))
  for _ = 1, ring.npoints do
    local peer = balancer.subsets and wanted_in_subset(balancer.subsets[node], is_wanted)
    if peer or is_wanted(node) then
      return peer or node
    end
    node, index = ring:next(index)
  end
end

return _M
