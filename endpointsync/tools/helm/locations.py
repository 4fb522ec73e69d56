"""Finds where a user's file has the ingress-nginx chart's values, for `helm-values`.

A *source* is what holds Helm values: a plain file, or a field of a resource such as a Flux
HelmRelease. The chart's own values are at the top of those or, in an umbrella chart, under the
subchart's name. Each such spot is a *location*. If there are several, or the only one is not
certain, the command does not guess: it lists them, and the user chooses with --path.

"Ours" is endpointsync's part of the values. `computed` is the output of `helm get values --all`, if
the user has given it.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import other_charts, values_sources
from endpointsync.tools.helm.our_values import INSTALLER, is_installed
from endpointsync.tools.helm.values_sources import ValuesSource
from endpointsync.tools.helm.yaml_read import at, load, overlay, template_advice

_CHART = "ingress-nginx"
# The keys that the chart's values may have at their top level.
_TOP_KEYS = frozenset(
    {"controller", "defaultBackend", "global", "rbac", "serviceAccount", "podSecurityPolicy"}
    | {"tcp", "udp", "dhParam", "portNamePrefix", "imagePullSecrets", "revisionHistoryLimit"}
    | {"commonLabels", "nameOverride", "fullnameOverride", "namespaceOverride", "enabled"}
)
# Many charts have a `controller`. These keys under it show that the chart is ingress-nginx.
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
class Location:
    """A spot that has the chart's values or, if `is_certain` is false, may have them."""

    source: ValuesSource
    # The path from the source's values, through any umbrella charts, to this chart's.
    keys: tuple[str, ...]
    # The values that are there, laid over the computed ones.
    values: Any
    is_certain: bool
    # A sentence that says why the values seem to be for another chart, or "".
    other_chart: str

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.source.name, *self.keys])) or "."


def documents_in(documents: list[Any], source: ValuesSource) -> list[Any]:
    """Returns the YAML documents that a source holds. The first has the values, and any others are
    empty. Raises CommandError if the source holds anything else."""
    values = at(documents, *source.keys)
    found = [values]
    if source.is_text and isinstance(values, str):
        found = load(values, source.name, source.template_workaround)
    if any(found[1:]) or not isinstance(found[0], dict | None):
        advice = template_advice(str(values), source.template_workaround)
        raise CommandError(f"{source.name} does not hold one map of Helm values{advice}")
    return found


def _has_telling_key(values: Any) -> bool:
    return any(at(values, "controller", key) is not None for key in _TELLING_KEYS)


def _shows_the_chart(values: Any) -> bool:
    return _has_telling_key(values) or is_installed(values)


def _other_chart(values: Any) -> str:
    by_key = "" if _has_telling_key(values) else other_charts.by_key(values)
    return other_charts.by_image(values) or by_key


def _locations(
    source: ValuesSource, keys: tuple[str, ...], values: dict[str, Any]
) -> Iterator[Location]:
    """Yields the locations at `keys` and in the subcharts below.

    A location is certain if a name or its keys show that it is ingress-nginx's, or if ours is
    there.
    """
    subcharts = [
        location
        for key, child in values.items()
        if is_installed(child) or (key not in _TOP_KEYS and isinstance(child, dict | None))
        for location in _locations(source, (*keys, key), child or {})
    ]
    has_controller, has_only_its_keys = "controller" in values, values.keys() <= _TOP_KEYS
    if keys or not source.name:
        is_named = has_only_its_keys and (not keys or keys[-1].endswith(_CHART))
        is_possible = has_controller
    else:
        is_named = _CHART in source.chart and (has_controller or not subcharts)
        # A fork or a mirror of the chart may have another name, so any name with "nginx" is
        # possible. But "nginx-ingress" is another project's chart.
        is_like_it = "nginx" in source.name + source.chart + source.directory
        is_possible = has_controller and is_like_it and "nginx-ingress" not in source.chart
    is_certain = is_named or _shows_the_chart(values)
    if is_installed(values) or ((is_certain or is_possible) and not source.obstacle):
        yield Location(source, keys, values, is_certain, _other_chart(values))
    yield from subcharts


def _refusal(cause: str, candidates: list[Location]) -> CommandError:
    choices = [f"  --path {shlex.quote(location.name)}" for location in candidates]
    return CommandError("\n".join([f"{cause}. To go on, choose from:", *choices]))


def _named(candidates: list[Location], name: str) -> Location:
    found = [location for location in candidates if location.name == name]
    if len(found) > 1:
        raise CommandError(f"{name} is in this file more than once; edit one document at a time")
    if not found:
        hint = "a subchart needs `controller: {}` under its alias"
        raise _refusal(f"--path {name} is not a place for the chart's values ({hint})", candidates)
    return found[0]


def _candidates(documents: list[Any], computed: Any) -> list[Location]:
    """Returns every location that has ours, and every other that may be the chart's. If there is
    none, it raises a CommandError that says what to do instead."""
    found = list(values_sources.find(documents))
    searches = [(source, computed) for source in found]
    searches += [(source, {}) for source in values_sources.whole_documents(documents)]
    by_keys: dict[values_sources.Keys, Location] = {}
    has_ours = INSTALLER in str(documents)
    for source, beneath in searches:
        try:
            values = overlay(beneath, documents_in(documents, source)[0] or {})
        except CommandError:
            if has_ours and INSTALLER not in str(at(documents, *source.keys)):
                continue  # Other values that we cannot read must not stop an upgrade or a removal.
            raise
        for location in _locations(source, (), values):
            by_keys.setdefault((*source.keys, *location.keys), location)
    candidates = list(by_keys.values())
    if ours := [each for each in candidates if is_installed(each.values) or not each.other_chart]:
        return ours
    if candidates:
        causes = [f"{each.name}: " * (each.name != ".") + each.other_chart for each in candidates]
        raise CommandError("\n".join([*causes, _ONLY_OTHER_CHARTS]))
    advice = "\n".join(f"{h.name.partition(':')[0]} {h.advice}" for h in found if h.name)
    raise CommandError(advice or values_sources.other_kind(documents) or _NO_CONTROLLER)


def choose(documents: list[Any], computed: Any, paths: list[str], removing: bool) -> list[Location]:
    """Returns the locations to edit: those that `paths` name, or else those that need no guess.

    It also wants --path before a first install in a source with `unseen` values, which come from
    files that it cannot read. Our lists would silently replace the same lists there.
    """
    candidates = _candidates(documents, computed)
    if paths:
        return [_named(candidates, name) for name in dict.fromkeys(paths)]
    if removing:
        installed = [location for location in candidates if is_installed(location.values)]
        if len(installed) > 1:
            raise _refusal("endpointsync is in more than one place", installed)
        return installed or [location for location in candidates if location.is_certain]
    # Computed values include the chart's defaults, so each real instance has the telling keys.
    if computed:
        candidates = [
            location for location in candidates if _shows_the_chart(location.values)
        ] or candidates
    is_sure = len(candidates) == 1 and candidates[0].is_certain
    objections = [] if is_sure else ["cannot be sure which values are ingress-nginx's"]
    objections += sorted(
        {
            f"our lists and snippets would replace any in {location.source.unseen}; if it has extra"
            " volumes, mounts, containers or a snippet, run this on that file instead"
            for location in candidates
            if location.source.unseen and not (computed or is_installed(location.values))
        }
    )
    if objections:
        raise _refusal("; ".join(objections), candidates)
    return candidates
