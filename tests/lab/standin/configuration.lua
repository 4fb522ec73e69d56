-- Stand-in for ingress-nginx's status routes. It keeps the last post, stamped in whole seconds.
require("cjson.safe")

local data = ngx.shared.configuration_data
local _M = {}

function _M.get_backends_data()
  return (data:get("backends"))
end

function _M.get_raw_backends_last_synced_at()
  return data:get("posted_at") or 1
end

function _M.call()
  if ngx.var.request_uri == "/configuration/servers" then -- it has the certificates
    ngx.status = 201
    return
  elseif ngx.var.request_uri ~= "/configuration/backends" then
    return ngx.exit(404)
  elseif ngx.req.get_method() == "GET" then
    return ngx.print(_M.get_backends_data() or "")
  end
  ngx.req.read_body()
  ngx.update_time()
  if not data:set("backends", ngx.req.get_body_data()) then
    ngx.status = 400 -- the dict has lost the last post too
    return
  end
  data:set("posted_at", ngx.time())
  ngx.status = 201
end

return _M
