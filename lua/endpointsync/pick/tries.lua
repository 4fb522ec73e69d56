-- Works out from nginx's variables how a *try*, one attempt to proxy a request to a pod, has ended.
-- It passes that to in_flight.lua, which counts the tries in flight at each pod, and to trial.lua.
-- A new pod is on *trial* (in its backend's set `on_trial`), and gets few requests, until it has
-- answered once with a status below 499.
local clock = require("cjson.endpointsync.shared.clock")
local in_flight = require("cjson.endpointsync.pick.in_flight")
local trial = require("cjson.endpointsync.pick.trial")

local IS_STREAM = ngx.config.subsystem == "stream"
-- How long a failed try still counts as in flight. Under least-busy it is 4 s, so that a pod which
-- fails fast does not look idle. In a trial it is 1 s, so that no other worker starts a second
-- trial before the pause is recorded.
local ERROR_SECONDS, TRIAL_ERROR_SECONDS = 4, 1
local CLIENT_LEFT, BAD_GATEWAY, UNAVAILABLE = 499, 502, 503
local SILENT_MS = 1000 -- a pod that has not accepted a connection for this long has failed
-- nginx's $upstream_* variables grow with each try, and gRPC has no limit on tries. So after this
-- many tries we no longer read them, and assume that the request has reached its pod.
local MOST_TRIES_READ = 8

local _M = {}

-- `has_answered` is nil if the client has left first, which says nothing about a pod on trial.
local function finish(try, has_answered)
  if has_answered ~= nil then
    trial.conclude(try, has_answered)
  end
  local is_load = try.backend.view and try.backend.view.kind == "least_busy"
  local seconds = is_load and ERROR_SECONDS or has_answered == false and TRIAL_ERROR_SECONDS
  in_flight.finish(try, not has_answered and seconds)
end

local function finish_own(request, has_answered)
  local try = request.counted_try
  if try then
    request.counted_try, try.backend = false, request.last.backend
    finish(try, has_answered)
  end
end

-- Whether the last try got a connection. If it did not, its $upstream_connect_time is "-".
local function may_have_reached(request)
  return request.tries > MOST_TRIES_READ
    or not (ngx.var.upstream_connect_time or ""):find("%-[ ,:]*$")
end

-- Whether the pod has let this try wait for a connection, as one does that drops SYNs. Clients that
-- give up before nginx's own time-out would otherwise never end such a pod's trial.
local function was_ignored(request)
  return request.counted_try and not may_have_reached(request)
    and clock.ms() - request.counted_try.began_ms >= SILENT_MS
end

-- Ends the last try of a request that nginx has redirected to a custom error page. The redirect
-- clears ngx.ctx, so only nginx's variables tell how that try has ended.
function _M.redirected()
  local try = in_flight.present()
  if try and try.peer == (ngx.var.upstream_addr or ""):match("([^ ]+) : $") then
    local status = tonumber(ngx.var.upstream_status:match("(%d+) : [^:]*$")) or BAD_GATEWAY
    finish(try, status < CLIENT_LEFT)
  end
end

-- Call it when nginx asks for another try, which means that the last one has failed.
function _M.failed(request)
  local failure = request.last
  failure.reached = failure.keyed and not IS_STREAM and may_have_reached(request)
  failure.backend.failed_at[failure.peer] = clock.ms()
  trial.note_refusal(failure.backend, failure.peer)
  finish_own(request, false)
  request.tried = request.tried or {}
  request.tried[failure.peer] = true
  request.failure, request.last = failure, false
end

-- Records how the request's last try has ended. Call it when the response's header comes.
function _M.answered(ctx)
  local request = ctx.endpointsync_request
  local last = request and request.last
  if not last then
    return
  end
  local status = ngx.status
  local has_answered = status < CLIENT_LEFT
  if status == BAD_GATEWAY or status == UNAVAILABLE then
    trial.note_refusal(last.backend, last.peer)
  elseif status == CLIENT_LEFT and not was_ignored(request) then
    has_answered = nil
  end
  if has_answered ~= nil and next(request.backend.on_trial)
    and not last.backend.on_trial[last.peer] then
    trial.compare(request.backend, has_answered)
  end
  finish_own(request, has_answered)
  request.last = false
end

-- Call it at the end of a request. One that has stayed on the fast path of request.lua has used no
-- pod on trial. But if its backend has such a pod, it shows whether the other pods work.
function _M.ended(ctx)
  local backend = ctx.endpointsync_first_try and ctx.endpointsync_backend
  if not backend then
    return _M.answered(ctx) -- if the client has left, the header phase has not run
  elseif next(backend.on_trial) and ngx.status ~= CLIENT_LEFT then
    trial.compare(backend, ngx.status < CLIENT_LEFT)
  end
end

return _M
