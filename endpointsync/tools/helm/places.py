"""Finds the ingress-nginx chart's values among all that a file holds, or refuses to guess."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import other_charts, wrappers
from endpointsync.tools.helm.ours import INSTALLER, is_installed
from endpointsync.tools.helm.wrappers import Wrapper
from endpointsync.tools.helm.yaml_read import at, load, overlay, template_advice

_CHART = "ingress-nginx"
_TOP_KEYS = frozenset(
    {"controller", "defaultBackend", "global", "rbac", "serviceAccount", "podSecurityPolicy"}
    | {"tcp", "udp", "dhParam", "portNamePrefix", "imagePullSecrets", "revisionHistoryLimit"}
    | {"commonLabels", "nameOverride", "fullnameOverride", "namespaceOverride", "enabled"}
)
# Many charts have a `controller`. These keys under it tell ours from the others.
_TELLING_KEYS = ("ingressClassResource", "allowSnippetAnnotations", "electionID")
_NO_CONTROLLER = (
    "these are not ingress-nginx's values: they have keys that it lacks, and no `controller`; if"
    " it is a subchart, put `controller: {}` under its name or alias"
)
_ONLY_OTHER_CHARTS = (
    "endpointsync works only with ingress-nginx; if that is a subchart here, put `controller: {}`"
    " under its name or alias"
)


@dataclass(frozen=True)
class Place:
    """Where the chart's values are or, unless it is certain, where the user may say they are."""

    wrapper: Wrapper
    keys: tuple[str, ...]  # from the wrapper's values, through any umbrella charts
    values: Any  # what is there, with the computed values beneath
    is_certain: bool
    other_chart: str  # what shows that the values are for another chart, if anything does

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.wrapper.name, *self.keys])) or "."


def held_documents(documents: list[Any], wrapper: Wrapper) -> list[Any]:
    """The first has the values."""
    values = at(documents, *wrapper.keys)
    found = [values]
    if wrapper.is_text and isinstance(values, str):
        found = load(values, wrapper.name, wrapper.way_for_a_template)
    if any(found[1:]) or not isinstance(found[0], dict | None):
        advice = template_advice(str(values), wrapper.way_for_a_template)
        raise CommandError(f"{wrapper.name} does not hold one map of Helm values{advice}")
    return found


def _has_telling_key(values: Any) -> bool:
    return any(at(values, "controller", key) is not None for key in _TELLING_KEYS)


def _shows_the_chart(values: Any) -> bool:
    return _has_telling_key(values) or is_installed(values)


def _other_chart(values: Any) -> str:
    by_key = "" if _has_telling_key(values) else other_charts.by_key(values)
    return other_charts.by_image(values) or by_key


def _places(wrapper: Wrapper, keys: tuple[str, ...], values: dict[str, Any]) -> Iterator[Place]:
    subcharts = [
        place
        for key, child in values.items()
        if is_installed(child) or (key not in _TOP_KEYS and isinstance(child, dict | None))
        for place in _places(wrapper, (*keys, key), child or {})
    ]
    has_controller, has_only_its_keys = "controller" in values, values.keys() <= _TOP_KEYS
    if keys or not wrapper.name:
        is_named = has_only_its_keys and (not keys or keys[-1].endswith(_CHART))
        is_possible = has_controller
    else:
        is_named = _CHART in wrapper.chart and (has_controller or not subcharts)
        # A fork or a mirror has another name. nginx-ingress is another project's chart.
        is_like_it = "nginx" in wrapper.name + wrapper.chart + wrapper.directory
        is_possible = has_controller and is_like_it and "nginx-ingress" not in wrapper.chart
    is_certain = is_named or _shows_the_chart(values)
    if is_installed(values) or ((is_certain or is_possible) and not wrapper.obstacle):
        yield Place(wrapper, keys, values, is_certain, _other_chart(values))
    yield from subcharts


def _refusal(cause: str, places: list[Place]) -> CommandError:
    choices = [f"  --path {shlex.quote(place.name)}" for place in places]
    return CommandError("\n".join([f"{cause}. To go on, choose from:", *choices]))


def _named(places: list[Place], name: str) -> Place:
    found = [place for place in places if place.name == name]
    if len(found) > 1:
        raise CommandError(f"{name} is in this file more than once; edit one document at a time")
    if not found:
        hint = "a subchart needs `controller: {}` under its alias"
        raise _refusal(f"--path {name} is not a place for the chart's values ({hint})", places)
    return found[0]


def _candidates(documents: list[Any], computed: Any) -> list[Place]:
    """Every place that has ours, and every other that may be the chart's. There is at least one."""
    found = list(wrappers.find(documents))
    searches = [(wrapper, computed) for wrapper in found]
    searches += [(wrapper, {}) for wrapper in wrappers.whole_documents(documents)]
    by_keys: dict[wrappers.Keys, Place] = {}
    has_ours = INSTALLER in str(documents)
    for wrapper, beneath in searches:
        try:
            values = overlay(beneath, held_documents(documents, wrapper)[0] or {})
        except CommandError:
            if has_ours and INSTALLER not in str(at(documents, *wrapper.keys)):
                continue  # Other values that we cannot read must not stop an upgrade or a removal.
            raise
        for place in _places(wrapper, (), values):
            by_keys.setdefault((*wrapper.keys, *place.keys), place)
    places = list(by_keys.values())
    if ours := [each for each in places if is_installed(each.values) or not each.other_chart]:
        return ours
    if places:
        causes = [f"{each.name}: " * (each.name != ".") + each.other_chart for each in places]
        raise CommandError("\n".join([*causes, _ONLY_OTHER_CHARTS]))
    advice = "\n".join(f"{h.name.partition(':')[0]} {h.advice}" for h in found if h.name)
    raise CommandError(advice or wrappers.other_kind(documents) or _NO_CONTROLLER)


def choose(documents: list[Any], computed: Any, paths: list[str], removing: bool) -> list[Place]:
    places = _candidates(documents, computed)
    if paths:
        return [_named(places, name) for name in dict.fromkeys(paths)]
    if removing:
        installed = [place for place in places if is_installed(place.values)]
        if len(installed) > 1:
            raise _refusal("endpointsync is in more than one place", installed)
        return installed or [place for place in places if place.is_certain]
    if computed:  # with its defaults, each instance of the chart shows itself
        places = [place for place in places if _shows_the_chart(place.values)] or places
    is_sure = len(places) == 1 and places[0].is_certain
    doubts = [] if is_sure else ["cannot be sure which values are ingress-nginx's"]
    doubts += sorted(
        {
            f"our lists and snippets would replace any in {place.wrapper.unseen}; if it has extra"
            " volumes, mounts, containers or a snippet, run this on that file instead"
            for place in places
            if place.wrapper.unseen and not (computed or is_installed(place.values))
        }
    )
    if doubts:
        raise _refusal("; ".join(doubts), places)
    return places
