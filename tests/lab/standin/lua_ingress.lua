-- Stand-in for the host's module that runs in the phases of a request.
local _M = {}

function _M.set_config() end

function _M.header() end

return _M
