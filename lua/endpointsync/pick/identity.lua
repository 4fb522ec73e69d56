-- Which Service a definition from the controller stands for. It carries a spec but no name, so the
-- identity is the cluster IP or, without one, the selector and ports. objects.py must agree.
local _M = {}

local function spec_of(definition)
  local service = definition.service
  return type(service) == "table" and type(service.spec) == "table" and service.spec or nil
end

-- nil if the definition is never ours to change: no Service, ExternalName or service-upstream.
local function identity_of(definition)
  local spec, endpoints = spec_of(definition), definition.endpoints or {}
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

-- Whether the entry is about the Service that this definition stands for.
function _M.confirms(entry, definition)
  local wanted = identity_of(definition)
  for _, confirmed in ipairs(entry.identities) do
    if confirmed == wanted then
      return true
    end
  end
  return false
end

return _M
