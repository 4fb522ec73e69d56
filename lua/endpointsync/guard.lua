-- Keeps an error in our Lua from failing a request. Every hook of ours runs under this guard, and
-- if it fails, its caller falls back to what ingress-nginx does without endpointsync. Each error is
-- counted in the shared dict, which makes the sidecar report itself unhealthy. A worker logs at
-- most one error in ten seconds.
local cjson = require("cjson.safe")

local QUIET_SECONDS = 10

-- This does not go through store.lua, because that may be what has failed.
local dict = ngx.shared["endpointsync_" .. ngx.config.subsystem]
local logged_at = 0

local _M = {}

function _M.report(hook, err)
  dict:incr("errors", 1)
  if math.abs(ngx.now() - logged_at) >= QUIET_SECONDS then
    logged_at = ngx.now()
    ngx.log(ngx.ERR, "endpointsync failed: ", cjson.encode({ at = hook, error = tostring(err) }))
  end
end

-- Returns true and the first result of `action`, or false if it has raised. `hook` is for the log.
function _M.run(hook, action, argument)
  local ok, result = pcall(action, argument)
  if ok then
    return true, result
  end
  pcall(_M.report, hook, result)
  return false
end

return _M
