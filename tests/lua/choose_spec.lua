local fixtures = require("tests.lua.fixtures")
local choose = require("cjson.endpointsync.pick.choose")

-- A balancer that takes the first pod that is accepted. A hash or a cookie has led it there.
local ASK = {}

function ASK.pick(request, backend, group, accepts)
  local view = backend.view
  for _, list in ipairs({ group == "ready" and view.sessions or {}, view[group] }) do
    for _, peer in ipairs(list) do
      if accepts(request, backend, peer) then
        return peer, view.kind ~= "plain"
      end
    end
  end
end

function ASK.subset_mate() end

function ASK.has_passed(backend, peer)
  return not backend.on_trial[peer]
end

function ASK.admit(_, backend)
  return not backend.is_busy, backend.is_busy == "paused"
end

function ASK.stand_in(backend)
  return backend.stand_in
end

function ASK.is_closing(backend, peer)
  return peer == backend.closing
end

function ASK.failed_lately(backend, peer)
  return peer == backend.failed
end

-- Its early pods are on trial, unless they have `passed`.
local function backend(given)
  local view = fixtures.view(given)
  return {
    view = view, on_trial = given.passed and {} or view.early, is_busy = given.busy,
    failed = given.failed and given.failed .. ":80",
    stand_in = given.stand_in and given.stand_in .. ":80",
    closing = given.closing and given.closing .. ":80",
  }
end

-- The pods of a request whose tries all fail. In `reached`, a + is a try that has reached its pod.
local function tries(own, reached, primary, between)
  local request, found = { lookups = ASK, backend = backend(own), primary = primary }, {}
  for outcome in reached:gmatch(".") do
    local peer, chosen, keyed = choose(request)
    found[#found + 1] = peer or chosen and "stock" or "none"
    if not peer then
      break
    end
    request.tried = request.tried or {}
    request.tried[peer] = true
    request.failure = { peer = peer, backend = chosen, keyed = keyed, reached = outcome == "+" }
    request.backend.view = between and fixtures.view(between) or request.backend.view
  end
  return fixtures.text(found)
end

describe("a request", function()
  it("tries each ready pod, then the last resort, and then starts again", function()
    local given = { peers = "a b", listed = "a b t", last_resort = "t" }
    assert.equal("a b t a b", tries(given, "+++++"))
  end)

  it("has nowhere to go if its listed pods have left the slices", function()
    assert.equal("none", tries({ listed = "a" }, "-"))
  end)

  it("retries last at a pod that has just failed another", function()
    assert.equal("a c b", tries({ peers = "a b c", listed = "a b c", failed = "b" }, "---"))
  end)
end)

describe("a request with a hash", function()
  local given = { peers = "a b c", listed = "a b c", rules = "hash" }

  it("moves on until it has reached a pod, and then stays", function()
    assert.equal("a b b b", tries(given, "-+--"))
  end)

  it("stays with a pod that has since been ejected or turned unready", function()
    local ejected = { peers = "a b", ejected = "a", rules = "hash" }
    local unready = { peers = "b", listed = "a b", last_resort = "a", rules = "hash" }
    assert.equal("a a", tries(given, "+-", nil, ejected))
    assert.equal("a a", tries(given, "+-", nil, unready))
  end)

  it("never goes back to a pod that has left the slices", function()
    assert.equal("a b", tries(given, "+-", nil, { peers = "b", listed = "a b", rules = "hash" }))
  end)

  it("goes from a pod on trial to stock's pod, but to no other early one", function()
    assert.equal("m a a", tries({ peers = "m n a", listed = "a", rules = "hash" }, "+++"))
    assert.equal("m m m", tries({ peers = "m n", rules = "hash" }, "+++"))
  end)
end)

describe("a session", function()
  it("leaves a ready pod only as its annotation says", function()
    assert.equal("a a", tries({ peers = "a b", listed = "a b", rules = "sticky" }, "--"))
    assert.equal("a b", tries({ peers = "a b", listed = "a b", rules = "moving" }, "++"))
  end)

  it("stays on an unready pod for as long as that accepts the connection", function()
    local given = { peers = "a", listed = "a u", last_resort = "u", unready = "u" }
    given.rules = "sticky"
    assert.equal("u u", tries(given, "++"))
    assert.equal("u a", tries(given, "--"))
  end)
end)

describe("an early pod", function()
  it("is tried at most once for a request, before what stock would use", function()
    local given = { peers = "m n a", listed = "a t", last_resort = "t" }
    assert.equal("m a t n", tries(given, "----"))
    given.passed = true
    assert.equal("m n a t", tries(given, "----"))
  end)

  it("leaves what it turns away to a terminating pod, before the last old one", function()
    local given = { peers = "n a", listed = "a t", last_resort = "t", stand_in = "t", busy = true }
    assert.equal("t a", tries(given, "--"))
    given.closing = "t"
    assert.equal("a", tries(given, "-"))
    given.busy = "paused"
    assert.equal("a", tries(given, "-"))
  end)

  it("takes more than its allowance, rather than a pod that is shutting down", function()
    local given = { peers = "n", listed = "t", last_resort = "t", closing = "t", busy = true }
    assert.equal("n", tries(given, "-"))
    given.busy = "paused"
    assert.equal("t", tries(given, "-"))
  end)

  it("is passed over while it is busy or paused, unless nothing else answers", function()
    assert.equal("t n", tries({ peers = "n", listed = "t", last_resort = "t", busy = true }, "--"))
    assert.equal("n", tries({ peers = "n", busy = true }, "-"))
  end)
end)

describe("a canary", function()
  local primary = backend({ peers = "p q", listed = "p q" })

  it("keeps its retries while the controller lists a pod of it", function()
    assert.equal("m n m", tries({ peers = "m n", listed = "a" }, "---", primary))
    assert.equal("a a a", tries({ peers = "a", listed = "a" }, "---", primary))
  end)

  it("leaves to its primary what its first pods cannot take", function()
    assert.equal("m p q n", tries({ peers = "m n" }, "----", primary))
    assert.equal("p", tries({ peers = "m n", busy = true }, "-", primary))
  end)

  it("without a ready pod, gives the first try to its primary and the second to stock's", function()
    assert.equal("p t q", tries({ listed = "t", last_resort = "t" }, "---", primary))
  end)

  it("has ingress-nginx pick from a primary that is not enforced", function()
    assert.equal("stock", tries({}, "-", {}))
  end)
end)
