"""The lab: a real API server, real nginx and pods, for the tests, the benchmarks and the demo.

It runs inside the namespaces that `enter` makes. docs/testing.md describes the variables.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
INSIDE = bool(os.environ.get("LAB_INSIDE"))
TOOLS = ROOT / ".lab" / "tools" / "bin"


def _directory(variable):
    return Path(os.environ[variable]).absolute() if os.environ.get(variable) else None


UPSTREAM = _directory("LAB_UPSTREAM")
UPSTREAM_LUA = _directory("LAB_UPSTREAM_LUA") or (UPSTREAM and UPSTREAM / "etc/nginx/lua")
CHART = _directory("LAB_CHART")
REAL_CONTROLLER = os.environ.get("LAB_CONTROLLER", "") == "real"
if (REAL_CONTROLLER or UPSTREAM_LUA) and not UPSTREAM:
    sys.exit("LAB_CONTROLLER and LAB_UPSTREAM_LUA need LAB_UPSTREAM, the prepared directory")


def enter():
    """Restarts this program inside a lab, unless it is in one."""
    if not INSIDE:
        script = Path(__file__).with_name("enter")
        os.execv(script, [script, sys.executable, *sys.orig_argv[1:]])


def describe():
    if REAL_CONTROLLER:
        return "real: the ingress-nginx controller, with its template and Lua"
    if UPSTREAM:
        return f"real: ingress-nginx's Lua ({UPSTREAM_LUA}); stand-in: the controller"
    return "stand-in: ingress-nginx's Lua and its controller"
