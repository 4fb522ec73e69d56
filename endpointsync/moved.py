"""Keeps the import paths of release 0.1.0 working. Each gives the module that it has become."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "api": "cluster.api",
    "audit": "runtime.audit",
    "backend": "compute.backend",
    "binding": "compute.binding",
    "catalog": "compute.catalog",
    "controller": "cluster.own_pod",
    "credentials": "cluster.credentials",
    "engine": "runtime.engine",
    "events": "cluster.events",
    "explain": "status.explain",
    "gauges": "status.gauges",
    "health": "status.health",
    "logs": "support.logs",
    "memory": "runtime.memory",
    "metrics": "support.metrics",
    "nginx": "dataplane.nginx",
    "objects": "compute.objects",
    "overrides": "config.live",
    "peers": "compute.peers",
    "plane": "dataplane.plane",
    "push": "dataplane.push",
    "reasons": "compute.reasons",
    "report": "status.report",
    "resolve": "compute.resolve",
    "routes": "status.routes",
    "settings": "config.settings",
    "sidecar": "runtime.sidecar",
    "snapshot": "compute.snapshot",
    "store": "compute.cache",
    "timing": "support.timing",
    "watch": "cluster.watch",
    "wire": "support.loopback",
}
_PREFIX = "endpointsync."


class MovedModules:
    """A finder and loader for `sys.meta_path`. It imports nothing until an old path is used."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED:
            return ModuleSpec(name, self)  # type: ignore[arg-type]  # importlib.abc is slow to load
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__
        sys.modules[old] = importlib.import_module(_PREFIX + MOVED[old.removeprefix(_PREFIX)])
