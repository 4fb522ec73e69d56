"""Finds the ingress-nginx chart's values among all that a file holds, or refuses to guess."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError, yaml_tree
from endpointsync.commands.values_file import at, overlay, yaml_errors
from endpointsync.commands.values_holders import Holder, holders

_CHART = "ingress-nginx"
_TOP_KEYS = frozenset(
    {"controller", "defaultBackend", "global", "rbac", "serviceAccount", "podSecurityPolicy"}
    | {"tcp", "udp", "dhParam", "portNamePrefix", "imagePullSecrets", "revisionHistoryLimit"}
    | {"commonLabels", "nameOverride", "fullnameOverride", "namespaceOverride"}
)
# Many charts have a `controller`. These keys under it tell ours from the others.
_TELLING_KEYS = ("ingressClassResource", "allowSnippetAnnotations", "electionID")


@dataclass(frozen=True)
class Place:
    """Where the chart's values may be."""

    holder: Holder
    keys: tuple[str, ...]  # from the holder's values, through any umbrella charts
    values: Any  # what is there, with the computed values beneath
    is_likely: bool
    is_certain: bool

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.holder.name, *self.keys])) or "."


def held_values(documents: list[Any], holder: Holder) -> Any:
    values = at(documents, *holder.keys)
    if holder.is_text and isinstance(values, str):
        with yaml_errors(f"cannot read {holder.name}"):
            values, *others = yaml_tree.read(values) or [None]
        if others:
            raise CommandError(f"{holder.name} holds more than one document")
    if not isinstance(values, dict | None):
        raise CommandError(f"{holder.name} does not hold a map of Helm values")
    return values


def is_installed(values: Any) -> bool:
    containers = at(values, "controller", "extraInitContainers")
    names = [at(each, "name") for each in containers] if isinstance(containers, list) else []
    return "endpointsync-install" in names


def _shows_the_chart(values: Any) -> bool:
    has_key = any(at(values, "controller", key) is not None for key in _TELLING_KEYS)
    return has_key or is_installed(values)


def _subcharts(holder: Holder, values: Any, above: tuple[str, ...]) -> Iterator[Place]:
    for key, child in values.items():
        if key in _TOP_KEYS or not isinstance(child, dict | None):
            continue
        keys, child = (*above, key), child or {}
        deeper = [place for place in _subcharts(holder, child, keys) if place.is_likely]
        is_named = key.endswith(_CHART) and not deeper
        is_likely = is_named or "controller" in child
        yield Place(holder, keys, child, is_likely, is_named or _shows_the_chart(child))
        yield from deeper


def _places(holder: Holder, values: dict[str, Any]) -> list[Place]:
    subcharts = list(_subcharts(holder, values, ()))
    is_umbrella = any(place.is_likely for place in subcharts)
    if holder.name:
        fits = "controller" in values or not is_umbrella
        is_ours = _CHART in holder.chart and fits
        # A fork or a mirror has another name, but so has every other chart with a controller.
        is_likely = is_ours or ("nginx" in holder.chart + holder.name and fits)
    else:
        is_likely = is_ours = "controller" in values or values.keys() <= _TOP_KEYS
    shows = _shows_the_chart(values)
    return [Place(holder, (), values, is_likely or shows, is_ours or shows), *subcharts]


def _refusal(cause: str, places: list[Place]) -> CommandError:
    choices = [f"  --path {shlex.quote(place.name)}" for place in places]
    return CommandError("\n".join([f"{cause}; choose from:", *choices]))


def _named(places: list[Place], name: str) -> Place:
    found = [place for place in places if place.name == name]
    if len(found) > 1:
        raise CommandError(f"{name} is in this file more than once; edit one document at a time")
    if not found:
        hint = "a subchart without values needs a line such as `alias: {}` first"
        raise _refusal(f"--path {name} is not a place for the chart's values ({hint})", places)
    return found[0]


def choose(documents: list[Any], computed: Any, paths: list[str], removing: bool) -> list[Place]:
    places = []
    for holder in holders(documents):
        places += _places(holder, overlay(computed, held_values(documents, holder) or {}))
    if not places:
        raise CommandError(
            "found no Helm values: no plain values, and no HelmRelease, Application, HelmChart or"
            " HelmChartConfig; for rendered manifests, use the Kustomize components"
        )
    if paths:
        return [_named(places, name) for name in dict.fromkeys(paths)]
    if removing:
        installed = [place for place in places if is_installed(place.values)]
        if len(installed) > 1:
            raise _refusal("endpointsync is in more than one place", installed)
        return installed or [place for place in places if place.is_certain]
    likely = [place for place in places if place.is_likely]
    if computed:  # with its defaults, each instance of the chart shows itself
        likely = [place for place in places if _shows_the_chart(place.values)] or likely
    if len(likely) != 1 or not likely[0].is_certain:
        raise _refusal("cannot be sure which values are ingress-nginx's", likely or places)
    (place,) = likely
    if place.holder.unseen and not (computed or is_installed(place.values)):
        cause = (
            f"our lists and snippets would replace any in {place.holder.unseen}; if it has some,"
            " run this on that file instead, or else confirm"
        )
        raise _refusal(cause, likely)
    return likely
