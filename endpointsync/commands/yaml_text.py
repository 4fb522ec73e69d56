"""Changes a YAML string in the style that it was written in, and only where it differs."""

import difflib
import re

from ruamel.yaml.error import YAMLError

from endpointsync.commands import yaml_tree
from endpointsync.commands.yaml_tree import Node


def _literal(source: str, old: str, new: str) -> list[str]:
    """In a | block, each line of the text is one line of the source."""
    header, *lines = source.split("\n")
    before, after = old.rstrip("\n").split("\n"), new.rstrip("\n").split("\n")
    first = next(index for index, line in enumerate(before) if line.strip())
    depth = len(lines[first]) - len(lines[first].lstrip(" "))
    margin = " " * (depth - len(before[first]) + len(before[first].lstrip(" ")))
    result = [header]
    for verb, start, end, low, high in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if verb == "equal":
            result += lines[start:end]
        else:
            result += [line and margin + line for line in after[low:high]]
    return ["\n".join(result + lines[len(before) :])]


def _folded(source: str, style: str, old: str, new: str, column: int) -> list[str]:
    """The other styles spell a line break in several ways. This adds or drops a last line."""
    old, new = old.rstrip("\n"), new.rstrip("\n")
    if old.startswith(new):
        dropped = re.escape(old.removeprefix(new).strip())
        return [re.sub(rf"(\\n|\s+){dropped}", "", source)]
    if not new.startswith(old):
        return [style + new + style]
    ending = re.search({'"': r'(\\n)*"\Z', "'": r"\s*'\Z"}.get(style, r"\Z"), source)
    margin = re.search(r"\n( +)\S", source)
    assert ending
    spaces = margin[1] if margin else " " * (column + 2)
    start, added = source[: ending.start()], new.removeprefix(old).strip()
    gaps = ("", "\\n", "\n" + spaces, "\n\n" + spaces)
    return [start + gap + added + ending[0] for gap in gaps]


def _means(source: str, wanted: str, column: int) -> bool:
    try:
        return yaml_tree.same(yaml_tree.read(f"{' ' * column}key: {source}\n"), [{"key": wanted}])
    except YAMLError:
        return False


def respell(text: str, node: Node, new: str, column: int) -> str | None:
    """The node's new source, if its style can hold the new string. Its key is in `column`."""
    source, old = text[node.start : node.end], node.scalar or ""
    if not old.strip():
        return None
    if node.style == "|":
        attempts = _literal(source, old, new)
    else:
        attempts = _folded(source, node.style, old, new, column)
    return next((attempt for attempt in attempts if _means(attempt, new, column)), None)
