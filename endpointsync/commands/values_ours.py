"""Adds our part to the ingress-nginx chart's values.

What is already there wins, edits to our own containers included, so it can be repeated.
"""

import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from endpointsync.commands import CommandError, values_controller, values_removal
from endpointsync.commands.values_file import at
from endpointsync.commands.yaml_tree import same
from endpointsync.dataplane.snippets import has_include, include_line

T = TypeVar("T", dict[str, Any], list[Any])
Item = dict[str, Any]

_LUA_DIR, _CONFIG_DIR = "/etc/nginx/lua/cjson", "/etc/endpointsync"
_SIDECAR, _INSTALLER = "endpointsync", "endpointsync-install"
_CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_USUAL_SECURITY = {"runAsNonRoot": True, "runAsUser": 101, "runAsGroup": 82, **_CONFINED}
# Request and limit. docs/performance.md has the measurements behind them.
_MEMORY = {_SIDECAR: ("112Mi", "256Mi"), _INSTALLER: ("48Mi", "128Mi")}
_FIRST_RELEASE = {"requests": {"cpu": "25m", "memory": "96Mi"}, "limits": {"memory": "256Mi"}}
# It halts a rollout whose sidecar cannot start. Any other probe could make a serving pod unready.
_STARTUP_PROBE = {
    "exec": {"command": ["endpointsync", "started"]},
    "periodSeconds": 1,
    "timeoutSeconds": 10,
    "failureThreshold": 300,
}


@dataclass(frozen=True)
class Options:
    image: str | None
    kind: str | None
    stream: bool
    metrics: bool
    mode: str | None = None


def _part(parent: Item, key: str, empty: T) -> T:
    if parent.get(key) is None:
        parent[key] = empty
    found = parent[key]
    if not isinstance(found, type(empty)):
        kind = "a map" if isinstance(empty, dict) else "a list"
        raise CommandError(f"{key} in your values must be {kind}")
    return found


def _find(items: Any, name: str) -> Item | None:
    return next((item for item in items or () if at(item, "name") == name), None)


def _add(parent: Item, key: str, item: Item) -> Item:
    """Makes sure that a list has an item of this name."""
    items = _part(parent, key, list[Any]())
    if (found := _find(items, item["name"])) is None:
        items.append(found := copy.deepcopy(item))
    return found


def _resources(name: str, quality: str) -> Item | None:
    request, limit = _MEMORY[name]
    if quality == "Burstable":  # a CPU limit would only add delay
        return {"requests": {"cpu": "25m", "memory": request}, "limits": {"memory": limit}}
    if quality == "Guaranteed":
        return {key: {"cpu": "500m", "memory": limit} for key in ("requests", "limits")}
    return None


def _follow(container: Item, key: str, wanted: Item | None, defaults: list[Any]) -> None:
    """Sets a field, unless it differs from all our defaults and so is the user's."""
    if any(same(container.get(key), default) for default in [None, *defaults]):
        container[key] = copy.deepcopy(wanted)
        if wanted is None:
            del container[key]


def _container(container: Item, command: str, image: str | None, effective: Item) -> None:
    container["image"] = image or container.get("image")
    if not container["image"]:
        raise CommandError("--image is needed: the endpointsync image that you have built")
    container.setdefault("args", [command])
    security = {"runAsNonRoot": True, **values_controller.user(effective), **_CONFINED}
    _follow(container, "securityContext", security, [_USUAL_SECURITY])
    name = container["name"]
    defaults = [_resources(name, "Burstable"), _resources(name, "Guaranteed"), _FIRST_RELEASE]
    _follow(
        container, "resources", _resources(name, values_controller.quality(effective)), defaults
    )
    _add(container, "volumeMounts", {"name": "endpointsync", "mountPath": _LUA_DIR})


def _place_sidecar(controller: Item, kind: str | None, effective: Item) -> Item:
    was_plain = _find(at(effective, "controller", "extraContainers"), _SIDECAR) is not None
    is_plain = kind == "plain" if kind else was_plain
    key, other = "extraInitContainers", "extraContainers"
    if is_plain:
        key, other = other, key
    _inherit(controller, key, effective)
    if was_plain:
        _inherit(controller, "extraContainers", effective)
    misplaced = _find(controller.get(other), _SIDECAR)
    values_removal.remove_items(controller, other, (_SIDECAR,))
    return _add(controller, key, misplaced or {"name": _SIDECAR})


def _sidecar(controller: Item, options: Options, effective: Item) -> Item:
    sidecar = _place_sidecar(controller, options.kind, effective)
    _container(sidecar, "run", options.image, effective)
    if _find(controller.get("extraContainers"), _SIDECAR):
        sidecar.pop("restartPolicy", None)
    else:
        sidecar["restartPolicy"] = "Always"
    sidecar.setdefault("startupProbe", copy.deepcopy(_STARTUP_PROBE))
    mount = {"name": "endpointsync-config", "mountPath": _CONFIG_DIR, "readOnly": True}
    _add(sidecar, "volumeMounts", mount)
    for token in values_controller.token_mounts(effective):
        if all(at(each, "mountPath") != token["mountPath"] for each in sidecar["volumeMounts"]):
            sidecar["volumeMounts"].append(copy.deepcopy(token))
    for name, path in (("POD_NAME", "metadata.name"), ("POD_NAMESPACE", "metadata.namespace")):
        _add(sidecar, "env", {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    _add(sidecar, "env", {"name": "ENDPOINTSYNC_CONFIG_DIR", "value": _CONFIG_DIR})
    if options.mode:
        variable = _add(sidecar, "env", {"name": "ENDPOINTSYNC_MODE"})
        variable.pop("valueFrom", None)
        variable["value"] = options.mode
    if options.metrics:
        address = {"fieldRef": {"fieldPath": "status.podIP"}}
        _add(sidecar, "env", {"name": "POD_IP", "valueFrom": address})
        _add(sidecar, "env", {"name": "ENDPOINTSYNC_HEALTH_ADDR", "value": "[$(POD_IP)]:10271"})
        _add(sidecar, "ports", {"name": "endpointsync", "containerPort": 10271})
    return sidecar


def _inherit(controller: Item, key: str, effective: Item) -> None:
    """Helm replaces a list, so ours starts as a copy of the one that would be in effect."""
    if key not in controller:
        controller[key] = copy.deepcopy(at(effective, "controller", key))
    _part(controller, key, list[Any]())


def _include(controller: Item, plane: str, effective: Item) -> None:
    config, key = _part(controller, "config", dict[str, Any]()), f"{plane}-snippet"
    snippet = at(effective, "controller", "config", key) or ""
    if not isinstance(snippet, str):
        raise CommandError(f"{key} in your values must be text")
    if not snippet.strip():
        config[key] = include_line(plane) + "\n"
    elif not has_include(snippet, plane):
        lines = snippet.rstrip("\n")
        config[key] = f"{lines}\n{include_line(plane)}{snippet[len(lines) :]}"
    else:
        config[key] = snippet


def _volumes(controller: Item, effective: Item) -> None:
    volume = _add(controller, "extraVolumes", {"name": "endpointsync", "emptyDir": {}})
    if volume.get("emptyDir") == {}:  # on disk, it would block the cluster autoscaler
        volume["emptyDir"] = {"medium": "Memory"}
    live = {"name": "endpointsync", "optional": True}
    _add(controller, "extraVolumes", {"name": "endpointsync-config", "configMap": live})
    root = "/chroot" if values_controller.is_chroot(effective) else ""
    mount = _add(controller, "extraVolumeMounts", {"name": "endpointsync"})
    mount |= {"mountPath": root + _LUA_DIR, "readOnly": True}


def add(values: Item, options: Options, effective: Item) -> None:
    """`effective` is what the chart will see: these values, with all others that we know of."""
    controller = _part(values, "controller", dict[str, Any]())
    _include(controller, "http", effective)
    for key in ("extraVolumes", "extraVolumeMounts", "extraInitContainers"):
        _inherit(controller, key, effective)
    _volumes(controller, effective)
    installer = _add(controller, "extraInitContainers", {"name": _INSTALLER})
    _container(installer, "install", options.image, effective)
    sidecar = _sidecar(controller, options, effective)
    if options.stream or effective.get("tcp") or effective.get("udp"):
        _include(controller, "stream", effective)
        for container in (installer, sidecar):
            _add(container, "env", {"name": "ENDPOINTSYNC_STREAM_PORT", "value": "10272"})
