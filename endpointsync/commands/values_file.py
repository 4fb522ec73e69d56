"""Reads and writes Helm values without reinterpreting them.

Helm and PyYAML disagree on what y, 1e3 and 22:22 mean, so every scalar keeps its spelling.
"""

import sys
from pathlib import Path
from typing import Any

import yaml

from endpointsync.commands import CommandError

_TAG = "tag:yaml.org,2002:"


class _Scalar(str):
    node: yaml.ScalarNode


class _Loader(yaml.SafeLoader):
    def keep(self, node: yaml.Node) -> str:
        assert isinstance(node, yaml.ScalarNode)
        scalar = _Scalar(node.value)
        scalar.node = node
        return scalar


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, data: str) -> yaml.ScalarNode:
        if isinstance(data, _Scalar):
            return self.represent_scalar(data.node.tag, str(data), data.node.style)
        return self.represent_scalar(_TAG + "str", data, "|" if "\n" in data else None)


for _name in ("str", "int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(_TAG + _name, _Loader.keep)
_Dumper.add_representer(_Scalar, _Dumper.text)
_Dumper.add_representer(str, _Dumper.text)


def _overlay(base: Any, top: Any) -> Any:
    """As Helm does it. The result shares nothing with its inputs, even where anchors did."""
    if isinstance(top, dict):
        below = base if isinstance(base, dict) else {}
        return below | {key: _overlay(below.get(key), value) for key, value in top.items()}
    return [_overlay(None, item) for item in top] if isinstance(top, list) else top


def load(files: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for file in files:
        try:
            data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
            if not data.strip():  # a failed export must not pass for a release without values
                raise CommandError(f"{file} is empty; if you have no values, name no file")
            for document in yaml.load_all(data, _Loader):
                if not isinstance(document, dict | None):
                    raise CommandError(f"{file} does not hold a map of Helm values")
                values = _overlay(values, document or {})
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise CommandError(f"cannot read {file}: {' '.join(str(error).split())}") from error
    values.pop("USER-SUPPLIED VALUES", None)  # the heading that `helm get values` prints
    return values


def dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)
