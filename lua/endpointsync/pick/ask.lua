-- Answers the questions that choose.lua cannot answer from a view: those about the host's
-- balancers, the present request and the other requests. choose.lua describes each.
local backends = require("cjson.endpointsync.pick.backends")
local clock = require("cjson.endpointsync.shared.clock")
local flight = require("cjson.endpointsync.pick.flight")
local host = require("cjson.endpointsync.host.balancer")
local pickers = require("cjson.endpointsync.host.pickers")
local posts = require("cjson.endpointsync.host.posts")
local trial = require("cjson.endpointsync.pick.trial")

local LATELY_MS = 500

local _M = {
  admit = trial.admit, has_passed = trial.has_passed, is_closing = trial.is_closing,
  in_flight = flight.count,
}

function _M.pick(request, backend, group, accepts)
  local balancer = backends.balancer(backend, group)
  if balancer then
    return pickers.pick(balancer, backend.view[group], accepts, request, backend)
  end
end

function _M.subset_mate(request, backend, accepts)
  local balancer = backend.view.kind == "subsets" and backends.any_balancer(backend)
  return balancer and pickers.in_own_subset(balancer, accepts, request, backend)
end

function _M.failed_lately(backend, peer)
  return clock.ms() - (backend.failed_at[peer] or -LATELY_MS) < LATELY_MS
end

-- A hash key or a cookie goes only to the pod that stock has for it. If that pod left our list
-- before the pod on trial was born, the key has moved on already and must not move back.
local function stand_in_for_key(backend, on_trial)
  posts.catch_up(backend.name)
  local stock = host.stock(backend.name)
  local home = stock and pickers.home(stock, backend.view.kind)
  for _, peer in ipairs(backends.stand_ins(backend, on_trial)) do
    if peer == home then
      return peer
    end
  end
end

-- The terminating pods take turns, and each gets at most the share of all requests that stock
-- gives it. Random picks would come in bursts, which a pod with few threads cannot take.
local function next_stand_in(backend)
  local stand_ins, view, on_trial = backends.stand_ins(backend), backend.view, 0
  if #stand_ins == 0 then
    return nil
  end
  for peer in pairs(backend.unproven) do
    on_trial = on_trial + (view.is_ready[peer] and 1 or 0)
  end
  local share_in_stock = #stand_ins / #backend.definition.endpoints
  local share_on_trial = on_trial / #view.ready
  local before = backend.turn or math.random() * #stand_ins
  backend.turn = before + math.min(share_in_stock / share_on_trial, 1)
  local turn = math.floor(backend.turn)
  return turn > before and stand_ins[turn % #stand_ins + 1] or nil
end

-- A new session gets no stand-in. Our ring lacks those pods, so its next request would move.
function _M.stand_in(backend, on_trial, keyed)
  if keyed then
    return stand_in_for_key(backend, on_trial)
  end
  return backend.view.kind ~= "sticky" and next_stand_in(backend) or nil
end

return _M
