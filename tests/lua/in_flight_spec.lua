local nginx = require("tests.lua.nginx")

local WEB, POD = { name = "web" }, "a:80"

describe("the count of a pod's tries", function()
  local one, other

  local function begin(worker)
    nginx.new_request(worker)
    return (worker.in_flight.begin(WEB, POD))
  end

  local function counts()
    nginx.repair(one)
    nginx.repair(other)
    return { one.in_flight.count(WEB, POD), other.in_flight.count(WEB, POD) }
  end

  before_each(function()
    nginx.start()
    one, other = nginx.new_worker(), nginx.new_worker()
  end)

  it("is the sum over all workers, and a try ends only once", function()
    local tries = { begin(one), begin(one), begin(other) }
    one.in_flight.finish(tries[1])
    one.in_flight.finish(tries[1])
    assert.same({ 2, 2 }, counts())
  end)

  it("keeps a failed try for some seconds", function()
    one.in_flight.finish(begin(one), 4)
    nginx.set_time(1004)
    assert.same({ 1, 1 }, counts())
    nginx.set_time(1005)
    assert.same({ 0, 0 }, counts())
  end)

  it("loses a dead worker's tries, and keeps the others'", function()
    local third = nginx.new_worker()
    local tries = { begin(third), begin(third), begin(other) }
    other.in_flight.finish(begin(other), 4)
    third.is_dead = true
    assert.same({ 2, 2 }, counts())
    other.in_flight.finish(tries[3])
    nginx.set_time(1005)
    assert.same({ 0, 0 }, counts())
  end)

  it("loses a try whose request has ended unseen", function()
    local kept = begin(one)
    coroutine.wrap(begin)(one)
    collectgarbage()
    assert.same({ 1, 1 }, counts())
    one.in_flight.finish(kept)
    assert.same({ 0, 0 }, counts())
  end)
end)
