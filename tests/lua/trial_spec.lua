local fixtures = require("tests.lua.fixtures")

local N = "n:80"
local nginx = require("tests.lua.nginx")

-- A worker, with its own copy of the modules and of a backend that has the early pod N.
local function new_worker()
  local worker, backend, admitted = nginx.new_worker(), { name = "web", misses = 0 }, nil
  local trial, in_flight = worker.trial, worker.in_flight
  function worker.follow(given)
    local before = backend.view
    backend.view = fixtures.view(given)
    trial.follow(backend, before, backend.view)
  end
  function worker.admits(key)
    local request = nginx.new_request(worker)
    local is_admitted = not backend.on_trial[N] or trial.admit(request, backend, N, key)
    admitted = request.counted_try or admitted
    return is_admitted
  end
  function worker.hears(has_answered)
    trial.conclude(admitted, has_answered)
    in_flight.finish(admitted)
  end
  function worker.hears_of_another(has_answered)
    trial.compare(backend, has_answered)
  end
  worker.follow({ peers = "a n", listed = "a" })
  return worker
end

describe("a pod on trial", function()
  local one, other

  before_each(function()
    nginx.start()
    one, other = new_worker(), new_worker()
  end)

  it("has one request in all workers, until it has answered", function()
    assert.same({ true, false, false }, { one.admits(), one.admits(), other.admits() })
    one.hears(true)
    assert.same({ true, true, true }, { one.admits(), other.admits(), other.admits() })
  end)

  it("has twice as many each second, and one again after a failure", function()
    local function admitted()
      local count = 0
      for _ = 1, 20 do
        count = count + (one.admits() and 1 or 0)
      end
      return count
    end
    local counts = {}
    for second = 0, 3 do
      nginx.set_time(1000 + second)
      counts[#counts + 1] = admitted()
    end
    assert.same({ 1, 1, 2, 4 }, counts) -- none of them has ended, so 1, 2, 4 and 8 at a time
    one.hears(false)
    assert.equal(0, admitted())
  end)

  it("keeps each key that it has had, when its allowance is used up", function()
    one.admits("j")
    nginx.set_time(1001)
    one.admits("k")
    assert.same({ true, true, false }, { other.admits("j"), other.admits("k"), other.admits("l") })
  end)

  it("stays on trial while another pod answers anybody in any worker", function()
    one.admits()
    one.hears(false)
    other.hears_of_another(true)
    for _ = 1, 10 do
      one.hears_of_another(false)
    end
    assert.is_false(one.admits())
    nginx.set_time(1001)
    one.hears_of_another(false)
    assert.is_true(one.admits())
  end)

  it("takes all requests with the key of that one, but not after a failure", function()
    assert.same({ true, true, false }, { one.admits("k"), other.admits("k"), other.admits("j") })
    one.hears(false)
    assert.is_false(other.admits("k"))
  end)

  it("keeps a session that it has from another replica, unless it has failed here", function()
    assert.same({ true, false, true }, { one.admits(), other.admits(), other.admits(true) })
    one.hears(false)
    assert.is_false(other.admits(true))
  end)

  it("pauses for longer after each failure", function()
    local times = {}
    for second = 0, 100 do
      nginx.set_time(1000 + second)
      if one.admits() then
        times[#times + 1] = second
        one.hears(false)
      end
    end
    assert.same({ 0, 2, 6, 14, 30, 60, 90 }, times)
  end)

  it("gets another request if the worker with the first has died", function()
    assert.is_true(one.admits())
    one.is_dead = true
    nginx.repair(other)
    assert.is_true(other.admits())
  end)

  it("gets its share while the other pods fail too", function()
    one.admits()
    one.hears(false)
    for _ = 1, 3 do
      assert.is_false(one.admits())
      one.hears_of_another(false)
    end
    assert.is_true(one.admits())
    one.hears_of_another(true)
    assert.is_false(one.admits())
  end)

  it("pauses only once for requests that fail together", function()
    one.admits()
    nginx.set_time(1001)
    other.admits()
    one.hears(false)
    other.hears(false)
    nginx.set_time(1003)
    assert.is_true(one.admits())
  end)

  it("is done once it is listed, even if a later post lacks it", function()
    one.admits()
    one.hears(false)
    for _, listed in ipairs({ "a n", "a" }) do
      one.follow({ peers = "a n", listed = listed })
      assert.is_true(one.admits())
    end
  end)

  it("starts afresh after it has left the list", function()
    one.admits()
    one.hears(true)
    one.follow({ peers = "a", listed = "a" })
    one.follow({ peers = "a n", listed = "a" })
    assert.same({ true, false }, { one.admits(), one.admits() })
  end)
end)
