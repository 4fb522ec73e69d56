"""Adds endpointsync's part ("ours") to the ingress-nginx chart's values, and takes it out again.

That part is two volumes, a mount in the controller, an init container that installs the Lua module
(the *installer*), the sidecar, and an `include` line in the nginx snippet of each *plane* (http and
stream). our_values.yaml has the defaults. What is already in the values wins over those, including
the user's edits of our containers, so adding can be repeated.

`effective` has the values that the chart will see, from all the sources that are known. A *plain*
sidecar is an ordinary container, and a native one is an init container that keeps running.
"""

import re
from argparse import Namespace
from copy import deepcopy
from pathlib import Path
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.nginx.snippets import has_include, include_line
from endpointsync.tools.helm import chart
from endpointsync.tools.helm.yaml_read import Map, Unquoted, at, load, template_advice

Item = dict[str, Any]
_SIDECAR, INSTALLER = "endpointsync", "endpointsync-install"
(_OURS,) = load(Path(__file__).with_suffix(".yaml").read_text(), "our_values.yaml")
# The default resources of release 0.1.0. Values that have exactly these did not get them from the
# user, so they may be replaced.
_FIRST_RESOURCES = {"requests": {"cpu": "25m", "memory": "96Mi"}, "limits": {"memory": "256Mi"}}


def find(items: Any, name: str) -> Any:
    items = items if isinstance(items, list) else []
    return next((item for item in items if at(item, "name") == name), None)


def is_installed(values: Any) -> bool:
    return find(at(values, "controller", "extraInitContainers"), INSTALLER) is not None


def _part(parent: Item, key: str, kind: type) -> Any:
    """Returns `parent[key]`, after creating it if it is missing. It must be of the type `kind`."""
    if parent.get(key) is None:
        parent[key] = kind()
    if not isinstance(parent[key], kind):
        name = {"dict": "a map", "list": "a list", "str": "text"}[kind.__name__]
        raise CommandError(
            f"{key} in your values must be {name}{template_advice(str(parent[key]))}"
        )
    return parent[key]


def _item(parent: Item, key: str, item: Item) -> Any:
    """Returns the item with this item's name from a list, after adding it if there is none."""
    if not find(_part(parent, key, list), item["name"]):
        parent[key].append(deepcopy(item))
    return find(parent[key], item["name"])


def _fill(parent: Item, part: Item) -> None:
    """Adds the keys of `part` that `parent` lacks. In a list of maps, it adds the missing items."""
    for key, value in part.items():
        if isinstance(value, list) and isinstance(value[0], dict):
            for item in value:
                _item(parent, key, item)
        else:
            parent.setdefault(key, deepcopy(value))


def _include(config: Item, plane: str, effective: Item) -> None:
    """Adds our `include` line to the end of the snippet that is in effect, unless it is there."""
    key, line = f"{plane}-snippet", include_line(plane)
    config[key] = at(effective, "controller", "config", key)
    if not (snippet := _part(config, key, str)).strip():
        config[key] = line + "\n"
    elif not has_include(snippet, plane):
        lines = snippet.rstrip("\n")
        config[key] = f"{lines}\n{line}{snippet[len(lines) :]}"


def _container(container: Item, image: str | None, effective: Item, qos_class: str | None) -> None:
    """Completes one of our containers.

    It gets the controller's user, and resources that keep the pod's QoS class as it is. A security
    context or resources that differ from our defaults are the user's choice, and stay.
    """
    container["image"] = image or container.get("image")
    if not container["image"]:
        raise CommandError("--image is needed: the endpointsync image that you have built")
    is_new, had = container.keys() == {"name", "image"}, container.get("resources")
    _fill(container, usual := _OURS[container["name"]])
    if container["securityContext"] in (None, usual["securityContext"]):
        security = usual["securityContext"] | chart.user(effective)
        container["securityContext"] = {key: each for key, each in security.items() if each}
    fixed = {"cpu": "500m", **usual["resources"]["limits"]}
    guaranteed = {"requests": fixed, "limits": fixed}
    by_class = {"BestEffort": None, "Burstable": usual["resources"], "Guaranteed": guaranteed}
    if had in (_FIRST_RESOURCES, *by_class.values()):
        own_class = [name for name, each in by_class.items() if each == had and not is_new]
        container["resources"] = deepcopy(by_class[qos_class or [*own_class, "Burstable"][0]])
        if not container["resources"]:
            del container["resources"]


def is_in_chroot(values: Any) -> bool:
    """Whether our mount in the controller is the one for the chroot image."""
    mount = find(at(values, "controller", "extraVolumeMounts"), _SIDECAR)
    return str(at(mount, "mountPath")).startswith("/chroot/")


def lists_with_ours(values: Any) -> list[str]:
    return [
        key
        for key in chart.LISTS
        if any(find(at(values, "controller", key), name) for name in (_SIDECAR, INSTALLER))
    ]


def add(
    values: Item, options: Namespace, mode: str | None, effective: Item, qos_class: str | None
) -> Any:
    """Adds ours to `values`, or updates it, and returns the sidecar's container.

    An earlier run may have seen values files that this one does not. So our mount stays where it is
    unless the values set chroot. And our containers keep their QoS class if `qos_class` is None,
    which means that the controller's is not known.
    """
    controller = _part(values, "controller", dict)
    has_stream = options.stream or effective.get("tcp") or effective.get("udp")
    for plane in ("http", "stream") if has_stream else ("http",):
        _include(_part(controller, "config", dict), plane, effective)
    was_plain = find(at(effective, "controller", "extraContainers"), _SIDECAR)
    is_plain = options.kind == "plain" if options.kind else was_plain
    # Helm does not merge lists, so a list that is new in these values would hide the one that is in
    # effect from another source. It therefore starts as a copy of that one.
    for key in chart.LISTS:
        if key != "extraContainers" or is_plain or was_plain:
            controller.setdefault(key, deepcopy(at(effective, "controller", key)))
    _fill(controller, _OURS["controller"])
    if (volume := find(controller["extraVolumes"], _SIDECAR)).get("emptyDir") == {}:
        volume |= deepcopy(_OURS["controller"]["extraVolumes"][0])
    is_chroot = chart.is_chroot(effective) if chart.sets_chroot(effective) else is_in_chroot(values)
    if is_chroot is not None:
        path = "/chroot" * is_chroot + _OURS["controller"]["extraVolumeMounts"][0]["mountPath"]
        find(controller["extraVolumeMounts"], _SIDECAR).update(
            mountPath=path, readOnly=Unquoted("true")
        )

    home, other = ("extraInitContainers", "extraContainers")[:: -1 if is_plain else 1]
    installer = _item(controller, "extraInitContainers", {"name": INSTALLER})
    sidecar = _item(controller, home, find(controller.get(other), _SIDECAR) or {"name": _SIDECAR})
    _remove_items(controller, other, _SIDECAR)
    for container in (installer, sidecar):
        _container(container, options.image, effective, qos_class)
        _fill(container, _OURS["stream"] if has_stream else {})
    _fill(sidecar, _OURS["metrics"] if options.metrics else {})
    sidecar["restartPolicy"] = "Always"
    if is_plain:
        del sidecar["restartPolicy"]
    for token in chart.token_mounts(effective):
        if all(at(each, "mountPath") != token["mountPath"] for each in sidecar["volumeMounts"]):
            sidecar["volumeMounts"].append(deepcopy(token))
    if mode:
        variable = _item(sidecar, "env", {"name": "ENDPOINTSYNC_MODE"})
        variable.pop("valueFrom", None)
        variable["value"] = mode
    return sidecar


def drop(parent: Item, key: str) -> None:
    """Takes out a key that we have emptied, or gives it back the empty value that it had."""
    if isinstance(parent, Map) and key in parent.earlier and not parent.earlier[key]:
        parent[key] = parent.earlier[key]
    else:
        del parent[key]


def _remove_items(controller: Item, key: str, *names: str) -> None:
    if any(find(controller.get(key), name) for name in names):
        controller[key] = [item for item in controller[key] if at(item, "name") not in names]
        if not controller[key]:
            drop(controller, key)


def _exclude(config: Item, plane: str) -> None:
    """Takes our `include` out of a snippet, whether it has a line of its own or shares one."""
    key, line = f"{plane}-snippet", re.escape(include_line(plane))
    if isinstance(snippet := config.get(key), str) and has_include(snippet, plane):
        snippet = re.sub(rf"(?m)\n[ \t]*{line}[ \t]*$|\A[ \t]*{line}[ \t]*\n", "", snippet)
        config[key] = re.sub(rf"(?m)^([^#\n]*?) ?{line}", r"\1", snippet)
        if not config[key].strip():
            drop(config, key)


def remove(values: Item) -> None:
    if not (isinstance(controller := values.get("controller"), dict) and controller):
        return
    for key in chart.LISTS:
        _remove_items(controller, key, _SIDECAR, INSTALLER, "endpointsync-config")
    if isinstance(config := controller.get("config"), dict) and config:
        _exclude(config, "http")
        _exclude(config, "stream")
        if not config:
            drop(controller, "config")
    if not controller:
        drop(values, "controller")
