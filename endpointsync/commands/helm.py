"""`endpointsync helm-values`: adds us to a user's values for the ingress-nginx chart.

Helm replaces lists and strings, so a second values file would erase the user's own. What is
already there wins, our own containers included, so the command can run on its own output.
"""

import sys
from typing import Any, TypeVar

from endpointsync.commands import CommandError, values_file
from endpointsync.commands.install import has_include, include_line
from endpointsync.config.settings import Settings

T = TypeVar("T", dict[str, Any], list[Any])
Item = dict[str, Any]

_LUA_DIR, _CONFIG_DIR = "/etc/nginx/lua/cjson", "/etc/endpointsync"
_SIDECAR, _INSTALLER = "endpointsync", "endpointsync-install"
_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 101,
    "runAsGroup": 82,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def _part(parent: Item, key: str, empty: T) -> T:
    if parent.get(key) is None:
        parent[key] = empty
    found = parent[key]
    if not isinstance(found, type(empty)):
        kind = "a map" if isinstance(empty, dict) else "a list"
        raise CommandError(f"{key} in your values must be {kind}")
    return found


def _find(items: list[Any], name: str) -> Item | None:
    return next((i for i in items if isinstance(i, dict) and i.get("name") == name), None)


def _add(parent: Item, key: str, item: Item) -> Item:
    """Makes sure that a list has an item of this name, with at least these fields."""
    items = _part(parent, key, list[Any]())
    if (found := _find(items, item["name"])) is None:
        items.append(found := {})
    if "value" not in found and "valueFrom" not in found:
        found.update({field: value for field, value in item.items() if field not in found})
    return found


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "on", "y")


def _container(controller: Item, key: str, name: str, command: str, image: str | None) -> Item:
    container = _add(controller, key, {"name": name})
    container["image"] = image or container.get("image")
    if not container["image"]:
        raise CommandError("--image is needed: the endpointsync image that you have built")
    # docs/performance.md has the measurements behind these. A CPU limit would only add delay.
    request, limit = ("96Mi", "256Mi") if command == "run" else ("48Mi", "128Mi")
    resources = {"requests": {"cpu": "25m", "memory": request}, "limits": {"memory": limit}}
    defaults = {"args": [command], "securityContext": _SECURITY, "resources": resources}
    _add(controller, key, {"name": name, **defaults})
    _add(container, "volumeMounts", {"name": "endpointsync", "mountPath": _LUA_DIR})
    return container


def _sidecar(controller: Item, image: str | None, kind: str | None) -> Item:
    native = _part(controller, "extraInitContainers", list[Any]())
    plain = _part(controller, "extraContainers", list[Any]())
    is_plain = kind == "plain" if kind else _find(plain, _SIDECAR) is not None
    wrong, right = (native, plain) if is_plain else (plain, native)
    if misplaced := _find(wrong, _SIDECAR):
        wrong.remove(misplaced)
        right.append(misplaced)
    key = "extraContainers" if is_plain else "extraInitContainers"
    sidecar = _container(controller, key, _SIDECAR, "run", image)
    if is_plain:
        sidecar.pop("restartPolicy", None)
    else:
        sidecar["restartPolicy"] = "Always"
    mount = {"name": "endpointsync-config", "mountPath": _CONFIG_DIR, "readOnly": True}
    _add(sidecar, "volumeMounts", mount)
    for name, path in (("POD_NAME", "metadata.name"), ("POD_NAMESPACE", "metadata.namespace")):
        _add(sidecar, "env", {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    _add(sidecar, "env", {"name": "ENDPOINTSYNC_CONFIG_DIR", "value": _CONFIG_DIR})
    return sidecar


def _include(controller: Item, plane: str) -> None:
    config, key = _part(controller, "config", dict[str, Any]()), f"{plane}-snippet"
    snippet = config.get(key) or ""
    if not isinstance(snippet, str):
        raise CommandError(f"{key} in your values must be text")
    if not has_include(snippet, plane):
        config[key] = f"{snippet.rstrip()}\n{include_line(plane)}\n".lstrip("\n")


def _open_metrics(sidecar: Item) -> None:
    address = {"fieldRef": {"fieldPath": "status.podIP"}}
    _add(sidecar, "env", {"name": "POD_IP", "valueFrom": address})
    _add(sidecar, "env", {"name": "ENDPOINTSYNC_HEALTH_ADDR", "value": "[$(POD_IP)]:10271"})
    _add(sidecar, "ports", {"name": "endpointsync", "containerPort": 10271})


def merge(values: Item, image: str | None, kind: str | None, stream: bool, metrics: bool) -> None:
    if "controller" not in values and isinstance(values.get("ingress-nginx"), dict):
        values = values["ingress-nginx"]  # the chart is a dependency of the user's own
    controller = _part(values, "controller", dict[str, Any]())
    _include(controller, "http")
    _add(controller, "extraVolumes", {"name": "endpointsync", "emptyDir": {}})
    live = {"name": "endpointsync", "optional": True}
    _add(controller, "extraVolumes", {"name": "endpointsync-config", "configMap": live})
    picture = controller.get("image")
    root = "/chroot" if isinstance(picture, dict) and _is_true(picture.get("chroot")) else ""
    mount = _add(controller, "extraVolumeMounts", {"name": "endpointsync"})
    mount |= {"mountPath": root + _LUA_DIR, "readOnly": True}

    installer = _container(controller, "extraInitContainers", _INSTALLER, "install", image)
    sidecar = _sidecar(controller, image, kind)
    if stream or values.get("tcp") or values.get("udp"):
        _include(controller, "stream")
        for container in (installer, sidecar):
            _add(container, "env", {"name": "ENDPOINTSYNC_STREAM_PORT", "value": "10272"})
    if metrics:
        _open_metrics(sidecar)
    if not controller["extraContainers"]:
        del controller["extraContainers"]


def helm_values(
    _: Settings, files: list[str], image: str | None, kind: str | None, stream: bool, metrics: bool
) -> int:
    values = values_file.load(files)
    merge(values, image, kind, stream, metrics)
    sys.stdout.buffer.write(values_file.dump(values).encode())
    return 0
