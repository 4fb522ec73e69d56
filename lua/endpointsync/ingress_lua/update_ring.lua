-- Updates a consistent-hash ring in place when a backend's pods change. ingress-nginx's own Lua
-- computes and sorts the whole ring again when one pod has changed, which blocks a worker for tens
-- of milliseconds at 1,000 pods. This file makes the same ring from the last one: it drops the
-- points of the nodes that have gone, and merges in those of the new ones.
--
-- The ring is a resty.chash object. It has `npoints` sorted points in the array `points`, which has
-- room for `size`. A point's `id` is the index of its node in `ids`. The library still computes the
-- points of the new nodes.
local ffi = require("ffi")

local FROM_NODES = 64 -- a smaller ring is left to the library
local HEADROOM = 1.25 -- a grown array has room for a rollout's default surge of 25%

local _M = {}

-- Renumbers the points by `new_place`, and drops those whose node has 0 there. Returns how many are
-- left.
local function compact(points, count, new_place)
  local kept = 0
  for i = 0, count - 1 do
    local place = new_place[points[i].id]
    points[kept].hash, points[kept].id = points[i].hash, place
    kept = kept + math.min(place, 1)
  end
  return kept
end

-- Merges the sorted points of `added` into `points`. It fills the array from its end, so that it
-- needs no second array.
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

-- Runs `build`, in which ingress-nginx syncs this balancer, with our `reinit` in place of the
-- library's. If `build` raises, the ring may be half updated, and the caller must discard it.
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
