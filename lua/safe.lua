-- The loader. The host requires "cjson.safe" before its balancer and looks here first, so this
-- file returns the real C module and arranges to attach once the balancer has loaded.
-- An error here would stop nginx: keep it tiny, and keep all else under pcall.
local LUA_FILES, C_LIBRARIES = 2, 3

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
