-- Counts the HTTP requests that fail, or that go to a pod which Kubernetes has removed, for the
-- `explain` and `report` commands. It runs in the log phase, and never changes a request.
--
-- A *try* is one attempt to proxy a request to a pod. A backend is *held* if nginx uses the
-- sidecar's addresses for it. In *shadow* mode it uses the ingress controller's, and the sidecar
-- only names the removed pods in `marks`.
--
-- A request that succeeds at its first try usually costs only a look at `page`, shared memory that
-- needs no lock. If its backend has had a failure lately, we also record that the backend answers.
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
-- that a try went to a removed pod. In shadow mode, the marks tell that.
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
  if not ctx.balancer and (marks.in_shadow or page.has_lease()) and var.service_name
    and (var.upstream_addr or ""):find(" : $") then
    local name = var.namespace .. "-" .. var.service_name .. "-" .. var.service_port
    local backend = page.has_lease() and backends.get(name)
    count(name, backend and backend.view ~= nil or false, false, GROUP_BEFORE)
  end
end

local function log_held(backend, was_retried, to_removed)
  local status = ngx.status
  if was_retried or to_removed or status >= SERVER_ERROR then
    count(_M.backend_name(), true, to_removed, LAST_GROUP)
  elseif status < CLIENT_LEFT and page.has_failed(backend.slot) then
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

-- The log phase. request.lua has set one of the two fields if our balancer has handled the request.
function _M.log(ctx)
  local backend, request = ctx.endpointsync_backend, ctx.endpointsync_request
  if backend then
    return ctx.endpointsync_first_try and log_held(backend)
  elseif request then
    return request.tries > 0 and log_held(request.backend, request.tries > 1, request.to_removed)
  end
  local tried = marks.in_shadow and ngx.var.upstream_addr
  if tried then
    log_in_shadow(_M.backend_name(), tried)
  elseif marks.in_shadow and ngx.status == UNAVAILABLE and _M.backend_name() then
    tally.add_by_location(_M.backend_name(), false, "untried_at")
  end
end

return _M
