-- The host computes and sorts a whole hash ring when one pod has changed, which blocks a worker for
-- tens of milliseconds at 1,000 pods. This makes the same ring from the last one.
--
-- A ring has `npoints` sorted points in `points`, which has room for `size`. A point's `id` is the
-- place of its node in `ids`. The library still computes the points of the new nodes.
local ffi = require("ffi")

local FROM_NODES = 64
local HEADROOM = 1.25 -- a rollout's default surge

local _M = {}

-- Drops the points of each node that has no new place. Returns how many are left.
local function compact(points, count, new_place)
  local kept = 0
  for i = 0, count - 1 do
    local place = new_place[points[i].id]
    points[kept].hash, points[kept].id = points[i].hash, place
    kept = kept + math.min(place, 1)
  end
  return kept
end

-- From the top down, so that it needs no second array.
local function merge(points, count, added, first_place)
  local from = count - 1
  for i = added.npoints - 1, 0, -1 do
    local hash = added.points[i].hash
    while from >= 0 and points[from].hash > hash do
      points[from + i + 1] = points[from]
      from = from - 1
    end
    points[from + i + 1].hash, points[from + i + 1].id = hash, added.points[i].id + first_place
  end
end

local function make_room(ring, kept, needed)
  if ring.size < needed then
    local old, size = ring.points, math.ceil(needed * HEADROOM)
    ring.points, ring.size = ffi.new("chash_point_t[?]", size), size
    ffi.copy(ring.points, old, kept * ffi.sizeof("chash_point_t"))
  end
end

local function reinit(ring, nodes)
  local ids, new_place, newcomers = {}, ffi.new("int32_t[?]", #ring.ids + 1), {}
  for place, node in ipairs(ring.ids) do
    if nodes[node] == ring.nodes[node] then
      ids[#ids + 1] = node
      new_place[place] = #ids
    end
  end
  for node, weight in pairs(nodes) do
    newcomers[node] = weight ~= ring.nodes[node] and weight or nil
  end
  local count = compact(ring.points, ring.npoints, new_place)
  if next(newcomers) then
    local added = ring:new(newcomers)
    make_room(ring, count, count + added.npoints)
    merge(ring.points, count, added, #ids)
    count = count + added.npoints
    for _, node in ipairs(added.ids) do
      ids[#ids + 1] = node
    end
  end
  ring.ids, ring.nodes, ring.npoints = ids, nodes, count
end

local function is_large_ring(ring)
  return type(ring) == "table" and type(ring.points) == "cdata" and ring.size and ring.nodes
    and type(ring.ids) == "table" and #ring.ids >= FROM_NODES
end

-- Runs `build`, in which the host syncs this balancer. If that raises, discard it.
function _M.during(balancer, build)
  local ring = balancer and balancer.instance
  if not is_large_ring(ring) then
    return build()
  end
  ring.reinit = reinit
  build()
  ring.reinit = nil
end

return _M
