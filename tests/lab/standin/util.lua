-- Stand-in for the one helper of ingress-nginx that we call.
local _M = {}

function _M.generate_var_value(template)
  return (template:gsub("%$([%w_]+)", function(name)
    return ngx.var[name] or ""
  end))
end

return _M
