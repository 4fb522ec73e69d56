-- Stand-ins for ingress-nginx's ways to choose a peer. Each is the metatable of its instances.
local new_ring = require("hash_ring")
local util = require("util")

local function get_cookie()
  return ngx.var.cookie_INGRESSCOOKIE
end

local function sticky_balance(self)
  local cookie, failed = self:get_cookie(), {}
  for peer in (ngx.var.upstream_addr or ""):gmatch("[^ ,]+") do
    failed[peer] = true
  end
  local peer = cookie and self.instance:find(cookie)
  local affinity = self.backend.sessionAffinityConfig.cookieSessionAffinity or {}
  if not peer or (failed[peer] and affinity.change_on_failure) then
    peer, cookie = self:pick_new_upstream(failed)
    ngx.header["Set-Cookie"] = cookie and "INGRESSCOOKIE=" .. cookie
  end
  return peer
end

local function find_by_digest(map, cookie)
  return map.peers[cookie]
end

local function make_ring(self, nodes)
  self.hash_by = self.backend.upstreamHashByConfig["upstream-hash-by"]
  self.instance = new_ring(nodes)
end

local function first_node(self)
  return (self.instance:find(util.generate_var_value(self.hash_by)))
end

local answers, last_answer = 0, {}

local pickers = {
  round_robin = {
    balance = function(self)
      self.turn = (self.turn or math.random(#self.peers)) % #self.peers + 1
      return self.peers[self.turn]
    end,
  },
  -- The better of two pods that the request has not tried. Only a last try makes a score worse.
  ewma = {
    balance = function(self)
      local tried, left = ngx.ctx.tried or {}, {}
      for _, peer in ipairs(self.peers) do
        if not tried[peer] then
          table.insert(left, math.random(#left + 1), peer)
        end
      end
      local peer, rival = left[1] or self.peers[1], left[2]
      if rival and (last_answer[rival] or 0) < (last_answer[peer] or 0) then
        peer = rival
      end
      tried[peer], ngx.ctx.tried = true, tried
      return peer
    end,
    after_balance = function()
      answers = answers + 1
      last_answer[(ngx.var.upstream_addr or ""):match("%S*$")] = answers
    end,
  },
  chash = {
    prepare = function(self) make_ring(self, self.peers) end,
    balance = first_node,
  },
  chashsubset = { -- depends on the order of the list
    prepare = function(self)
      local endpoints, names = self.backend.endpoints or {}, {}
      local size = self.backend.upstreamHashByConfig["upstream-hash-by-subset-size"]
      self.subsets = {}
      for first = 0, #endpoints - 1, size do
        local subset = {}
        for i = 1, size do
          subset[i] = endpoints[(first + i - 1) % #endpoints + 1]
        end
        table.insert(names, "from " .. first)
        self.subsets["from " .. first] = subset
      end
      make_ring(self, names)
    end,
    balance = function(self)
      local subset = self.subsets[first_node(self)]
      local endpoint = subset[math.random(#subset)]
      return endpoint.address .. ":" .. endpoint.port
    end,
  },
  balanced = {
    balance = sticky_balance,
    get_cookie = get_cookie,
    prepare = function(self) self.instance = new_ring(self.peers) end,
    pick_new_upstream = function(self, failed)
      for _ = 1, 20 do
        local cookie = tostring(math.random(1e9))
        local peer = self.instance:find(cookie)
        if not failed[peer] then
          return peer, cookie
        end
      end
    end,
  },
  persistent = {
    balance = sticky_balance,
    get_cookie = get_cookie,
    prepare = function(self)
      self.instance = { peers = {}, find = find_by_digest }
      for _, peer in ipairs(self.peers) do
        self.instance.peers[ngx.md5(peer)] = peer
      end
    end,
    pick_new_upstream = function(self, failed)
      local offset = math.random(#self.peers)
      for i = 1, #self.peers do
        local peer = self.peers[(offset + i) % #self.peers + 1]
        if not failed[peer] then
          return peer, ngx.md5(peer)
        end
      end
    end,
  },
}
for _, picker in pairs(pickers) do
  picker.__index = picker
end

return function(backend)
  local affinity, hashing = backend.sessionAffinityConfig or {}, backend.upstreamHashByConfig or {}
  if affinity.name == "cookie" then
    return pickers[affinity.mode] or pickers.balanced
  elseif hashing["upstream-hash-by"] then
    return hashing["upstream-hash-by-subset"] and pickers.chashsubset or pickers.chash
  end
  return pickers[backend["load-balance"] or "round_robin"]
end
