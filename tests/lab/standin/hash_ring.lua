-- Stand-in for ingress-nginx's hash ring. `find` and `next` give a node and its place.
local POINTS = 20 -- for each node

local Ring = {}
Ring.__index = Ring

function Ring:next(place)
  place = place % self.npoints + 1
  return self.points[place].node, place
end

function Ring:find(key)
  local digest, before = ngx.md5(key), 0
  while before < self.npoints and self.points[before + 1].digest < digest do
    before = before + 1
  end
  return self:next(before)
end

return function(nodes)
  local points = {}
  for _, node in ipairs(nodes) do
    for i = 1, POINTS do
      table.insert(points, { node = node, digest = ngx.md5(node .. " " .. i) })
    end
  end
  table.sort(points, function(one, other) return one.digest < other.digest end)
  return setmetatable({ points = points, npoints = #points }, Ring)
end
