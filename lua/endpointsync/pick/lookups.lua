-- Gives choose.lua, which decides where a request goes, all that it needs beyond a backend's lists
-- of pods: the picks of the load balancers, and what other requests have met. That keeps choose.lua
-- free of nginx's state.
--
-- A *peer* is a pod's "address:port". A pod that the ingress controller does not list yet is on
-- *trial* until it has answered once, and gets only a few requests at a time. A request that the
-- trial turns away may go to a *stand-in*: a terminating pod that still serves, and that *stock*
-- (ingress-nginx without endpointsync) would still use.
local backends = require("cjson.endpointsync.pick.backends")
local clock = require("cjson.endpointsync.shared.clock")
local in_flight = require("cjson.endpointsync.pick.in_flight")
local ingress_lua = require("cjson.endpointsync.ingress_lua.balancer")
local pickers = require("cjson.endpointsync.ingress_lua.pickers")
local posts = require("cjson.endpointsync.ingress_lua.posts")
local trial = require("cjson.endpointsync.pick.trial")

local LATELY_MS = 500

local _M = {
  admit = trial.admit, has_passed = trial.has_passed, is_closing = trial.is_closing,
  in_flight = in_flight.count,
}

-- Picks an accepted pod from one `group` of the backend, "ready" or "last_resort".
function _M.pick(request, backend, group, accepts)
  local balancer = backends.balancer(backend, group)
  if balancer then
    return pickers.pick(balancer, backend.view[group], accepts, request, backend)
  end
end

-- With upstream-hash-by-subset, returns an accepted pod from the subset of the request's key.
function _M.subset_mate(request, backend, accepts)
  local balancer = backend.view.kind == "subsets" and backends.any_balancer(backend)
  return balancer and pickers.in_own_subset(balancer, accepts, request, backend)
end

-- Whether a request of this worker has failed at this pod in the last half second.
function _M.failed_lately(backend, peer)
  return clock.ms() - (backend.failed_at[peer] or -LATELY_MS) < LATELY_MS
end

-- A request with a hash key or a cookie may go only to the pod that stock has for that key. If that
-- pod left our list before the pod on trial became ready, the key has moved to another pod already,
-- and must not move back.
local function stand_in_for_key(backend, early_pod)
  posts.catch_up(backend.name)
  local stock = ingress_lua.stock(backend.name)
  local home = stock and pickers.home(stock, backend.view.kind)
  for _, peer in ipairs(backends.stand_ins(backend, early_pod)) do
    if peer == home then
      return peer
    end
  end
end

-- Returns the next stand-in, or nil if this request gets none. The terminating pods take turns, and
-- each gets at most the share of all requests that stock gives it. Random picks would come in
-- bursts, which a pod with few threads cannot take.
local function next_stand_in(backend)
  local stand_ins, view, early_pod = backends.stand_ins(backend), backend.view, 0
  if #stand_ins == 0 then
    return nil
  end
  for peer in pairs(backend.on_trial) do
    early_pod = early_pod + (view.is_ready[peer] and 1 or 0)
  end
  local share_in_stock = #stand_ins / #backend.controller_backend.endpoints
  local share_on_trial = early_pod / #view.ready
  local before = backend.turn or math.random() * #stand_ins
  backend.turn = before + math.min(share_in_stock / share_on_trial, 1)
  local turn = math.floor(backend.turn)
  return turn > before and stand_ins[turn % #stand_ins + 1] or nil
end

-- Returns a stand-in for `early_pod`, which is on trial, or nil. `keyed` says that a hash key or a
-- cookie has led the request there. A new sticky session gets no stand-in: our hash ring lacks
-- those pods, so the session's next request would go to another pod.
function _M.stand_in(backend, early_pod, keyed)
  if keyed then
    return stand_in_for_key(backend, early_pod)
  end
  return backend.view.kind ~= "sticky" and next_stand_in(backend) or nil
end

return _M
