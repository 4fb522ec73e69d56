-- Stand-ins for the host's ways to choose a peer. Each is the metatable of its instances.
local function best(list, salt)
  local winner, top
  for _, item in ipairs(list) do
    local score = ngx.md5(salt .. item)
    if not top or score > top then
      winner, top = item, score
    end
  end
  return winner
end

local function hash_key(self)
  return (self.backend.upstreamHashByConfig["upstream-hash-by"]:gsub("%$([%w_]+)", function(name)
    return ngx.var[name] or ""
  end))
end

local function sticky_balance(self)
  local cookie = ngx.var.cookie_INGRESSCOOKIE
  local peer = cookie and self:find(cookie)
  if not peer then
    peer, cookie = self:pick_new_upstream({})
    ngx.header["Set-Cookie"] = cookie and "INGRESSCOOKIE=" .. cookie
  end
  return peer
end

local pickers = {
  round_robin = {
    balance = function(self)
      self.turn = (self.turn or math.random(#self.peers)) % #self.peers + 1
      return self.peers[self.turn]
    end,
  },
  ewma = {
    balance = function(self) return self.peers[math.random(#self.peers)] end,
  },
  chash = {
    balance = function(self) return best(self.peers, hash_key(self)) end,
  },
  chashsubset = { -- depends on the order of the list
    balance = function(self)
      local size, firsts = self.backend.upstreamHashByConfig["upstream-hash-by-subset-size"], {}
      for first = 0, #self.peers - 1, size do
        table.insert(firsts, first)
      end
      return self.peers[(best(firsts, hash_key(self)) + math.random(size) - 1) % #self.peers + 1]
    end,
  },
  balanced = {
    balance = sticky_balance,
    find = function(self, cookie) return best(self.peers, cookie) end,
    pick_new_upstream = function(self, failed)
      for _ = 1, 20 do
        local cookie = tostring(math.random(1e9))
        if not failed[self:find(cookie)] then
          return self:find(cookie), cookie
        end
      end
    end,
  },
  persistent = {
    balance = sticky_balance,
    find = function(self, cookie)
      for _, peer in ipairs(self.peers) do
        if ngx.md5(peer) == cookie then
          return peer
        end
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
