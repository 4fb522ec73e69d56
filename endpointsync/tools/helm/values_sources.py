"""Finds the Helm values in each kind of file that `helm-values` can edit.

A *values source* is one spot that holds values: a plain values file, or a field of a Flux
HelmRelease, an Argo CD Application or ApplicationSet, a Rancher HelmChart or HelmChartConfig, or a
ConfigMap. For files that hold no values, such as a helmfile or a kustomization, this has advice on
what to do instead. "Ours" is endpointsync's part of the values.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from endpointsync.tools.helm.yaml_read import at

Keys = tuple[str | int, ...]
_COMPONENTS = "use the Kustomize components (docs/install-cases.md)"
_PATCH = "is a patch, whose lists and snippets replace its base's; run this on the base"
_IN_GIT = "the chart's own values.yaml"
# Advice on how to install if the values are a template, which is not YAML until it is rendered.
BY_SECOND_FILE = "keep ours in a second values file"
BY_COMMENTS = "comment out the template's lines for this run, and afterwards put them back"
_BY_PARAMETERS = f"move each variable into helm.parameters, in quotes, or {BY_COMMENTS}"
_BY_CHART_CONFIG = "keep ours in a HelmChartConfig with the same name and namespace"
_API_GROUPS = {
    "HelmRelease": "helm.toolkit.fluxcd.io",
    "Application": "argoproj.io",
    "ApplicationSet": "argoproj.io",
    "HelmChart": "helm.cattle.io",
    "HelmChartConfig": "helm.cattle.io",
    "ConfigMap": "v1",
}
# Files that cannot be edited, by the top-level lists that identify them, each with its advice.
_OTHER_KINDS = {
    ("releases", "helmfiles"): "a helmfile; run this on the file that the release names under"
    " `values:`, and move inline values into that file first",
    ("helmCharts",): "a kustomization with helmCharts; run this on the chart's valuesFile, and"
    f" move valuesInline into that file first, or {_COMPONENTS}",
    ("resources", "bases", "patches"): f"a kustomization; {_COMPONENTS}",
    ("dependencies",): "a Chart.yaml; run this on the values.yaml beside it",
}


@dataclass(frozen=True)
class ValuesSource:
    # The path from the list of YAML documents to the values, which may not exist yet.
    keys: Keys
    # The resource and its field, as messages and --path spell them. A plain file has no name.
    name: str = ""
    is_text: bool = False  # whether the values are YAML inside a string
    # The chart's name in a repository. It is empty for a chart in Git, which has `directory`
    # instead, because a directory's name does not show which chart is in it.
    chart: str = ""
    directory: str = ""
    # The chart's version.
    version: str = ""
    # Names a source of further values, which these override and which this command cannot read.
    unseen: str = ""
    # Single values that override all others, like Helm's --set.
    parameters: dict[str, Any] = field(default_factory=dict)
    # Why ours must not be added here. If it is here already, it can still be upgraded or removed.
    obstacle: str = ""
    template_workaround: str = BY_COMMENTS

    @property
    def advice(self) -> str:
        """What to tell the user if ingress-nginx's values are not found in this source."""
        if self.obstacle:
            return self.obstacle
        if self.directory:
            return (
                f"deploys the directory {self.directory}; if that is a chart, run this on"
                f" {self.unseen}, and if it has manifests, {_COMPONENTS}"
            )
        return f"is for {self.chart}, and nothing in its values shows that this is ingress-nginx"


def is_resource(document: Any) -> bool:
    return isinstance(document, dict) and "apiVersion" in document and "kind" in document


def _text(value: Any, *keys: str) -> str:
    return str(at(value, *keys) or "")


def _list(value: Any, *keys: str) -> list[Any]:
    found = at(value, *keys)
    return found if isinstance(found, list) else []


def other_kind(documents: list[Any]) -> str:
    """For a file without Helm values, says what it is and what to do instead. Returns "" if the
    kind of file is not recognised."""
    for keys, advice in _OTHER_KINDS.items():
        if any(_list(document, key) for document in documents for key in keys):
            return f"this is {advice}"
    kinds = ", ".join(sorted({_text(each, "kind") for each in documents if is_resource(each)}))
    return kinds and f"found no Helm values in {kinds}; for rendered manifests, {_COMPONENTS}"


def _flux(spec: Any) -> ValuesSource:
    chart, values_from = at(spec, "chart", "spec"), _list(spec, "valuesFrom")
    name = _text(chart, "chart") if at(chart, "sourceRef") else _text(spec, "chartRef", "name")
    is_in_git = at(chart, "sourceRef", "kind") in ("GitRepository", "Bucket")
    unseen = "valuesFiles" if at(chart, "valuesFiles") else _IN_GIT * is_in_git
    return ValuesSource(
        ("spec", "values"),
        chart="" if is_in_git else name,
        directory=name if is_in_git else "",
        version=_text(chart, "version"),
        unseen=unseen if all(at(each, "targetPath") for each in values_from) else "valuesFrom",
        parameters={_text(each, "targetPath"): "unknown" for each in values_from},
        obstacle="" if name else _PATCH,
    )


def _argo(resource: Any, *spec: str) -> Iterator[ValuesSource]:
    # Argo CD ignores `argo_source` beside `values_from`, and `values` beside `valuesObject`.
    count = len(_list(resource, *spec, "sources"))
    paths: list[Keys] = [(*spec, "sources", index) for index in range(count)]
    for keys in paths or [(*spec, "source")]:
        argo_source = at(resource, *keys)
        helm, chart, directory = (
            at(argo_source, "helm"),
            _text(argo_source, "chart"),
            _text(argo_source, "path"),
        )
        if at(argo_source, "ref") and not (chart or directory or helm):
            continue
        is_text = at(helm, "valuesObject") is None and at(helm, "values") is not None
        obstacle = "" if chart or directory else _PATCH
        if any(at(argo_source, tool) is not None for tool in ("kustomize", "directory", "plugin")):
            obstacle = (
                f"deploys {directory} without Helm's values; in that directory, {_COMPONENTS}"
            )
        parameters = _list(helm, "parameters") + _list(helm, "fileParameters")
        yield ValuesSource(
            (*keys, "helm", "values" if is_text else "valuesObject"),
            is_text=is_text,
            chart=chart,
            directory="" if chart else directory,
            version=_text(argo_source, "targetRevision") if chart else "",
            unseen="valueFiles" if at(helm, "valueFiles") else "" if chart else _IN_GIT,
            parameters={_text(p, "name"): at(p, "value") or at(p, "path") for p in parameters},
            obstacle=obstacle,
            template_workaround=_BY_PARAMETERS,
        )


def _rancher(spec: Any, chart: str) -> ValuesSource:
    is_text = not at(spec, "values")
    unseen = "valuesSecrets" if at(spec, "valuesSecrets") else ""
    return ValuesSource(
        ("spec", "valuesContent" if is_text else "values"),
        is_text=is_text,
        chart=chart,
        version=_text(spec, "version"),
        unseen="valuesContent" if not is_text and at(spec, "valuesContent") else unseen,
        parameters=at(spec, "set") if isinstance(at(spec, "set"), dict) else {},
        obstacle="" if chart else _PATCH,
    )


def _in_resource(resource: Any) -> Iterator[ValuesSource]:
    spec, name = at(resource, "spec"), _text(resource, "metadata", "name")
    match resource["kind"]:
        case "HelmRelease":
            yield _flux(spec)
        case "Application":
            yield from _argo(resource, "spec")
        case "ApplicationSet":
            yield from _argo(resource, "spec", "template", "spec")
        case "HelmChart":
            chart = name if at(spec, "chartContent") else _text(spec, "chart")
            yield replace(_rancher(spec, chart), template_workaround=_BY_CHART_CONFIG)
        case "HelmChartConfig":
            yield _rancher(spec, name)
        case "ConfigMap" if at(resource, "data", "values.yaml") is not None:  # for valuesFrom
            yield ValuesSource(("data", "values.yaml"), is_text=True, chart=name)


def _other_api(resource: Any) -> str:
    """Returns an obstacle if a resource has a known kind but another API group, as a HelmRelease of
    Flux 1 has. Its fields may then mean something else."""
    api, known = _text(resource, "apiVersion"), _API_GROUPS[resource["kind"]]
    if api.partition("/")[0] == known:
        return ""
    return (
        f"has the apiVersion {api}, and this command knows only {known}; run it on a file with"
        " the chart's values alone, and copy the result back"
    )


def _name(document: Any) -> str:
    parts = [_text(document, "metadata", key) for key in ("namespace", "name")]
    return "/".join(filter(None, [_text(document, "kind"), *parts]))


def whole_documents(documents: list[Any], *above: str | int) -> Iterator[ValuesSource]:
    """Yields each whole document as a source in which ours can only be upgraded or removed.

    Earlier releases wrote ours into the top level of a resource, or into a plain document between
    resources, and users may still have such files.
    """
    for index, document in enumerate(documents):
        yield ValuesSource((*above, index), _name(document), obstacle="is no set of Helm values")
        yield from whole_documents(_list(document, "items"), *above, index, "items")


def find(documents: list[Any], *above: str | int) -> Iterator[ValuesSource]:
    """Yields the sources in a file. `above` is the path to `documents` if they are the items of a
    Kubernetes List."""
    if not above and not any(map(is_resource, documents)):
        yield ValuesSource((next((index for index, each in enumerate(documents) if each), 0),))
    for index, document in enumerate(documents):
        if is_resource(document) and document["kind"] == "List":
            yield from find(_list(document, "items"), *above, index, "items")
        elif is_resource(document):
            for source in _in_resource(document):
                yield replace(
                    source,
                    keys=(*above, index, *source.keys),
                    name=_name(document) + ":" + ".".join(map(str, source.keys)),
                    obstacle=_other_api(document) or source.obstacle,
                )
