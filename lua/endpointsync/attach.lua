-- The steps of attaching that HTTP and stream share. Raises if the host is not one that we know.
local control = require("cjson.endpointsync.control")
local intake = require("cjson.endpointsync.intake")

-- `exports` names the functions that the host's balancer must have. `wrap_configuration` hooks into
-- the module that takes the controller's posts.
return function(balancer, configuration, exports, wrap_configuration)
  assert(type(configuration.call) == "function", "unknown host: it exports no call")
  control.open(configuration)
  wrap_configuration(configuration)
  local ok, err = pcall(intake.attach, balancer, configuration, exports)
  if not ok then
    control.passive = tostring(err) -- the routes stay, to tell the sidecar why
    error(err, 0)
  end
end
