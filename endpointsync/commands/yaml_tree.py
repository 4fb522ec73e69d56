"""Parses YAML into nodes that know their place in the text, and nodes into plain data.

Helm and Python disagree on what y, 1e3 and 22:22 mean, so no scalar is converted: all but null are
text, and one that Helm may read as a number or a switch keeps its spelling as `Bare`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

MERGE = "<<"
_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_TEXT = re.compile(
    r"y|n|yes|no|on|off|true|false|[-+]?\.(inf|nan)|[-+.]*\d[-+.:\da-fox_]*", re.I
)
_PROPERTIES = re.compile(r"([&!][^\s,\]}]*\s*)*")  # an anchor or a tag
# Left where we fill an empty value or expand an alias, so that it can be put back.
_NOTE = re.compile(r" # was (\S+) before endpointsync")


class Bare(str):
    """A number, switch or date, as it was spelled."""


class Map(dict[str, Any]):
    """`earlier` has what a key held before we filled it."""

    earlier: dict[str, Any]


class Entry(NamedTuple):
    key: "Node"  # in a list, the item itself
    value: "Node"


@dataclass
class Node:
    kind: Literal["map", "list", "scalar", "alias"]
    start: int
    end: int  # of its last character; comments and blank lines that follow are not its own
    style: str = ""  # a scalar's quote or block sign, or [ for a list or map in brackets
    scalar: str | None = None
    entries: list[Entry] = field(default_factory=list)
    target: "Node | None" = None  # of an alias
    note: re.Match[str] | None = None
    earlier: "Node | None" = None  # what the note says


def note(spelling: str) -> str:
    return f"# was {spelling or 'blank'} before endpointsync"


def needs_quotes(text: str) -> bool:
    return text in _NULLS or bool(_NOT_TEXT.fullmatch(text))


def spelled(value: Any) -> Any:
    """Makes a Python number or switch look like one that was read."""
    return Bare(str(value).lower()) if isinstance(value, bool | int | float) else value


def same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    one, other = spelled(one), spelled(other)
    return bool(one == other) and isinstance(one, Bare) == isinstance(other, Bare)


def inherited(node: Node) -> dict[str, Any]:
    """What a map gets through its merge key."""
    found: dict[str, Any] = {}
    for key, value in node.entries:
        if key.scalar == MERGE:
            sources = data(value)
            for source in sources if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise YAMLError(f"{MERGE} must name a map")
                found = source | found
    return found


def data(node: Node) -> Any:
    """A copy that shares nothing, even where anchors did."""
    if node.target:
        return data(node.target)
    if node.kind == "scalar":
        return node.scalar
    if node.kind == "list":
        return [data(entry.value) for entry in node.entries]
    found = Map(inherited(node))
    found.earlier = {}
    for key, value in node.entries:
        name = data(key)
        if not isinstance(name, str):
            raise YAMLError("a key is empty or not text, as in a {{ template }} without quotes")
        if name != MERGE:
            found[name] = data(value)
        if value.earlier:
            found.earlier[name] = data(value.earlier)
    return found


class _Builder:
    def __init__(self, text: str) -> None:
        self.text = text
        self.anchors: dict[str, Node] = {}
        self.events: Iterator[Any] = iter(YAML(typ="rt", pure=True).parse(text))

    def documents(self) -> Iterator[Node]:
        for event in self.events:
            if isinstance(event, events.NodeEvent):
                yield self._node(event)

    def _node(self, event: Any) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                line = event.start_mark.line + 1
                raise YAMLError(f"line {line}: no anchor &{event.anchor} ends above it")
            return Node("alias", start, end, target=self.anchors[event.anchor])
        if properties := _PROPERTIES.match(self.text, start, end):
            start = properties.end()
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event, start, end)
        else:
            node = self._collection(event, start)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, start: int, end: int) -> Node:
        node = Node("scalar", start, end, event.style or "")
        node.scalar = event.value.replace("\a", "") if node.style == ">" else event.value
        source = self.text[start:end]
        if node.style in ("|", ">"):
            keeps_blank_lines = "+" in source.split()[0]
            kept = source.rstrip(" ").removesuffix("\n") if keeps_blank_lines else source.rstrip()
            node.end = self.text.index("\n", start + len(kept))
        elif not node.style and event.tag != "tag:yaml.org,2002:str":
            if event.value in _NULLS:
                node.scalar = None
            elif needs_quotes(event.value):
                node.scalar = Bare(event.value)
        return node

    def _collection(self, opening: Any, start: int) -> Node:
        is_map = isinstance(opening, events.MappingStartEvent)
        node = Node("map" if is_map else "list", start, start, "[" if opening.flow_style else "")
        while not isinstance(event := next(self.events), events.CollectionEndEvent):
            key = self._node(event)
            value = self._value(key) if is_map else key
            node.entries.append(Entry(key, value))
        node.end = event.end_mark.index if node.style else node.entries[-1].value.end
        return node

    def _value(self, key: Node) -> Node:
        value = self._node(next(self.events))
        colon = self.text.find(":", key.end) + 1
        if value.start == value.end:  # blank: the parser puts it at whatever comes next
            blank = re.compile(r"( *:( +&\S+)?)?").match(self.text, key.end)
            value.start = value.end = blank.end() if blank else colon
        value.note = _NOTE.search(self.text, colon, self.text.find("\n", colon))
        spelling = value.note[1] if value.note else ""
        if spelling.startswith("*"):
            value.earlier = self.anchors.get(spelling[1:])
        elif spelling == "blank":
            value.earlier = Node("scalar", 0, 0)
        elif spelling:
            (value.earlier,) = parse(spelling)
        return value


def parse(text: str) -> list[Node]:
    """One node for each document. Raises YAMLError."""
    return list(_Builder(text.removesuffix("\n") + "\n").documents())


def read(text: str) -> list[Any]:
    return [data(root) for root in parse(text)]
