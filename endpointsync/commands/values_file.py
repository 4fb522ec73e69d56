"""Reads Helm values, and writes them back with only the changed lines different."""

import contextlib
import difflib
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError
from ruamel.yaml.reader import Reader

from endpointsync.commands import CommandError, yaml_edit, yaml_tree, yaml_write

_BOM = "\ufeff"
# What `helm get values` prints first, without and with --all.
_OWN, _COMPUTED = "USER-SUPPLIED VALUES", "COMPUTED VALUES"
_HEADING = re.compile(rf"^{_BOM}?({_OWN}|{_COMPUTED}):[ \r]*\n", re.MULTILINE)


@dataclass
class Input:
    text: str  # as it was written; of several layers, the first
    documents: list[Any]  # to be changed in place
    layers: int  # how many files or documents were merged into one
    is_export: bool  # whether it is the output of `helm get values`
    computed: dict[str, Any]  # the output of `helm get values --all`, if it was given too

    def changed_text(self) -> str:
        text = self.text.removeprefix(_BOM)
        with yaml_errors("cannot change your values"):
            changed = yaml_edit.edit(_with_lf(text), self.documents)
        mark = _BOM if self.text.startswith(_BOM) else ""
        return mark + _with_line_breaks(text, changed if changed.strip() else "{}\n")


def _with_lf(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def _with_line_breaks(original: str, changed: str) -> str:
    """Each line that stays keeps its line break, and a new line gets the most common one."""
    usual = statistics.mode(re.findall(r"\r\n?|\n", original) or ["\n"])
    before, after = original.splitlines(keepends=True), changed.splitlines(keepends=True)
    lines = [line.replace("\n", usual) for line in after]
    plain = [_with_lf(line) for line in before]
    for old, new, count in difflib.SequenceMatcher(None, plain, after).get_matching_blocks():
        lines[new : new + count] = before[old : old + count]
    return "".join(lines)


@contextlib.contextmanager
def yaml_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, YAMLError, RecursionError) as error:
        raise CommandError(f"{failure}: {' '.join(str(error).split())}") from error


def is_resource(document: Any) -> bool:
    return isinstance(document, dict) and "apiVersion" in document and "kind" in document


def at(values: Any, *keys: str | int) -> Any:
    """The value at a path, or None."""
    for key in keys:
        if isinstance(values, list) and isinstance(key, int):
            values = values[key]
        else:
            values = values.get(key) if isinstance(values, dict) else None
    return values


def overlay(base: Any, top: Any) -> Any:
    """As Helm does it: maps are merged, and all else is replaced."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: overlay(base.get(key), value) for key, value in top.items()}


def _sections(file: str) -> Iterator[tuple[str, str]]:
    """Each text in a file, with the heading that Helm printed above it."""
    content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    text = content.decode(Reader(content).encoding or "utf-8")
    if not text.removeprefix(_BOM).strip():  # a failed export must not pass for no values
        raise CommandError(f"{file} is empty; if you have no values, name no file")
    above, *headed = _HEADING.split(text)
    if not headed or _documents(file, above):
        yield "", above
    yield from zip(headed[::2], headed[1::2], strict=True)


def _documents(file: str, text: str) -> list[Any]:
    documents = yaml_tree.read(_with_lf(text.removeprefix(_BOM)))
    if not all(isinstance(document, dict | None) for document in documents):
        raise CommandError(f"{file} does not hold a map of Helm values")
    return documents


def _merged(documents: list[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for document in documents:
        values = overlay(values, document or {})
    return values


def read(files: list[str]) -> Input:
    texts, documents, computed, is_export = [], [], [], False
    for file in files:
        with yaml_errors(f"cannot read {file}"):
            for heading, text in _sections(file):
                if heading == _COMPUTED:
                    computed += _documents(file, text)
                    continue
                is_export |= heading == _OWN
                texts.append(text)
                documents += _documents(file, text)
    if computed and not texts:
        raise CommandError(
            "this is the output of `helm get values --all`, with the chart's defaults in it;"
            " put the output without --all before it"
        )
    text, layers = texts[0] if texts else "", len(list(filter(None, documents)))
    if any(map(is_resource, documents)):
        if len(texts) > 1:
            raise CommandError("a file of Kubernetes resources cannot be merged with other files")
        layers = 1
    elif len(texts) > 1 or layers > 1:
        roots = yaml_tree.parse(_with_lf(text.removeprefix(_BOM)))
        text = text if len(roots) < 2 else ""
        documents = [_merged(documents)]
    return Input(text, documents or [None], layers, is_export, _merged(computed))


def load(files: list[str]) -> dict[str, Any]:
    return _merged(read(files).documents)


def dump(values: dict[str, Any]) -> str:
    return yaml_write.block(values, yaml_write.Indent())
