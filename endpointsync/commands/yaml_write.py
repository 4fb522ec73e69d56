"""Writes plain data as YAML, indented like the file that it goes into."""

import io
import json
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events

from endpointsync.commands.yaml_tree import Bare, needs_quotes, spelled


class Indent(NamedTuple):
    """How far a nested map's keys, and a list's dashes, are to the right of their key."""

    keys: int = 2
    dashes: int = 0


def _events(value: Any) -> Iterator[events.Event]:
    if isinstance(value, dict):
        yield events.MappingStartEvent(None, None, True)
        for key, item in value.items():
            yield from _events(key)
            yield from _events(item)
        yield events.MappingEndEvent()
    elif isinstance(value, list):
        yield events.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _events(item)
        yield events.SequenceEndEvent()
    else:
        text, style = Bare("null") if value is None else spelled(value), None
        if "\n" in text:
            is_simple = text[0] not in " \n" and not text.endswith("\n\n") and "\r" not in text
            style = "|" if is_simple else '"'
        elif needs_quotes(text) and not isinstance(text, Bare):
            style = '"'
        yield events.ScalarEvent(None, None, (True, True, True), str(text), style=style)


def block(value: Any, indent: Indent, column: int = 0) -> str:
    """Whole lines, for a map that starts in this column."""
    writer, output = YAML(typ="rt", pure=True), io.StringIO()
    writer.indent(mapping=indent.keys, sequence=indent.dashes + 2, offset=indent.dashes)
    writer.width = 1_000_000
    opening = [events.StreamStartEvent(), events.DocumentStartEvent()]
    closing = [events.DocumentEndEvent(), events.StreamEndEvent()]
    writer.emit([*opening, *_events(value), *closing], output)
    return textwrap.indent(output.getvalue(), " " * column, lambda line: line != "\n")


def after_key(value: Any, indent: Indent, column: int) -> tuple[str, str]:
    """What follows a key in this column: the rest of its line, and the lines below."""
    first, _, below = block({"key": value}, indent, column).partition("\n")
    return first.partition(":")[2].strip(), below


def items(values: list[Any], indent: Indent, column: int) -> str:
    """Whole lines, for a list with its dashes in this column."""
    below = textwrap.dedent(after_key(values, indent, 0)[1])
    return textwrap.indent(below, " " * column)


def flow(value: Any) -> str:
    """One line, in JSON's spelling, so that a JSON file stays one."""
    if isinstance(value, dict):
        pairs = [f"{flow(key)}: {flow(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    return str(value) if isinstance(value, Bare) else json.dumps(value, ensure_ascii=False)
