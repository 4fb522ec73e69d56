-- Loads endpointsync into an unmodified ingress-nginx image. Our volume is mounted at
-- /etc/nginx/lua/cjson, so when ingress-nginx's Lua requires "cjson.safe", it finds this file
-- first. That happens before it loads its balancer module. This file returns the real cjson
-- library, and arranges for our hooks to be attached once the balancer has loaded. If attaching
-- fails, nginx runs as it does without endpointsync.
--
-- An error here would keep nginx from starting. So keep this file tiny, and all else under pcall.
local LUA_FILES, C_LIBRARIES = 2, 3 -- indexes into package.loaders

local function load_from(first_loader, name)
  for i = first_loader, #package.loaders do
    local open = package.loaders[i](name)
    if type(open) == "function" then
      return open(name)
    end
  end
  error("module '" .. name .. "' not found")
end

local subsystem = ngx.config.subsystem

package.preload[subsystem == "stream" and "tcp_udp_balancer" or "balancer"] = function(name)
  local balancer = load_from(LUA_FILES, name)
  local ok, err = pcall(function()
    require("cjson.endpointsync." .. subsystem).attach(balancer)
  end)
  if not ok then
    ngx.log(ngx.ERR, "endpointsync stays passive: ", (tostring(err):gsub("%s+", " ")))
  end
  return balancer
end

return load_from(C_LIBRARIES, "cjson.safe")
