-- Stand-in for ingress-nginx's module that runs in the phases of a request.
local _M = {}

function _M.set_config() end

function _M.header() end

return _M
