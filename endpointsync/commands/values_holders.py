"""The resources that hold Helm values, and where in each the values are."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from endpointsync.commands.values_file import at, is_resource

Keys = tuple[str | int, ...]
_CHARTS_OWN = "the chart's own values.yaml"


@dataclass(frozen=True)
class Holder:
    keys: Keys  # from the list of documents to the values, which may not exist yet
    name: str = ""  # of the resource; a plain file has none
    is_text: bool = False  # whether the values are YAML inside a string
    chart: str = ""
    version: str = ""  # of the chart
    unseen: str = ""  # further values, which lie beneath these and which we cannot read
    parameters: dict[str, Any] = field(default_factory=dict)  # as for --set: these win


def _text(value: Any, *keys: str) -> str:
    return str(at(value, *keys) or "")


def _list(value: Any, *keys: str) -> list[Any]:
    found = at(value, *keys)
    return found if isinstance(found, list) else []


def _flux(resource: Any) -> Iterator[Holder]:
    chart = at(resource, "spec", "chart", "spec")
    sources = _list(resource, "spec", "valuesFrom")
    unseen = _CHARTS_OWN if at(chart, "sourceRef", "kind") in ("GitRepository", "Bucket") else ""
    if at(chart, "valuesFiles"):
        unseen = "valuesFiles"
    if any(not at(source, "targetPath") for source in sources):
        unseen = "valuesFrom"
    yield Holder(
        ("spec", "values"),
        chart=_text(chart, "chart") or _text(resource, "spec", "chartRef", "name"),
        version=_text(chart, "version"),
        unseen=unseen,
        parameters={_text(each, "targetPath"): None for each in sources if at(each, "targetPath")},
    )


def _argo(resource: Any, *spec: str) -> Iterator[Holder]:
    # Argo CD ignores `source` beside `sources`, and `values` beside `valuesObject`.
    count = len(_list(resource, *spec, "sources"))
    paths: list[Keys] = [(*spec, "sources", index) for index in range(count)]
    for keys in paths or [(*spec, "source")]:
        source = at(resource, *keys)
        helm = at(source, "helm")
        if not (at(source, "chart") or at(source, "path") or helm):
            continue
        is_text = at(helm, "valuesObject") is None and at(helm, "values") is not None
        unseen = "" if at(source, "chart") else _CHARTS_OWN
        yield Holder(
            (*keys, "helm", "values" if is_text else "valuesObject"),
            is_text=is_text,
            chart=_text(source, "chart") or _text(source, "path"),
            version=_text(source, "targetRevision") if at(source, "chart") else "",
            unseen="valueFiles" if at(helm, "valueFiles") else unseen,
            parameters={_text(p, "name"): at(p, "value") for p in _list(helm, "parameters")},
        )


def _rancher(resource: Any) -> Iterator[Holder]:
    spec = at(resource, "spec")
    is_text = not at(spec, "values")
    unseen = "valuesSecrets" if at(spec, "valuesSecrets") else ""
    if not is_text and at(spec, "valuesContent"):
        unseen = "valuesContent"
    yield Holder(
        ("spec", "valuesContent" if is_text else "values"),
        is_text=is_text,
        chart=_text(spec, "chart") or _text(resource, "metadata", "name"),
        version=_text(spec, "version"),
        unseen=unseen,
        parameters=at(spec, "set") if isinstance(at(spec, "set"), dict) else {},
    )


def _in_resource(resource: Any) -> Iterator[Holder]:
    match resource["kind"]:
        case "HelmRelease":
            yield from _flux(resource)
        case "Application":
            yield from _argo(resource, "spec")
        case "ApplicationSet":
            yield from _argo(resource, "spec", "template", "spec")
        case "HelmChart" | "HelmChartConfig" if "helm.cattle.io" in _text(resource, "apiVersion"):
            yield from _rancher(resource)
        case "ConfigMap" if at(resource, "data", "values.yaml") is not None:  # for valuesFrom
            name = _text(resource, "metadata", "name")
            yield Holder(("data", "values.yaml"), is_text=True, chart=name)


def holders(documents: list[Any], above: Keys = ()) -> Iterator[Holder]:
    has_content = any(documents)
    for index, document in enumerate(documents):
        if not is_resource(document):
            if document or (not has_content and index == 0):
                yield Holder((*above, index))
        elif document["kind"] == "List":
            yield from holders(_list(document, "items"), (*above, index, "items"))
        else:
            parts = [_text(document, "metadata", key) for key in ("namespace", "name")]
            resource = "/".join(filter(None, [str(document["kind"]), *parts]))
            for holder in _in_resource(document):
                name = resource + ":" + ".".join(map(str, holder.keys))
                yield replace(holder, keys=(*above, index, *holder.keys), name=name)


def parameter_values(holder: Holder) -> Iterator[Any]:
    """Each parameter, as the nested maps that it stands for."""
    for name, value in holder.parameters.items():
        for key in reversed(re.split(r"(?<!\\)\.", name)):
            value = {key: value}
        yield value
