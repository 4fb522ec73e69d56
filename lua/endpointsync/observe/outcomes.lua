-- What became of an HTTP request, for `explain` and `report`. It changes none.
--
-- A request that succeeds at its first try only looks at the page. If its backend has had a failure
-- lately, it also leaves word that the backend answers.
local backends = require("cjson.endpointsync.pick.backends")
local marks = require("cjson.endpointsync.observe.marks")
local page = require("cjson.endpointsync.shared.page")
local tally = require("cjson.endpointsync.observe.tally")

local CLIENT_LEFT, SERVER_ERROR, UNAVAILABLE, GATEWAY_TIMEOUT = 499, 500, 503, 504
local LAST_GROUP, GROUP_BEFORE = 0, 1

local _M = {}

local function split(text, separator)
  local parts = {}
  for part in (text .. separator):gmatch("(.-)" .. separator) do
    parts[#parts + 1] = part
  end
  return parts
end

-- One of nginx's variables has a value for each try, and a group of them for each location.
local function by_try(variable, back)
  local groups = split(ngx.var[variable] or "", " : ")
  return split(groups[#groups - back] or "", ", ")
end

local function kind_of_failure(status, header_time, bytes_sent)
  if tonumber(header_time) then
    return status >= SERVER_ERROR and "5xx"
  elseif status == GATEWAY_TIMEOUT then
    return "timed-out"
  end
  return status >= SERVER_ERROR and (bytes_sent == "0" and "refused" or "reset")
end

-- `to_removed` says that a try went to a pod that Kubernetes had removed, as far as the pick knows.
local function count(backend, is_held, to_removed, back)
  local statuses, slot = by_try("upstream_status", back), page.slot(backend)
  local header_times = by_try("upstream_header_time", back)
  local bytes_sent = by_try("upstream_bytes_sent", back)
  local is_marked, status = not is_held and page.is_marked(slot), nil
  for i, peer in ipairs(by_try("upstream_addr", back)) do
    if peer:find(":%d+$") then
      status = tonumber(statuses[i]) or CLIENT_LEFT
      to_removed = to_removed or is_marked and marks.was_removed(backend, peer)
      local kind = kind_of_failure(status, header_times[i], bytes_sent[i])
      if kind then
        page.note_failure(slot)
        tally.failed_try(backend, is_held, peer, kind)
      end
    end
  end
  if not status then
    return
  elseif status < CLIENT_LEFT and page.has_failed(slot) then
    tally.answered(backend, is_held)
  end
  if to_removed then
    tally.add(backend, is_held, "sent", 1)
    if status >= CLIENT_LEFT then
      tally.add(backend, is_held, "failed", 1)
      tally.add_by_location(backend, is_held, "failed_at")
    end
  elseif status >= SERVER_ERROR then
    tally.add(backend, is_held, "errors", 1)
  end
end

function _M.backend_name()
  local canary = ngx.var.proxy_alternative_upstream_name
  return canary ~= "" and canary or ngx.var.proxy_upstream_name
end

-- A request that goes on to a custom error page never reaches the host's log function, and its
-- backend's name has been overwritten. This runs as the first peer for that page is picked.
function _M.before_try(ctx)
  local var = ngx.var
  if not ctx.balancer and (marks.in_shadow or page.has_lease()) and var.service_name
    and (var.upstream_addr or ""):find(" : $") then
    local name = var.namespace .. "-" .. var.service_name .. "-" .. var.service_port
    local backend = page.has_lease() and backends.get(name)
    count(name, backend and backend.view ~= nil or false, false, GROUP_BEFORE)
  end
end

local function log_held(request)
  local status = ngx.status
  if request.tries > 1 or request.to_removed or status >= SERVER_ERROR then
    count(_M.backend_name(), true, request.to_removed, LAST_GROUP)
  elseif status < CLIENT_LEFT and page.has_failed(request.backend.slot) then
    tally.answered(_M.backend_name(), true)
  end
end

local function log_in_shadow(name, tried)
  local slot, status = page.slot(name), ngx.status
  if status >= CLIENT_LEFT or tried:find(" ", 1, true)
    or page.is_marked(slot) and marks.was_removed(name, tried) then
    count(name, false, false, LAST_GROUP)
  elseif page.has_failed(slot) then
    tally.answered(name, false)
  end
end

function _M.log(ctx)
  local request = ctx.endpointsync
  if request then
    return request.tries > 0 and log_held(request)
  end
  local tried = marks.in_shadow and ngx.var.upstream_addr
  if tried then
    log_in_shadow(_M.backend_name(), tried)
  elseif marks.in_shadow and ngx.status == UNAVAILABLE and _M.backend_name() then
    tally.add_by_location(_M.backend_name(), false, "untried_at")
  end
end

return _M
