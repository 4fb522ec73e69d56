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

  it("gives a covered request a newer pod only once this worker's post has it", function()
    local given = { peers = "e n", births = "4.1 5.2", listed = "a", cutoff = 5 }
    assert.same({ "e", "", "" }, groups(given))
    given.listed = "n"
    assert.same({ "e n", "", "" }, groups(given))
  end)

  it("moves a covered request's pods to the port in this worker's post", function()
    local given = { peers = "a:90 e:90", births = "6.1 6.2", listed = "a", cutoff = 5 }
    given.removed = "a:80,serving,6,1.1 e:80,serving,6,4.2"
    assert.same({ "e a", "", "" }, groups(given))
    given.listed = "a:90 e:90"
    assert.same({ "a:90 e:90", "", "" }, groups(given))
  end)

  it("gives a covered request no listed pod that is taken, or of which we know nothing", function()
    local given = { peers = "n", births = "6.1", listed = "gone taken unknown", cutoff = 5 }
    given.removed = "gone:80,gone,6,1.2 taken:80,taken,6,1.3"
    assert.same({ "", "gone", "" }, groups(given))
  end)

  it("gives a covered request terminating pods too, if none of its own surely serves", function()
    local given = { peers = "kept", births = "1.1", listed = "sick early dead", cutoff = 5 }
    given.removed = "kept:80,kept,6,1.1 sick:80,stopped,6,1.2 early:80,serving,4,1.3"
      .. " dead:80,stopped,4,1.4"
    assert.same({ "kept sick early", "dead", "" }, groups(given))
    given.peers, given.births = "kept ready", "1.1 1.5"
    assert.same({ "kept ready sick", "early dead", "" }, groups(given))
  end)

  it("keeps a covered request's sessions only on draining pods from before the change", function()
    local given = { peers = "a", births = "1.1", draining = "d e", listed = "a", cutoff = 5 }
    given.removed, given.rules = "d:80,serving,4,3.2 e:80,serving,7,6.3", "sticky"
    assert.same({ "a", "", "d" }, groups(given))
  end)

  it("reads an IPv6 address with or without ingress-nginx's brackets", function()
    for _, listed in ipairs({ "fd00::1:80", "[fd00::1]:80" }) do
      local given = { peers = "[fd00::2]:80", listed = listed, last_resort = "fd00::1" }
      assert.same({ "[fd00::2]", "[fd00::1]", "" }, groups(given))
    end
  end)
end)
