-- Errors in our own code: every one is counted, and a worker logs one in ten seconds.
local cjson = require("cjson.safe")
local clock = require("cjson.endpointsync.clock")
local store = require("cjson.endpointsync.store")

local QUIET_MS = 10000
local quiet_until = 0

local _M = {}

function _M.report(subject, err)
  pcall(store.count, "errors")
  if clock.ms() >= quiet_until then
    quiet_until = clock.ms() + QUIET_MS
    ngx.log(ngx.ERR, "endpointsync failed: ",
      cjson.encode({ at = tostring(subject), error = tostring(err) }))
  end
end

return _M
