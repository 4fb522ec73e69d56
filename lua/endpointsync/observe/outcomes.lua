-- Counts the HTTP requests that fail, or that go to a pod which Kubernetes has removed, for the
-- `explain` and `report` commands. It runs in the log phase, and never changes a request.
--
-- A *try* is one attempt to proxy a request to a pod. A backend is *enforced* if nginx uses the
-- sidecar's addresses for it. In *shadow* mode it uses the ingress controller's, and the sidecar
-- only names the removed pods (removed_pods.lua).
--
-- A request that succeeds at its first try usually costs only a look at memory.lua, which needs no
-- lock. If its backend has had a failure lately, we also record that the backend answers.
local backends = require("cjson.endpointsync.pick.backends")
local counts = require("cjson.endpointsync.observe.counts")
local memory = require("cjson.endpointsync.shared.memory")
local removed_pods = require("cjson.endpointsync.observe.removed_pods")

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

-- Splits an $upstream_* variable into its value for each try. nginx starts a new group of values
-- after an internal redirect, and `back` says how many groups before the last one to take.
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

-- Counts a request from nginx's $upstream_* variables. `to_removed` says that our balancer knows
-- that a try went to a removed pod. In shadow mode, removed_pods.lua tells that.
local function count(backend, is_enforced, to_removed, back)
  local statuses, slot = by_try("upstream_status", back), memory.slot(backend)
  local header_times = by_try("upstream_header_time", back)
  local bytes_sent = by_try("upstream_bytes_sent", back)
  local may_be_removed, status = not is_enforced and memory.has_removed_pods(slot), nil
  for i, peer in ipairs(by_try("upstream_addr", back)) do
    if peer:find(":%d+$") then
      status = tonumber(statuses[i]) or CLIENT_LEFT
      to_removed = to_removed or may_be_removed and removed_pods.was_removed(backend, peer)
      local kind = kind_of_failure(status, header_times[i], bytes_sent[i])
      if kind then
        memory.note_failure(slot)
        counts.failed_try(backend, is_enforced, peer, kind)
      end
    end
  end
  if not status then
    return
  elseif status < CLIENT_LEFT and memory.has_failed(slot) then
    counts.answered(backend, is_enforced)
  end
  if to_removed then
    counts.add(backend, is_enforced, "sent", 1)
    if status >= CLIENT_LEFT then
      counts.add(backend, is_enforced, "failed", 1)
      counts.add_by_location(backend, is_enforced, "failed_at")
    end
  elseif status >= SERVER_ERROR then
    counts.add(backend, is_enforced, "errors", 1)
  end
end

-- Returns the backend that serves the present request, which may be a canary.
function _M.backend_name()
  local canary = ngx.var.proxy_alternative_upstream_name
  return canary ~= "" and canary or ngx.var.proxy_upstream_name
end

-- Counts the tries of a request that nginx has redirected to a custom error page. Its own
-- location's log phase never runs, and its backend's name has been overwritten. So this is called
-- in the balancer phase, and acts when the first pod for the error page is picked.
function _M.before_try(ctx)
  local var = ngx.var
  if not ctx.balancer and (removed_pods.in_shadow or memory.has_lease()) and var.service_name
    and (var.upstream_addr or ""):find(" : $") then
    local name = var.namespace .. "-" .. var.service_name .. "-" .. var.service_port
    local backend = memory.has_lease() and backends.get(name)
    count(name, backend and backend.view ~= nil or false, false, GROUP_BEFORE)
  end
end

local function log_enforced(backend, was_retried, to_removed)
  local status = ngx.status
  if was_retried or to_removed or status >= SERVER_ERROR then
    count(_M.backend_name(), true, to_removed, LAST_GROUP)
  elseif status < CLIENT_LEFT and memory.has_failed(backend.slot) then
    counts.answered(_M.backend_name(), true)
  end
end

local function log_in_shadow(name, tried)
  local slot, status = memory.slot(name), ngx.status
  if status >= CLIENT_LEFT or tried:find(" ", 1, true)
    or memory.has_removed_pods(slot) and removed_pods.was_removed(name, tried) then
    count(name, false, false, LAST_GROUP)
  elseif memory.has_failed(slot) then
    counts.answered(name, false)
  end
end

-- The log phase. request.lua has set one of the two fields if our balancer has handled the request.
function _M.log(ctx)
  local backend, request = ctx.endpointsync_backend, ctx.endpointsync_request
  if backend then
    return ctx.endpointsync_first_try and log_enforced(backend)
  elseif request then
    local tries = request.tries
    return tries > 0 and log_enforced(request.backend, tries > 1, request.to_removed)
  end
  local tried = removed_pods.in_shadow and ngx.var.upstream_addr
  if tried then
    log_in_shadow(_M.backend_name(), tried)
  elseif removed_pods.in_shadow and ngx.status == UNAVAILABLE and _M.backend_name() then
    counts.add_by_location(_M.backend_name(), false, "untried_at")
  end
end

return _M
