"""`endpointsync helm-values`: adds us to a user's values for the ingress-nginx chart.

Helm replaces lists and strings, so a second values file would erase the user's own. This edits
theirs instead, wherever they keep it.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from endpointsync.commands import (
    CommandError,
    values_controller,
    values_file,
    values_ours,
    values_places,
    values_removal,
    yaml_edit,
)
from endpointsync.commands.values_file import Input, at, overlay
from endpointsync.commands.values_holders import Keys, parameter_values
from endpointsync.commands.values_ours import Options
from endpointsync.commands.values_places import Place
from endpointsync.commands.yaml_tree import Bare, same
from endpointsync.config.settings import Settings

Item = dict[str, Any]
_OUR_KEYS = rf"controller\.({'|'.join(values_removal.LISTS)}|config\.(http|stream)-snippet)\b"


def _descend(parent: Any, keys: Keys, change: Callable[[Any], Any]) -> Any:
    """Changes the value at a path. Maps on the way are made, and dropped if they become empty."""
    if not keys:
        return change(parent)
    key, parent = keys[0], {} if parent is None else parent
    if isinstance(key, int):
        parent[key] = _descend(parent[key], keys[1:], change)
        return parent
    if not isinstance(parent, dict):
        raise CommandError(f"what holds {key} in your file must be a map")
    before = copy.deepcopy(parent.get(key))
    after = _descend(parent.get(key), keys[1:], change)
    if after or before:
        parent[key] = after
    if before and not after:
        values_removal.drop(parent, key)
    return parent


def _change(documents: list[Any], place: Place, change: Callable[[Item], None]) -> None:
    def in_chart(values: Item | None) -> Item:
        change(values := {} if values is None else values)
        return values

    def in_holder(held: Any) -> Any:
        values = _descend(values_places.held_values(documents, place.holder), place.keys, in_chart)
        if not place.holder.is_text:
            return values
        with values_file.yaml_errors(f"cannot change {place.holder.name}"):
            return yaml_edit.edit(held or "", [values])

    _descend(documents, place.holder.keys, in_holder)


def _effective(place: Place, computed: Item) -> Item:
    """Computed values have the chart's defaults in them already, less those that were removed."""
    has_defaults = at(computed, *place.keys, "controller", "image")
    given = {key: value for key, value in place.values.items() if value is not None}
    values = overlay({} if has_defaults else values_controller.DEFAULTS, given)
    for parameter in parameter_values(place.holder):
        values = overlay(values, at(parameter, *place.keys) or {})
    return dict(copy.deepcopy(values))


def _large_numbers(values: Item) -> Iterator[tuple[Item, str]]:
    """Helm reads 1048576 from a file as a float, which the chart prints as 1.048576e+06."""
    for section in ("config", "podAnnotations", "extraArgs"):
        settings = at(values, "controller", section)
        for key, value in settings.items() if isinstance(settings, dict) else ():
            if isinstance(value, Bare) and re.fullmatch(r"[1-9]\d{6,}", value):
                yield settings, key


def _quote_large_numbers(values: Item) -> None:
    for settings, key in _large_numbers(values):
        settings[key] = str(settings[key])


def _install(source: Input, place: Place, options: Options) -> list[str]:
    """Returns the warnings."""
    for name in place.holder.parameters:
        if re.match("".join(re.escape(f"{key}.") for key in place.keys) + _OUR_KEYS, name):
            raise CommandError(f"the parameter {name} would override ours; move it into the values")
    effective = _effective(place, source.computed)
    warnings = [
        values_controller.version_warning(effective, "" if place.keys else place.holder.version),
        values_controller.token_warning(effective),
    ]
    if not (source.computed or values_places.is_installed(effective)):
        if place.holder.unseen:
            warnings.append(f"these lists and snippets replace any in {place.holder.unseen}")
        elif place.keys:
            warnings.append(
                "unless this is the umbrella chart's own values.yaml, these lists and snippets"
                " replace any in it; to keep them, append the output of `helm get values --all`"
            )

    def add(values: Item) -> None:
        values_ours.add(values, options, effective)
        for settings, key in _large_numbers(values):
            warnings.append(f"Helm reads {key}: {settings[key]} as a float; put it in quotes")

    _change(source.documents, place, add)
    return warnings


def _remove(source: Input, places: list[Place]) -> list[str]:
    before = copy.deepcopy(source.documents)
    for place in places:
        _change(source.documents, place, values_removal.remove)
    if same([each or None for each in before], [each or None for each in source.documents]):
        return ["endpointsync is not in these values, so they are unchanged"]
    if not any(source.documents):
        return ["no values are left; `helm upgrade` needs --reset-values, or it keeps the old ones"]
    return []


def merge(values: Item, image: str | None, kind: str | None, stream: bool, metrics: bool) -> None:
    """Adds us to plain values, in place."""
    (place,) = values_places.choose([values], {}, [], removing=False)
    options, effective = Options(image, kind, stream, metrics), _effective(place, {})
    _change([values], place, lambda chart: values_ours.add(chart, options, effective))


def helm_values(
    _: Settings,
    files: list[str],
    image: str | None,
    kind: str | None,
    stream: bool,
    metrics: bool,
    mode: str | None = None,
    paths: list[str] | None = None,
    remove: bool = False,
) -> int:
    if remove and (kind or stream or metrics or mode):
        raise CommandError("--remove takes out all of endpointsync, so it goes only with --path")
    source = values_file.read(files)
    places = values_places.choose(source.documents, source.computed, paths or [], remove)
    warnings = _remove(source, places) if remove else []
    for place in places:
        if source.is_export:  # such a number came from --set, which reads it as an integer
            _change(source.documents, place, _quote_large_numbers)
        if not remove:
            warnings += _install(source, place, Options(image, kind, stream, metrics, mode))
    if source.layers > 1:
        warnings.append(f"{source.layers} sets of values became one, without the later comments")
    text = source.changed_text()
    for warning in dict.fromkeys(filter(None, warnings)):
        print(f"endpointsync: warning: {warning}", file=sys.stderr)
    sys.stdout.buffer.write(text.encode())
    return 0
