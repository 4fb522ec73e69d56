"""Takes our part out of the ingress-nginx chart's values again."""

import re
from typing import Any

from endpointsync.commands.values_file import at
from endpointsync.commands.yaml_tree import Map
from endpointsync.dataplane.snippets import has_include, include_line

Item = dict[str, Any]

LISTS = ("extraVolumes", "extraVolumeMounts", "extraInitContainers", "extraContainers")
_NAMES = ("endpointsync", "endpointsync-install", "endpointsync-config")


def drop(parent: Item, key: str) -> None:
    """Takes out a key that we have emptied, or gives it back what it had before we filled it."""
    if isinstance(parent, Map) and key in parent.earlier:
        parent[key] = parent.earlier[key]
    else:
        del parent[key]


def remove_items(controller: Item, key: str, names: tuple[str, ...]) -> None:
    items = controller.get(key)
    if isinstance(items, list) and items:
        controller[key] = [item for item in items if at(item, "name") not in names]
        if not controller[key]:
            drop(controller, key)


def _exclude(config: Item, plane: str) -> None:
    key, line = f"{plane}-snippet", re.escape(include_line(plane))
    if isinstance(snippet := config.get(key), str) and has_include(snippet, plane):
        own_line = rf"\n[ \t]*{line}[ \t]*$|\A[ \t]*{line}[ \t]*\n"
        config[key] = re.sub(own_line, "", snippet, flags=re.MULTILINE)
        config[key] = re.sub(rf"^([^#\n]*?) ?{line}", r"\1", config[key], flags=re.MULTILINE)
        if not config[key].strip():
            drop(config, key)


def remove(values: Item) -> None:
    controller = values.get("controller")
    if not (isinstance(controller, dict) and controller):
        return
    for key in LISTS:
        remove_items(controller, key, _NAMES)
    if isinstance(config := controller.get("config"), dict) and config:
        _exclude(config, "http")
        _exclude(config, "stream")
        if not config:
            drop(controller, "config")
    if not controller:
        drop(values, "controller")
