-- The host's ways to balance, narrowed to the pods that `accepts(request, backend, peer, key)`.
-- The host offers only one pick, so this knows how its rings and sticky balancers are built. It
-- changes none of them. Accepting can start a pod's trial, so the first accepted pod is the pick.
local peers = require("cjson.endpointsync.pick.peers")

local MOST_RING_STEPS = 2000
local SESSION_DRAWS = 50 -- the balanced mode draws at random and gives up after a few misses
local ONE_IN = 4

local _M = {}

-- In a random order. From a random start in the list's own, the pod after a run of refused ones
-- would get all their requests.
local function any(members, accepts, request, backend, key)
  local moved = {}
  for left = #members, 1, -1 do
    local place = math.random(left)
    local peer = moved[place] or members[place]
    if accepts(request, backend, peer, key) then
      return peer
    end
    moved[place] = moved[left] or members[left]
  end
end

-- With subsets, a node of the ring stands for several peers, and any of them will do.
local function at_node(balancer, node, accepts, request, backend, key)
  if balancer.subsets then
    return any(peers.of({ endpoints = balancer.subsets[node] }), accepts, request, backend, key)
  end
  return accepts(request, backend, node, key) and node
end

local function on_ring(balancer, key, accepts, request, backend)
  local ring, seen = balancer.instance, nil
  local node, index = ring:find(key)
  for _ = 1, math.min(ring.npoints, MOST_RING_STEPS) do
    if not (seen and seen[node]) then
      local peer = at_node(balancer, node, accepts, request, backend, key)
      if peer then
        return peer
      end
      seen = seen or {}
      seen[node] = true
    end
    node, index = ring:next(index)
  end
end

local function hash_key(balancer)
  return require("util").generate_var_value(balancer.hash_by)
end

local function no_cookie() end

-- The host sets the cookie, if it is told that there is none and which pod it has drawn.
local function start_session(balancer, peer, key)
  local told = { get_cookie = no_cookie, pick_new_upstream = function() return peer, key end }
  return setmetatable(told, { __index = balancer }):balance()
end

local function new_session(balancer, members, accepts, request, backend)
  local view = backend.view
  local avoided, left = peers.set(members == view.ready and view.sessions or {}), #members
  for _ = 1, SESSION_DRAWS do
    if left == 0 then
      return nil
    end
    local peer, key = balancer:pick_new_upstream(avoided)
    if peer and accepts(request, backend, peer) then
      return start_session(balancer, peer, key)
    elseif peer then
      avoided[peer], left = true, left - 1
    end
  end
  return any(members, accepts, request, backend)
end

local PICKERS = {}

function PICKERS.plain(balancer, members, accepts, request, backend)
  local peer = not request.tried and balancer:balance()
  if peer and accepts(request, backend, peer) then
    return peer
  end
  return any(members, accepts, request, backend)
end

-- The host scores only a request's last try. So a pod that fails at once keeps the best score, and
-- would get twice its share. It loses three of four wins, until it is given a request again.
function PICKERS.ewma(balancer, members, accepts, request, backend)
  local peer = not request.tried and balancer:balance()
  if peer and backend.failed_at[peer] and math.random(ONE_IN) > 1 then
    peer = balancer:balance() -- within a request, the host picks no peer twice
  end
  if peer and accepts(request, backend, peer) then
    return peer
  end
  return any(members, accepts, request, backend)
end

function PICKERS.least_busy(_, members, accepts, request, backend)
  if #members > 1 then
    local place = math.random(#members)
    local one = members[place]
    local other = members[(place + math.random(#members - 1) - 1) % #members + 1]
    local count = request.ask.in_flight(backend, one)
    if count > 0 and request.ask.in_flight(backend, other) < count then
      one, other = other, one
    end
    if accepts(request, backend, one) then
      return one
    elseif accepts(request, backend, other) then
      return other
    end
  end
  return any(members, accepts, request, backend)
end

function PICKERS.hash(balancer, members, accepts, request, backend)
  local peer = on_ring(balancer, hash_key(balancer), accepts, request, backend)
  return peer or any(members, accepts, request, backend), true
end

PICKERS.subsets = PICKERS.hash

function PICKERS.sticky(balancer, members, accepts, request, backend)
  local key = balancer:get_cookie()
  local home = key and balancer.instance:find(key)
  if home and backend.view.early[home] and balancer.instance.npoints then
    -- In the balanced mode an early pod has taken the cookie from the next pod on the ring.
    return on_ring(balancer, key, accepts, request, backend), true
  elseif home and accepts(request, backend, home, true) then
    return home, true
  end
  return new_session(balancer, members, accepts, request, backend)
end

-- Returns a peer, and whether the request's hash key or cookie has led to it.
function _M.pick(balancer, members, accepts, request, backend)
  return PICKERS[backend.view.kind](balancer, members, accepts, request, backend)
end

-- Whether the host's own pick for this request goes by a hash key or a cookie.
function _M.has_key(balancer, kind)
  return kind == "hash" or kind == "subsets" or kind == "sticky" and balancer:get_cookie() ~= nil
end

-- The pod to which the host's own balancer leads this request's hash key or cookie.
function _M.home(balancer, kind)
  local key = kind == "sticky" and balancer:get_cookie() or kind == "hash" and hash_key(balancer)
  return key and (balancer.instance:find(key))
end

function _M.in_own_subset(balancer, accepts, request, backend)
  return at_node(balancer, (balancer.instance:find(hash_key(balancer))), accepts, request, backend)
end

return _M
