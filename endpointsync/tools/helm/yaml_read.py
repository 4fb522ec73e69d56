"""Parses YAML for `helm-values`: into data, and into nodes that know where the data is in the text.

The positions let the command edit a user's file without reformatting it. The parser is libyaml, of
which Helm's parser is a port. Helm and Python disagree on what y, 1e3 and 22:22 mean, so no scalar
is converted: one that Helm may read as a number or a boolean is kept as it was spelled, in an
`Unquoted`.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from endpointsync.commands import CommandError

# These limits keep a huge file, or one whose aliases multiply, from using up the memory. For
# comparison, the ingress-nginx chart's own values.yaml has 54,000 characters and 840 keys and
# values, 7 levels deep.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 4 * 1024 * 1024, 200_000, 100
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # a PyYAML built from source may lack it
MERGE = "<<"
NULLS = ("", "~", "null", "Null", "NULL")
NOT_TEXT = re.compile(r"(?i)y|n|yes|no|on|off|true|false|[-+]?\.(inf|nan)|[-+.]*\d[-+.:\da-fox_]*")
# A *note* is the comment that an edit leaves where it fills an empty value or expands an alias. It
# lets `helm-values --remove` put back what was there.
NOTE = "# was {} before endpointsync"
_NOTE = re.compile(NOTE.format(r"(\S+|[\[{] +[\]}])"))
_GAP = re.compile(r"(?:\s|#.*|[&!][^\s,\]}]*)*+")  # space, comments, anchors and tags
_TEMPLATES = {
    "Terraform": r'%\{|resource "helm_release"|(?m:^ *\$\{)',
    "Jinja": r"\{%",
    "Go or Jinja": r"\{\{",
    "Terraform or envsubst": r"\$\{",
}


@dataclass(frozen=True)
class Unquoted:
    """An unquoted number, boolean or date, as it was spelled."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class Map(dict[str, Any]):
    # What each key would hold without endpointsync, as far as a note or a merge key (<<) shows it.
    earlier: dict[str, Any]


class Member(NamedTuple):
    """One key of a map with its value, or one item of a list."""

    key: str  # empty in a list
    start: int  # of its key or dash
    value: "Node"
    note: re.Match[str] | None = None


@dataclass
class Node:
    """A value, and the range of the text in which it is written."""

    start: int  # after its anchor and tag
    end: int  # the comments and blank lines that follow are not its own
    data: Any
    style: str = ""  # a quote or block sign, * for an alias, or [ for a list or map in brackets
    members: list[Member] = field(default_factory=list)


def at(data: Any, *keys: str | int) -> Any:
    """Returns the value at a path of keys and indexes, or None if a key is missing."""
    for key in keys:
        if isinstance(data, list) and isinstance(key, int):
            data = data[key]
        else:
            data = data.get(key) if isinstance(data, dict) else None
    return data


def overlay(base: Any, top: Any) -> Any:
    """Lays `top` over `base` as Helm does: maps are merged, and all else is replaced."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: overlay(base.get(key), value) for key, value in top.items()}


def template_advice(text: str, way: str = "") -> str:
    """Returns a line to add to an error if `text` looks like a template, and otherwise "". `way`
    says how to install endpointsync with such a template."""
    kind = next((kind for kind, sign in _TEMPLATES.items() if re.search(sign, text)), None)
    advice = "; ".join(filter(None, [way, 'see "With a template" in docs/install-cases.md']))
    return f"\nthis looks like a {kind} template: {advice}" if kind else ""


class _Builder:
    def __init__(self, text: str) -> None:
        self.text, self.events = text, yaml.parse(text, _PARSER)
        self.anchors: dict[str, Any] = {}
        self.values = self.characters = self.line = 0

    def error(self, problem: str) -> ValueError:
        return ValueError(f"line {self.line}: {problem}")

    def copy(self, data: Any, depth: int) -> Any:
        """Copies data, and counts it against the limits. Every value passes through here once, and
        again for each alias that repeats it."""
        self.values += 1
        self.characters += len(str(data)) if isinstance(data, str | Unquoted) else 0
        if depth > MOST_LEVELS:
            raise self.error(f"it is nested more than {MOST_LEVELS} levels deep")
        if self.values > MOST_VALUES or self.characters > MOST_BYTES:
            limits = f"{MOST_VALUES:,} values or {MOST_BYTES >> 20} MiB"
            raise self.error(f"with its aliases expanded, it has more than {limits}")
        if isinstance(data, dict):
            return {self.copy(key, depth): self.copy(data[key], depth + 1) for key in data}
        return [self.copy(each, depth + 1) for each in data] if isinstance(data, list) else data

    def node(self, event: Any, depth: int) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        self.line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(f"no anchor &{event.anchor} ends above it")
            return Node(start, end, self.copy(self.anchors[event.anchor], depth), "*")
        self.copy(getattr(event, "value", None), depth)
        start = self.skip(_GAP, start, end)
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event, start, end)
        else:
            node = self.collection(event, start, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = node.data
        return node

    def skip(self, pattern: re.Pattern[str], start: int, end: int) -> int:
        found = pattern.match(self.text, start, end)
        return found.end() if found else start

    def scalar(self, event: Any, start: int, end: int) -> Node:
        data, style = event.value, event.style or ""
        # The parser ends a block of text below the blank lines that follow it. The node must end at
        # the last line that belongs to the value.
        if style in ("|", ">"):
            source = self.text[start:end]
            kept = data.removesuffix("\n") if "+" in source.split()[0] else data.rstrip("\n")
            blank_lines = kept.count("\n", len(kept.rstrip()))
            rest = re.compile(rf".*(\n.*){{{blank_lines}}}")
            end = self.skip(rest, start + len(source.rstrip()), end)
        elif not style and event.tag != "tag:yaml.org,2002:str":
            data = None if data in NULLS else Unquoted(data) if NOT_TEXT.fullmatch(data) else data
        return Node(start, end, data, style)

    def collection(self, opening: Any, start: int, depth: int) -> Node:
        is_map = isinstance(opening, yaml.MappingStartEvent)
        node = Node(start, opening.start_mark.index, Map() if is_map else [])
        if is_map:
            node.data.earlier = {}
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self.node(event, depth)
            if is_map:
                member = self.pair(node.data, event.start_mark.index, child, depth)
            else:
                dash = self.skip(_GAP, node.end, child.start)
                member = Member("", event.start_mark.index if opening.flow_style else dash, child)
                node.data.append(child.data)
            node.members.append(member)
            node.end = member.value.end
        if opening.flow_style:
            node.style, node.end = "[", event.end_mark.index
        else:
            node.start = node.members[0].start
        return node

    def pair(self, data: Map, start: int, key: Node, depth: int) -> Member:
        if not isinstance(key.data, str | Unquoted):
            raise self.error("a key is empty or not text")
        name, value = str(key.data), self.node(next(self.events), depth)
        # In Helm, a merge key overrides the keys that stand above it, so it does so here too.
        if name == MERGE:
            for source in value.data[::-1] if isinstance(value.data, list) else [value.data]:
                if not isinstance(source, dict):
                    raise self.error(f"{MERGE} must name a map")
                data.update(source)
                data.earlier.update(self.copy(source, depth))
            return Member(name, start, value)
        data[name] = value.data
        header_end = self.text.find("\n", value.start) if value.style in ("|", ">") else value.start
        if note := _NOTE.search(self.text, key.end, header_end):
            kinds: dict[str, Any] = {"[": [], "{": {}, "*": self.anchors.get(note[1][1:])}
            data.earlier[name] = None if note[1] in (*NULLS, "blank") else kinds.get(note[1][0], "")
        return Member(name, start, value, note)


def parse(text: str) -> list[Node]:
    """Returns one node for each document. The text must have LF line breaks. Raises ValueError."""
    builder = _Builder(text)
    try:
        return [builder.node(e, 0) for e in builder.events if isinstance(e, yaml.NodeEvent)]
    except yaml.MarkedYAMLError as error:
        line, index = error.problem_mark.line + 1, error.problem_mark.index
        raise ValueError(f"line {line}, at {text[index : index + 1]!r}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def with_lf(text: str) -> str:
    """Returns the text with LF line breaks. The last line gets one too, so that lines can be added
    below it."""
    return re.sub(r"\r\n?", "\n", text).removesuffix("\n") + "\n"


def load(text: str, name: str, template_workaround: str = "") -> list[Any]:
    """Returns the data of each document, which is a map or None. There is at least one. Raises a
    CommandError that calls the text `name` if it has anything else."""
    try:
        documents = [root.data for root in parse(with_lf(text))]
        if not all(isinstance(each, dict | None) for each in documents):
            raise ValueError(
                "it does not hold a map of Helm values; for a playbook or a JSON patch, run this"
                " on the file that has the values"
            )
    except ValueError as error:
        advice = template_advice(text, template_workaround)
        raise CommandError(f"cannot read {name}: {error}{advice}") from error
    return documents or [None]
