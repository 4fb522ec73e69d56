-- Checks that the sidecar's addresses for a backend (its *entry*) are those of the Service that the
-- ingress controller means. Backend names collide: the Services a/b-c and a-b/c both give a-b-c-80,
-- and a mix-up would send one tenant's requests to another's pods.
--
-- The backend that the controller sends has the Service's spec, but not its name. So we compare the
-- Service's *identity*: its cluster IP or, if it is headless, a digest of its selector and ports.
-- objects.py must compute the same.
local _M = {}

local function spec_of(controller_backend)
  local service = controller_backend.service
  return type(service) == "table" and type(service.spec) == "table" and service.spec or nil
end

-- Returns nil for a backend that must stay with the controller: one without a Service, of type
-- ExternalName, or with service-upstream, whose only endpoint is the cluster IP.
local function identity_of(controller_backend)
  local spec, endpoints = spec_of(controller_backend), controller_backend.endpoints or {}
  if not spec or spec.type == "ExternalName" then
    return nil
  elseif spec.clusterIP and spec.clusterIP ~= "None" then
    return not (#endpoints == 1 and endpoints[1].address == spec.clusterIP)
      and spec.clusterIP or nil
  end
  local parts = {}
  for key, value in pairs(spec.selector or {}) do
    parts[#parts + 1] = key .. "=" .. value
  end
  for _, port in ipairs(spec.ports or {}) do
    parts[#parts + 1] = table.concat(
      { port.name or "", port.port, port.targetPort or 0, port.protocol or "TCP" }, ":")
  end
  table.sort(parts)
  return "headless-" .. ngx.md5(table.concat(parts, ","))
end

-- Whether the entry is about the Service that the controller's backend stands for.
function _M.confirms(entry, controller_backend)
  local wanted = identity_of(controller_backend)
  for _, confirmed in ipairs(entry.identities) do
    if confirmed == wanted then
      return true
    end
  end
  return false
end

return _M
