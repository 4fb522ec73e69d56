"""What "Rules first" costs: a request in nginx, and an edit of an Ingress in the sidecar."""

import collections
import statistics
import subprocess
import time
from typing import NamedTuple

from benchmarks.pusher import Pusher, new_routes, pods
from benchmarks.rig import Figures, Rig, progress, spread
from endpointsync.model.changes import MOST_SIZE
from tests.lab.apps import A, App, ingress_with, rule
from tests.lab.process import until
from tests.lab.session import Lab

_ON_THE_HOST = 50  # pending changes
_TURNS, _EDIT_TURNS, _EDITS = 10, 4, 5
_WARM_UP_REQUESTS, _TIMED_REQUESTS = 1000, 2000  # for each case, in each turn
# Adds up each request's time in the balancer module, where all our hooks are. The median of many
# requests leaves out those during which another process had the core.
_STOPWATCH = """
local ffi, balancer = require("ffi"), require("balancer")
ffi.cdef([[int stopwatch_gettime(int clock, int64_t *out) asm("clock_gettime");]])
local MONOTONIC, began, ended = 1, ffi.new("int64_t[2]"), ffi.new("int64_t[2]")
package.loaded.stopwatch = {}
for _, phase in ipairs({ "rewrite", "balance", "log" }) do
  local run = balancer[phase]
  balancer[phase] = function()
    ffi.C.stopwatch_gettime(MONOTONIC, began)
    run()
    ffi.C.stopwatch_gettime(MONOTONIC, ended)
    local ctx, times = ngx.ctx, package.loaded.stopwatch
    ctx.spent = (ctx.spent or 0) + tonumber((ended[0] - began[0]) * 1e9 + ended[1] - began[1])
    local case = phase == "log" and ngx.var.http_case
    if case then
      times[case] = times[case] or {}
      table.insert(times[case], ctx.spent)
    end
  end
end
"""
_TAKE_MEDIANS = """
local medians = {}
for case, times in pairs(package.loaded.stopwatch) do
  table.sort(times)
  medians[case] = { microseconds = times[math.ceil(#times / 2)] / 1000, count = #times }
end
package.loaded.stopwatch = {}
return medians
"""
# wrk mixes the cases at random, so that all of them meet the same worker at the same moments.
_MIX = """
local requests = {}
function init(arguments)
  math.randomseed(os.time())
  for i = 1, #arguments, 3 do
    local headers = { Case = arguments[i], Host = arguments[i + 1] }
    requests[#requests + 1] = wrk.format("GET", arguments[i + 2], headers)
  end
end
function request()
  return requests[math.random(#requests)]
end
"""


class Case(NamedTuple):
    app: str  # each has its own, so that no case finds its backend in the cache more often
    host: str
    path: str = "/users/zoe/profile"  # it starts like the changed paths, and matches none
    has_early_pod: bool = True
    is_covered: bool = False
    is_on_trial: bool = False  # no request has reached the early pod yet


_CASES = {
    # The others are compared with this: no change on its host, and the controller's list.
    "base": Case("base", "base.shop.test", has_early_pod=False),
    "level": Case("level", "level.shop.test", has_early_pod=False),
    "not_covered": Case("free", "free.shop.test"),
    "covered": Case("held", "held.shop.test", "/users/7/profile", is_covered=True),
    "on_trial": Case("new", "new.shop.test", "/users/7/profile", is_covered=True, is_on_trial=True),
    "wildcard": Case("wild", "app.wild.test"),
}


def _tables() -> dict[str, str]:
    hosts = [_CASES[name].host for name in ("level", "not_covered", "covered", "on_trial")]
    few = [(host, f"/users/{n}") for host in hosts for n in range(_ON_THE_HOST)]
    few += [(f"review{n}.wild.test", "/") for n in range(_ON_THE_HOST)]
    others = [(f"other{n}.shop.test", "/") for n in range(MOST_SIZE // 2 - len(few))]
    return {"few": new_routes(few), "full": new_routes(few + others)}


def _time_requests(rig: Rig, count: int) -> dict[str, float]:
    """The median microseconds of each case, over at least so many requests."""
    script = rig.ingress.directory / "mix.lua"
    script.write_text(_MIX)
    command = ["wrk", "-t1", "-c8", "-d1", "-s", script, f"http://127.0.0.1:{rig.ingress.port}/"]
    cases = [word for name, case in _CASES.items() for word in (name, case.host, case.path)]

    def has_enough() -> bool:
        output = subprocess.check_output([*command, "--", *cases])
        assert b"Non-2xx" not in output, output
        return rig.ingress.lua("return #(package.loaded.stopwatch.base or {})")[0] >= count

    until(has_enough, 120)
    (medians,) = rig.ingress.lua(_TAKE_MEDIANS)
    return {name: each["microseconds"] for name, each in medians.items()}


def _check_who_reaches_the_early_pod(rig: Rig) -> None:
    for case in _CASES.values():
        if not case.is_on_trial:
            rig.ingress.responses(case.host, 20)  # these are not covered, and so end its trial
        served = {each.outcome for each in rig.ingress.responses(case.host, 20, case.path)}
        assert (A in served) == (case.has_early_pod and not case.is_covered), (case, served)


def _summary(turns: list[dict[str, float]]) -> Figures:
    figures: Figures = {"base_us": round(statistics.mean(each["base"] for each in turns), 2)}
    for name in list(_CASES)[1:]:
        added = [each[name] - each["base"] for each in turns]
        figures[name] = {
            "added_us": round(statistics.mean(added), 2),
            "error_us": round(statistics.stdev(added) / len(added) ** 0.5, 2),
        }
    return figures


def of_a_request(lab: Lab, scale: float) -> Figures:
    """With 50 pending changes on the request's host, beside few others and in a full table."""
    with lab.pod() as (ingress, sidecar):
        rig, tables = Rig(lab, ingress, sidecar, scale), _tables()
        for number, case in enumerate(_CASES.values()):
            host = "*.wild.test" if case.app == "wild" else case.host
            rig.apps.append(lab.app(case.app, pods(number), host=host))
        ingress.worker_count = 1
        sidecar.install()
        ingress.sync()
        pusher = Pusher(rig)
        turns = collections.defaultdict(list)
        for turn in range(rig.scaled(_TURNS)):
            for number, case in enumerate(_CASES.values()):  # which also renews the lease
                pusher.hold(rig.apps[number], pods(number), A if case.has_early_pod else None)
            rig.renew_workers()  # LuaJIT compiles other code in each worker, by chance
            ingress.lua(_STOPWATCH)
            for name, table in list(tables.items())[:: (-1) ** turn]:
                pusher.push(changes=table)
                _check_who_reaches_the_early_pod(rig)
                _time_requests(rig, _WARM_UP_REQUESTS)
                turns[name].append(_time_requests(rig, _TIMED_REQUESTS))
    return {name: _summary(each) for name, each in turns.items()}


def _with_hosts(rig: Rig, hosts: int) -> list[App]:
    apps = [App(rig.lab.cluster, f"wide{hosts}-{n}", rig.namespace) for n in range(_EDITS)]
    for app in apps:
        rules = [rule(f"h{n}.{app.host}", app.name) for n in range(hosts)]
        app.cluster.create(ingress_with(app.namespace, app.name, rules))
    return apps


def _cpu_until_idle(rig: Rig) -> float:
    readings = [rig.sidecar.cpu_seconds()]
    while len(readings) < 3 or readings[-1] - readings[-2] > 0.003:
        time.sleep(0.3)
        readings.append(rig.sidecar.cpu_seconds())
    return readings[-1]


def _watching(rig: Rig, namespace: str, services: int) -> Rig:
    """Gives this ingress pod a namespace of its own, with so many Services."""
    rig.namespace = rig.lab.cluster.namespace(namespace)
    rig.sidecar.set(watch_namespace=namespace, lease_seconds=300).install()
    rig.ingress.sync()
    rig.grow_and_post(services)
    return rig


def _cpu_for_each_edit(rig: Rig, apps: list[App], guard: Figures) -> float:
    before = _cpu_until_idle(rig)
    for app in apps:
        app.annotate(guard)
        rig.sidecar.knows_of(f"ingress {app.namespace}/{app.name}")  # this asks only nginx
    return (rig.sidecar.cpu_seconds() - before) / len(apps)


def of_an_edit(lab: Lab, scale: float) -> Figures:
    """The sidecar's CPU for a new allow list, until nginx has the change. No controller syncs."""
    seconds = collections.defaultdict(list)
    with lab.pod(0, real=False) as one, lab.pod(1, real=False) as other:
        small = _watching(Rig(lab, *one, scale), "small", 100)
        large = _watching(Rig(lab, *other, scale), "large", 3000)
        few, pending = small.apps[: 4 * _EDITS], large.apps[4 * _EDITS :][: large.scaled(900)]
        narrow, wide = _with_hosts(small, 40), _with_hosts(small, 320)
        for turn in range(small.scaled(_EDIT_TURNS)):
            progress(f"  turn {turn + 1}")
            guard = {"whitelist-source-range": f"10.{turn}.0.0/16"}
            for rig in (small, large):
                rig.become("endpointsync")
            for name, rig, apps in (
                ("one_host", small, few),
                ("large_cluster", large, large.apps[: len(few)]),
                ("hosts_40", small, narrow),
                ("hosts_320", small, wide),
            ):
                seconds[name].append(_cpu_for_each_edit(rig, apps, guard))
            lab.cluster.each(lambda app, guard=guard: app.annotate(guard), pending, 16)
            last = large.apps[-len(few) :]
            seconds["full_table"].append(_cpu_for_each_edit(large, last, guard))
    return {name: spread(each) for name, each in seconds.items()}
