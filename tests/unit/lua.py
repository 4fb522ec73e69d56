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
