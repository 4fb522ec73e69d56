-- Views and backends for the specs. A pod is one letter, and its peer is that letter with port 80.
table.insert(package.loaders, function(name)
  return loadfile("lua/" .. name:gsub("^cjson%.", ""):gsub("%.", "/") .. ".lua")
end)

local covered_pods = require("cjson.endpointsync.pick.covered_pods")
local new_view = require("cjson.endpointsync.pick.view")
local peers = require("cjson.endpointsync.pick.peers")

local _M = {}

_M.RULES = {
  plain = {},
  hash = { upstreamHashByConfig = { ["upstream-hash-by"] = "$host" } },
  sticky = { sessionAffinityConfig = { name = "cookie" } },
  moving = {
    sessionAffinityConfig = {
      name = "cookie", cookieSessionAffinity = { change_on_failure = true },
    },
  },
}

local function with_ports(pods)
  return pods and (pods:gsub("%S+", function(pod) return pod:find(":") and pod or pod .. ":80" end))
end

-- `given` has the fields of an entry, and `listed`, `rules` and `cutoff`.
function _M.view(given)
  local controller_backend = { endpoints = {} }
  for key, value in pairs(_M.RULES[given.rules or "plain"]) do
    controller_backend[key] = value
  end
  for address, port in with_ports(given.listed or ""):gmatch("(%S+):(%d+)") do
    table.insert(controller_backend.endpoints, { address = address, port = port })
  end
  local entry = {
    peers = with_ports(given.peers or ""), draining = with_ports(given.draining or ""),
    ejected = with_ports(given.ejected), last_resort = given.last_resort, unready = given.unready,
    births = given.births, removed = given.removed,
  }
  local cutoffs = given.cutoff and {
    records = covered_pods.records(entry, peers.set(peers.of(controller_backend))),
    born_before = given.cutoff, left_from = given.cutoff,
  }
  return new_view(entry, controller_backend, cutoffs)
end

function _M.text(list)
  return (table.concat(list, " "):gsub(":80%f[%D]", ""))
end

return _M
