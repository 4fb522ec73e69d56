"""Our pure Lua modules under LuaJIT, for the tests that hold them and the Python together."""

import functools

from lupa.luajit21 import LuaRuntime

from tests.lab import ROOT

_RUNTIME = LuaRuntime(unpack_returned_tuples=True)
_RUNTIME.execute(
    """
    local root = ...
    table.insert(package.loaders, function(name)
      return loadfile(root .. "/" .. name:gsub("^cjson%.", ""):gsub("%.", "/") .. ".lua")
    end)
    """,
    str(ROOT / "lua"),
)


@functools.cache
def module(name):
    return _RUNTIME.eval(f'require("cjson.endpointsync.{name}")')


def table(value):
    return _RUNTIME.table_from(value, recursive=True)


def view(entry, listed, cutoffs=None, **settings):
    """What view.lua makes of an entry. A covered request has the two `cutoffs`."""
    endpoints = [dict(zip(("address", "port"), p.split(":"), strict=True)) for p in listed.split()]
    fields = table({name: value for name, value in entry._asdict().items() if value})
    if cutoffs:
        is_listed = table(dict.fromkeys(listed.split(), True))
        records = module("pick.covered_pods").records(fields, is_listed)
        cutoffs = table({"records": records, "born_before": cutoffs[0], "left_from": cutoffs[1]})
    return module("pick.view")(fields, table({"endpoints": endpoints, **settings}), cutoffs)
