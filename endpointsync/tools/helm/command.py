"""Runs `endpointsync helm-values`, which adds endpointsync to the ingress-nginx chart's values.

It reads the user's files, finds the chart's values in them, adds or removes endpointsync's part
("ours"), and prints the user's text with only those edits. It writes no file.

A *location* is where one instance of the chart has its values. A *source* is what holds them: a
plain file, or a field of a resource such as a Flux HelmRelease. `computed` is the output of `helm
get values --all`, if the user has given it. The *effective* values are what the chart will see,
from all the sources that are known.
"""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import (
    chart,
    input_files,
    locations,
    our_values,
    warn,
    warnings,
    yaml_edit,
)
from endpointsync.tools.helm.locations import Location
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
        our_values.drop(parent, key)
    return parent


@contextlib.contextmanager
def _changing(documents: list[Any], location: Location) -> Iterator[dict[str, Any]]:
    """Yields a copy of the chart's values for the caller to change, and then writes it back into
    `documents`. If the source holds the values as YAML in a string, that string is edited."""
    source = location.source
    if source.is_text and (given := at(documents, *source.keys)) and isinstance(given, dict):
        key = source.keys[-1]
        raise CommandError(
            f"{source.name} must be text, but is a map; write `{key}: |` in place of `{key}:`"
        )
    document, *empty = locations.documents_in(documents, source)
    yield (values := deepcopy(at(document, *location.keys) or {}))
    document = _put(document, location.keys, values)
    for part, key in warnings.large_numbers(document):
        warn(f"Helm reads {key}: {part[key]} as a float; put it in quotes")
    if source.is_text:
        document = yaml_edit.edit(at(documents, *source.keys) or "", [document, *empty])
    _put(documents, source.keys, document)


def _without_empties(value: Any) -> Any:
    if not isinstance(value, dict):
        return None if isinstance(value, str) and not value.strip() else value
    return {key: kept for key in value if (kept := _without_empties(value[key]))}


def _users_own(computed: Any, values: dict[str, Any]) -> Any:
    """Returns the values without ours and without empty ones. Adding ours must not change this."""
    our_values.remove(own := deepcopy(overlay(computed, values)))
    return _without_empties(own)


def _warn_of_other_files(lists: list[str]) -> None:
    if lists:
        warn(
            f"Helm does not merge lists, and ours are now in {', '.join(lists)}: these replace the"
            " same lists of an earlier values file, and those of a later file or a patch replace"
            " these; if you give Helm several files, run this on all of them, in the same order"
        )


def _install(values: dict[str, Any], computed: Any, location: Location, options: Namespace) -> None:
    """Adds ours to `values`, or updates it, and prints the warnings that apply.

    An obstacle stops a first install. If ours is already there, it gives only a warning, so that
    the user can still upgrade.
    """
    source, before = location.source, _users_own(computed, values)
    layers = (location.values, computed, source.parameters, location.keys)
    effective, had_ours = chart.effective(*layers), our_values.lists_with_ours(values)
    is_first = not our_values.is_installed(effective)
    overridden = [
        f"the parameter {name} would override ours; move it into the values"
        for name in source.parameters
        if chart.overrides_ours(name, location.keys)
    ]
    for obstacle in filter(None, [*overridden, chart.obstacle(effective), location.other_chart]):
        if is_first:
            raise CommandError(obstacle)
        warn(obstacle)
    mode = options.mode or ("shadow" if is_first else None)
    qos_class = chart.qos_class(effective) if chart.sets_resources(*layers) else None
    sidecar = our_values.add(values, options, mode, effective, qos_class)
    if _users_own(computed, values) != before:
        raise CommandError("cannot add ours without changing some of your values")
    if is_first and not options.mode:
        warn("it starts in shadow mode, which changes no traffic; later, add --mode enforce")
    if our_values.is_in_chroot(values) and not chart.sets_chroot(effective):
        warn(
            "our mount stays under /chroot, as these values do not set controller.image.chroot;"
            " if the controller has left the chroot image, set that to false and run this again"
        )
    _warn_of_other_files([key for key in our_values.lists_with_ours(values) if key not in had_ours])
    if is_first and not computed and source.unseen:
        warn(f"these lists and snippets replace any in {source.unseen}")
    elif is_first and not computed and location.keys:
        warn(
            "unless this is the umbrella chart's own values.yaml, these lists and snippets replace"
            " any in it; to keep them, append the output of `helm get values --all`"
        )
    version = "" if location.keys else source.version
    for warning in warnings.about(overlay(effective, values), sidecar, version):
        warn(warning)


def helm_values(options: Namespace) -> int:
    if options.remove and (options.kind or options.stream or options.metrics or options.mode):
        raise CommandError("--remove takes out all of endpointsync, so it goes only with --path")
    user_input, was_there = input_files.read(options.files), False
    for location in locations.choose(
        user_input.documents, user_input.computed, options.paths, options.remove
    ):
        with _changing(user_input.documents, location) as values:
            if options.remove:
                before = deepcopy(values)
                our_values.remove(values)
                was_there |= values != before
            else:
                _install(values, at(user_input.computed, *location.keys), location, options)
            for part, key in warnings.large_numbers(values) if user_input.is_export else ():
                # In the output of `helm get values`, such a number came from --set, which reads it
                # as an integer. From a file Helm would read it as a float, so it gets quotes.
                part[key] = str(part[key])
    if options.remove and not was_there:
        warn("endpointsync is not in these values, so they are unchanged")
    elif not any(user_input.documents):
        warn("no values are left; `helm upgrade` needs --reset-values, or it keeps the old ones")
    text = yaml_edit.edit(user_input.text, user_input.documents)
    sys.stdout.buffer.write((text if text.strip() else "{}\n").encode(user_input.encoding))
    return 0
