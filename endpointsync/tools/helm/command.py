"""Runs `endpointsync helm-values`, which adds endpointsync to the ingress-nginx chart's values.

It reads the user's files, finds the chart's values in them, adds or removes endpointsync's part
("ours"), and prints the user's text with only those edits. It writes no file.

A *place* is where one instance of the chart has its values. A *wrapper* is what holds them: a plain
file, or a field of a resource such as a Flux HelmRelease. `computed` is the output of `helm get
values --all`, if the user has given it. The *effective* values are what the chart will see, from
all the sources that are known.
"""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import chart, files, ours, places, warn, warnings, yaml_edit
from endpointsync.tools.helm.places import Place
from endpointsync.tools.helm.yaml_read import at, overlay


def _put(parent: Any, keys: tuple[str | int, ...], value: Any) -> Any:
    """Sets the value at a path. Maps on the way are made, and dropped if they become empty."""
    if not keys:
        return value
    key, parent = keys[0], {} if parent is None else parent
    if isinstance(key, str) and not isinstance(parent, dict):
        raise CommandError(f"what holds {key} in your file must be a map")
    was_filled = bool(at(parent, key))
    child = _put(at(parent, key), keys[1:], value)
    if child or isinstance(key, int):
        parent[key] = child
    elif was_filled:
        ours.drop(parent, key)
    return parent


@contextlib.contextmanager
def _changing(documents: list[Any], place: Place) -> Iterator[dict[str, Any]]:
    """Yields a copy of the chart's values for the caller to change, and then writes it back into
    `documents`. If the wrapper holds the values as YAML in a string, that string is edited."""
    wrapper = place.wrapper
    if wrapper.is_text and (given := at(documents, *wrapper.keys)) and isinstance(given, dict):
        key = wrapper.keys[-1]
        raise CommandError(
            f"{wrapper.name} must be text, but is a map; write `{key}: |` in place of `{key}:`"
        )
    held, *empty = places.held_documents(documents, wrapper)
    yield (values := deepcopy(at(held, *place.keys) or {}))
    held = _put(held, place.keys, values)
    for part, key in warnings.large_numbers(held):
        warn(f"Helm reads {key}: {part[key]} as a float; put it in quotes")
    if wrapper.is_text:
        held = yaml_edit.edit(at(documents, *wrapper.keys) or "", [held, *empty])
    _put(documents, wrapper.keys, held)


def _without_empties(value: Any) -> Any:
    if not isinstance(value, dict):
        return None if isinstance(value, str) and not value.strip() else value
    return {key: kept for key in value if (kept := _without_empties(value[key]))}


def _users_own(computed: Any, values: dict[str, Any]) -> Any:
    """Returns the values without ours and without empty ones. Adding ours must not change this."""
    ours.remove(own := deepcopy(overlay(computed, values)))
    return _without_empties(own)


def _warn_of_other_files(lists: list[str]) -> None:
    if lists:
        warn(
            f"Helm does not merge lists, and ours are now in {', '.join(lists)}: these replace the"
            " same lists of an earlier values file, and those of a later file or a patch replace"
            " these; if you give Helm several files, run this on all of them, in the same order"
        )


def _install(values: dict[str, Any], computed: Any, place: Place, options: Namespace) -> None:
    """Adds ours to `values`, or updates it, and prints the warnings that apply.

    An obstacle stops a first install. If ours is already there, it gives only a warning, so that
    the user can still upgrade.
    """
    wrapper, before = place.wrapper, _users_own(computed, values)
    sources = (place.values, computed, wrapper.parameters, place.keys)
    effective, had_ours = chart.effective(*sources), ours.lists_with_ours(values)
    is_first = not ours.is_installed(effective)
    overridden = [
        f"the parameter {name} would override ours; move it into the values"
        for name in wrapper.parameters
        if chart.overrides_ours(name, place.keys)
    ]
    for obstacle in filter(None, [*overridden, chart.obstacle(effective), place.other_chart]):
        if is_first:
            raise CommandError(obstacle)
        warn(obstacle)
    mode = options.mode or ("shadow" if is_first else None)
    qos_class = chart.qos_class(effective) if chart.sets_resources(*sources) else None
    sidecar = ours.add(values, options, mode, effective, qos_class)
    if _users_own(computed, values) != before:
        raise CommandError("cannot add ours without changing some of your values")
    if is_first and not options.mode:
        warn("it starts in shadow mode, which changes no traffic; later, add --mode enforce")
    if ours.is_in_chroot(values) and not chart.sets_chroot(effective):
        warn(
            "our mount stays under /chroot, as these values do not set controller.image.chroot;"
            " if the controller has left the chroot image, set that to false and run this again"
        )
    _warn_of_other_files([key for key in ours.lists_with_ours(values) if key not in had_ours])
    if is_first and not computed and wrapper.unseen:
        warn(f"these lists and snippets replace any in {wrapper.unseen}")
    elif is_first and not computed and place.keys:
        warn(
            "unless this is the umbrella chart's own values.yaml, these lists and snippets replace"
            " any in it; to keep them, append the output of `helm get values --all`"
        )
    version = "" if place.keys else wrapper.version
    for warning in warnings.about(overlay(effective, values), sidecar, version):
        warn(warning)


def helm_values(options: Namespace) -> int:
    if options.remove and (options.kind or options.stream or options.metrics or options.mode):
        raise CommandError("--remove takes out all of endpointsync, so it goes only with --path")
    source, was_there = files.read(options.files), False
    for place in places.choose(source.documents, source.computed, options.paths, options.remove):
        with _changing(source.documents, place) as values:
            if options.remove:
                before = deepcopy(values)
                ours.remove(values)
                was_there |= values != before
            else:
                _install(values, at(source.computed, *place.keys), place, options)
            for part, key in warnings.large_numbers(values) if source.is_export else ():
                # In the output of `helm get values`, such a number came from --set, which reads it
                # as an integer. From a file Helm would read it as a float, so it gets quotes.
                part[key] = str(part[key])
    if options.remove and not was_there:
        warn("endpointsync is not in these values, so they are unchanged")
    elif not any(source.documents):
        warn("no values are left; `helm upgrade` needs --reset-values, or it keeps the old ones")
    text = yaml_edit.edit(source.text, source.documents)
    sys.stdout.buffer.write((text if text.strip() else "{}\n").encode(source.encoding))
    return 0
