"""Writes the pieces of YAML that `helm-values` inserts into a user's file, with that file's
indentation. PyYAML's writer is not used, because it cannot indent lists as the file does.

An `Unquoted` is a number, boolean or date that must be written as it was spelled, without quotes.
"""

import json
import re
from typing import Any, NamedTuple

from endpointsync.tools.helm.yaml_read import NOT_TEXT, NULLS, Unquoted


class Indent(NamedTuple):
    """How far a nested map's keys, and a list's dashes, are to the right of their key."""

    keys: int
    dashes: int


def flow(value: Any) -> str:
    """Writes a value on one line. It uses JSON's spelling, so that a JSON file stays valid JSON."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    return str(value) if isinstance(value, Unquoted) else json.dumps(value, ensure_ascii=False)


def _word(value: Any) -> str:
    """Writes a value on one line, without quotes if it is text that cannot be read as anything
    else."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w/]([\w./:@-]*[\w/])?", value)
    return value if is_plain and not (value in NULLS or NOT_TEXT.fullmatch(value)) else flow(value)


def after_key(value: Any, indent: Indent, column: int) -> tuple[str, str]:
    """Writes the value of a key that stands in `column`. Returns the rest of the key's line, and
    the lines below it."""
    if value and isinstance(value, dict | list):
        step = indent.keys if isinstance(value, dict) else indent.dashes
        return "", block(value, indent, column + step)
    if isinstance(value, str) and re.fullmatch(r"\S[^\r]*\n[^\r]*(?<!\n\n)", value):
        margin, lines = " " * (column + indent.keys), value.removesuffix("\n").split("\n")
        sign = "|" if value.endswith("\n") else "|-"
        return sign, "".join(f"{line and margin}{line}\n" for line in lines)
    return _word(value), ""


def block(value: dict[str, Any] | list[Any], indent: Indent, column: int) -> str:
    """Writes a map or list as whole lines that start in `column`."""
    lines = []
    for key, item in value.items() if isinstance(value, dict) else ((None, each) for each in value):
        if key is None and item and isinstance(item, dict | list):
            lines.append(f"{' ' * column}- {block(item, indent, column + 2).lstrip()}")
        else:
            beside, below = after_key(item, indent, column)
            lead = "-" if key is None else f"{_word(key)}:"
            lines.append(f"{' ' * column}{lead} {beside}".rstrip() + f"\n{below}")
    return "".join(lines)
