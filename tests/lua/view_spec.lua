local fixtures = require("tests.lua.fixtures")

local function groups(given)
  local view, text = fixtures.view(given), fixtures.text
  return { text(view.ready), text(view.last_resort), text(view.sessions) }
end

describe("a view", function()
  it("has our pods in our order, and knows those that the controller lacks", function()
    local view = fixtures.view({ peers = "c a", listed = "a b" })
    assert.same({ "c:80", "a:80" }, view.ready)
    assert.same({ ["c:80"] = true }, view.early)
    assert.same({ false, 0.5 }, { view.is_unlisted, view.ahead })
  end)

  it("falls back only on pods that both the entry and the post have", function()
    assert.same({ "n", "b", "" }, groups({ peers = "n", listed = "a b", last_resort = "b c" }))
  end)

  it("falls back on the port that the controller lists", function()
    assert.same({ "a:90", "a", "" }, groups({ peers = "a:90", listed = "a", last_resort = "a" }))
  end)

  it("makes an ejected pod a last resort, and ejects none if that would leave none", function()
    assert.same({ "a", "b c", "" }, groups({ peers = "a b c", ejected = "b c", listed = "a b" }))
    assert.same({ "b", "", "" }, groups({ peers = "b", ejected = "b", listed = "b" }))
  end)

  it("keeps sessions on draining pods, and on unready ones that are listed", function()
    local given = { peers = "a", draining = "d", last_resort = "t u v", unready = "u v" }
    given.listed = "a t u"
    assert.same({ "a", "t u", "" }, groups(given))
    given.rules = "sticky"
    assert.same({ "a", "t u", "d u" }, groups(given))
  end)

  it("has a gated pod only once the post does", function()
    assert.same({ "a", "", "" }, groups({ peers = "a", gated = "n", listed = "a" }))
    assert.same({ "a n", "", "" }, groups({ peers = "a", gated = "m n", listed = "n" }))
  end)

  it("has an admitted pod only once the post does, and until then all of its own", function()
    assert.same({ "k", "a", "" }, groups({ peers = "k n", admitted = "n", listed = "a" }))
    assert.same({ "k n", "", "" }, groups({ peers = "k n", admitted = "n", listed = "a n" }))
  end)

  it("moves a gated pod to the port in the post", function()
    local given = { peers = "a b", gated = "a b", listed = "a" }
    assert.same({ "a b", "", "" }, groups(given))
    given.listed = "a:90"
    assert.same({ "b a:90", "", "" }, groups(given))
  end)

  it("gives a worker with older rules no pod that its post lacks", function()
    local given = { peers = "a n", draining = "d", listed = "a b 127.0.0.1", rules = "sticky" }
    given.outdated = true
    assert.same({ "a", "b", "" }, groups(given))
  end)

  it("reads an IPv6 address with or without the host's brackets", function()
    for _, listed in ipairs({ "fd00::1:80", "[fd00::1]:80" }) do
      local given = { peers = "[fd00::2]:80", listed = listed, last_resort = "fd00::1" }
      assert.same({ "[fd00::2]", "[fd00::1]", "" }, groups(given))
    end
  end)
end)
