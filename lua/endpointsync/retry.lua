-- Where a retry goes. The host would often send it back to the pod that has just failed. And stock
-- would not have tried a pod that the controller has yet to list, so one that fails must not cost
-- the request its other chances.
--
-- A retry takes a pod that it has not tried, from the first of these groups that has one:
--   settled      ready pods that the controller lists too
--   early        ready pods that only we list
--   last_resort  terminating pods that the controller still lists
-- Tries are few, so pods that have just failed another request come after all others, and the last
-- try is not spent on a third early pod. Within a group, a hash takes the next pod on its ring.
local cjson = require("cjson.safe")
local choice = require("cjson.endpointsync.choice")
local clock = require("cjson.endpointsync.clock")
local ewma = require("cjson.endpointsync.ewma")
local faults = require("cjson.endpointsync.faults")
local peers = require("cjson.endpointsync.peers")
local Record = require("cjson.endpointsync.record")
local ring = require("cjson.endpointsync.ring")
local sticky = require("cjson.endpointsync.sticky")
local upstream = require("ngx.balancer")

local LAST_TRY = 3 -- the host's default for proxy-next-upstream-tries
local LATELY_MS = 500
local ORDER = { "settled", "early", "last_resort" }
local ORDER_AT_LAST = { "settled", "last_resort", "early" }

local _M = { PRIMARY = "the primary" }

local function groups_of(record)
  local entry, definition = assert(cjson.decode(record.text)), record.definition
  local listed = peers.names(definition.endpoints or {})
  local groups = { settled = {}, early = {}, name_of = {} }
  for peer in pairs(peers.names(choice.ready(entry, definition))) do
    local name = listed[peer] and "settled" or "early"
    table.insert(groups[name], peer)
    groups.name_of[peer] = name
  end
  groups.last_resort = {}
  for peer in pairs(peers.names(choice.last_resort(entry, definition))) do
    table.insert(groups.last_resort, peer)
  end
  return groups
end

-- Any peer of the group that is not to be avoided.
local function other(group, avoided)
  local start = math.random(#group + 1)
  for step = 1, #group do
    local peer = group[(start + step) % #group + 1]
    if not avoided[peer] then
      return peer
    end
  end
end

local function pick(record, group, avoided)
  local groups = record.groups
  local peer = other(groups[group], avoided)
  if not (peer and groups.name_of[peer] and ring.applies(record.definition)) then
    return peer
  end
  return ring.first(record.balancer, function(candidate)
    return groups.name_of[candidate] == group and not avoided[candidate]
  end)
end

-- Notes this request's failures. Returns them as a set, and the peers that have failed any request
-- of this worker just now.
local function failures(record)
  local tried, lately, now = {}, {}, clock.ms()
  record.failed_at = record.failed_at or {}
  for peer in (ngx.var.upstream_addr or ""):gmatch("[^ ,]+:%d+") do
    tried[peer] = (tried[peer] or 0) + 1
    record.failed_at[peer] = now
    if record.groups.name_of[peer] and ewma.applies(record.definition) then
      ewma.note_failure(record.balancer, peer)
    end
  end
  for peer, at in pairs(record.failed_at) do
    if now - at < LATELY_MS then
      lately[peer] = true
    else
      record.failed_at[peer] = nil
    end
  end
  return tried, lately
end

local function choose(record, primary_serves)
  record.groups = record.groups or groups_of(record)
  local groups, try, only_early = record.groups, 1, true
  local tried, lately = failures(record)
  for peer, times in pairs(tried) do
    try = try + times
    only_early = only_early and groups.name_of[peer] == "early"
  end
  if not only_early and sticky.applies(record.definition)
    and (other(groups.settled, tried) or other(groups.early, tried)) then
    return nil -- whether a session moves is the annotation's business
  end
  local last_try = try >= LAST_TRY
  if only_early and record.definition.noServer and #groups.settled + #groups.last_resort == 0
    and (last_try or not other(groups.early, tried)) and primary_serves() then
    return _M.PRIMARY
  end
  local order = last_try and only_early and ORDER_AT_LAST or ORDER
  for _, avoided in ipairs({ lately, tried }) do
    for _, group in ipairs(order) do
      local peer = pick(record, group, avoided)
      if peer then
        return peer
      end
    end
  end
end

-- The peer for this try, PRIMARY for a canary that stock would not have used, or nil to leave the
-- choice to the host. `primary_serves` is called only for a canary. Never raises.
function _M.choose(record, primary_serves)
  if not (Record.is_held(record) and upstream.get_last_failure()) then
    return nil
  end
  local ok, peer = pcall(choose, record, primary_serves)
  if ok then
    return peer
  end
  faults.report(record.name, peer)
end

-- Sends this try to the peer, if there is one. Returns whether it has.
function _M.send_to(peer)
  if not (peer and upstream.set_current_peer(peer)) then
    return false
  end
  upstream.set_more_tries(1)
  return true
end

return _M
