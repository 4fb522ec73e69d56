-- Picks a pod by each of the load-balancing methods of ingress-nginx's own Lua, but only among the
-- pods that the caller accepts. ingress-nginx's balancers offer just one pick and cannot skip a
-- pod. So this file knows how their hash rings and sticky sessions are built. It changes none of
-- them.
--
-- A *peer* is a pod's "address:port", and `members` are the balancer's peers. The caller passes
-- `accepts(request, backend, peer, key)`, where `key` is the request's hash key or cookie, or true
-- for a session that is on that pod already. A true answer may count the request against that pod's
-- limit, so the first pod that is accepted must be the pick.
local peers = require("cjson.endpointsync.pick.peers")

local MOST_RING_STEPS = 2000
local SESSION_DRAWS = 50 -- the "balanced" affinity mode draws a new session's pod at random
local ONE_IN = 4

local _M = {}

-- Returns any accepted member, trying them in a random order. If it walked the list from a random
-- start instead, the pod after a run of refused ones would get all their requests.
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

-- With upstream-hash-by-subset, a node of the ring stands for several peers, and any of them will
-- do.
local function at_node(balancer, node, accepts, request, backend, key)
  if balancer.subsets then
    return any(peers.of({ endpoints = balancer.subsets[node] }), accepts, request, backend, key)
  end
  return accepts(request, backend, node, key) and node
end

-- Walks the hash ring from the key's place to the first accepted peer.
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

-- Has ingress-nginx set the session cookie for a pod that we have chosen. It does so if it finds no
-- cookie and its own draw gives that pod, so we override those two methods for one call.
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

-- ingress-nginx's EWMA scores only the last attempt of a request. So a pod that fails at once keeps
-- the best score, and would get twice its share. After a failure, the pod therefore loses three of
-- four picks that it wins, until it is given a request again.
function PICKERS.ewma(balancer, members, accepts, request, backend)
  local peer = not request.tried and balancer:balance()
  if peer and backend.failed_at[peer] and math.random(ONE_IN) > 1 then
    peer = balancer:balance() -- within one request, ingress-nginx's EWMA picks no peer twice
  end
  if peer and accepts(request, backend, peer) then
    return peer
  end
  return any(members, accepts, request, backend)
end

-- Takes round robin's next pod, unless another that is drawn at random has fewer requests in
-- flight. So equally busy pods take turns, as in stock. Two random draws would give them bursts,
-- which a pod with a rate limit refuses.
function PICKERS.least_busy(balancer, members, accepts, request, backend)
  if #members > 1 then
    local one, other = balancer:balance(), members[math.random(#members - 1)]
    other = other == one and members[#members] or other
    local count = request.lookups.in_flight(backend, one)
    if count > 0 and request.lookups.in_flight(backend, other) < count then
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
    -- The cookie leads to a pod that the ingress controller does not list yet. In the "balanced"
    -- mode, that pod has taken the cookie over from the next pod on the ring, which is where the
    -- session goes if the new pod is not accepted.
    return on_ring(balancer, key, accepts, request, backend), true
  elseif home and accepts(request, backend, home, true) then
    return home, true
  end
  return new_session(balancer, members, accepts, request, backend)
end

-- Returns a peer or nil, and whether the request's hash key or cookie has led to it.
function _M.pick(balancer, members, accepts, request, backend)
  return PICKERS[backend.view.kind](balancer, members, accepts, request, backend)
end

-- Whether ingress-nginx's own pick for this request goes by a hash key or a cookie.
function _M.has_key(balancer, kind)
  return kind == "hash" or kind == "subsets" or kind == "sticky" and balancer:get_cookie() ~= nil
end

-- Returns the pod to which this balancer leads the request's hash key or cookie, if it has one.
function _M.home(balancer, kind)
  local key = kind == "sticky" and balancer:get_cookie() or kind == "hash" and hash_key(balancer)
  return key and (balancer.instance:find(key))
end

-- Returns an accepted peer from the subset to which the request's hash key leads.
function _M.in_own_subset(balancer, accepts, request, backend)
  return at_node(balancer, (balancer.instance:find(hash_key(balancer))), accepts, request, backend)
end

return _M
