-- An HTTP request's way through its primary backend and that backend's canary.
local merge = require("cjson.endpointsync.merge")
local upstream = require("ngx.balancer")

local _M = {}

-- Refreshes the request's backend and its canary. Returns the record of the former.
function _M.refresh()
  local record = merge.refresh(ngx.var.proxy_upstream_name)
  local canaries = record and record.definition.alternativeBackends
  if type(canaries) == "table" then
    merge.refresh(canaries[1])
  end
  return record
end

-- The record of the backend that this request has been given to.
function _M.chosen(ctx)
  local chosen = ctx.balancer
  return chosen and chosen.endpointsync_record
end

-- Brings the backend of this try up to date. Returns whether our list leaves it without a peer.
function _M.is_emptied(ctx)
  local chosen = ctx.balancer
  if chosen then
    if not chosen.endpointsync_record then
      _M.refresh() -- its backend may have become ours since
    end
    ctx.balancer = merge.successor(chosen)
    if ctx.balancer then
      return false
    end
  end
  local record = _M.refresh() -- the host chooses afresh
  if record and record.balancer then
    return false
  end
  return chosen ~= nil or merge.is_held(record)
end

-- The record of this request's primary backend, if that has a pod.
function _M.serving_primary()
  local primary = _M.refresh()
  return primary and not (primary.closed or primary.definition.noServer) and primary.balancer
    and primary
end

local function move(ctx, balancer, canary_name)
  ctx.balancer = balancer
  ngx.var.proxy_alternative_upstream_name = canary_name
end

function _M.to_primary(ctx)
  local primary = _M.serving_primary()
  if primary then
    move(ctx, primary.balancer, "")
  end
end

-- A canary that has only its last resort gives the request to a primary with ready pods. Retries
-- take turns between the two, because stock would have used that last resort.
function _M.relieve_canary(ctx)
  local left, record = ctx.endpointsync_canary, _M.chosen(ctx)
  if left then
    ctx.endpointsync_canary = nil
    local balancer = merge.successor(left)
    if balancer then
      move(ctx, balancer, left.endpointsync_record.name)
    end
  elseif record and record.starved and record.definition.noServer then
    local primary = _M.serving_primary()
    if primary and (not primary.starved or upstream.get_last_failure()) then
      ctx.endpointsync_canary = ctx.balancer
      move(ctx, primary.balancer, "")
    end
  end
end

return _M
