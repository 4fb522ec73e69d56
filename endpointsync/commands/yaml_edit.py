"""Edits YAML text until it holds the wanted data, and leaves all else as it was written.

Loading and dumping would give the whole file one indentation and one spelling, so the parser's
positions are used to splice lines in and out. The result is read again and must be what was wanted.
"""

import difflib
from typing import Any

from endpointsync.commands import CommandError, yaml_text, yaml_tree, yaml_write
from endpointsync.commands.yaml_lines import Lines
from endpointsync.commands.yaml_tree import MERGE, Entry, Node, data, same

# An edit inside an anchor also changes its aliases. The next pass expands those to what they were.
_PASSES = 3


def _identity(item: Any) -> str:
    return yaml_write.flow(item.get("name", item) if isinstance(item, dict) else item)


class _Editor:
    def __init__(self, text: str, roots: list[Node]) -> None:
        self.lines = Lines(text)
        self.indent = self.lines.indent(roots)

    def document(self, root: Node, wanted: Any) -> None:
        if same(data(root), wanted) or self._within(root, wanted, False):
            return
        self.lines.replace_document(root, yaml_write.block(wanted, self.indent) if wanted else "")

    def _within(self, node: Node, wanted: Any, in_flow: bool) -> bool:
        """Edits a map or list entry by entry. Returns False if it must be replaced as a whole."""
        if not wanted or not (node.entries or in_flow):
            return False
        if node.kind == "map" and isinstance(wanted, dict):
            return self._map(node, wanted)
        if node.kind == "list" and isinstance(wanted, list):
            before = [_identity(item) for item in data(node)]
            self._align(node, before, [_identity(item) for item in wanted], wanted)
            return True
        return False

    def _map(self, node: Node, wanted: dict[str, Any]) -> bool:
        present, inherited = data(node), yaml_tree.inherited(node)
        if inherited.keys() - wanted.keys():
            return False
        before = [data(entry.key) for entry in node.entries]
        after = [key for key in before if key in wanted or key == MERGE]
        for key, value in wanted.items():
            is_inherited = key in inherited and same(inherited[key], value)
            if key not in before and not is_inherited:
                after.append(key)
            elif key in before and is_inherited and not same(present[key], value):
                after.remove(key)
        self._align(node, before, after, [wanted.get(key) for key in after])
        return True

    def _align(self, node: Node, before: list[str], after: list[str], values: list[Any]) -> None:
        matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
        for verb, start, end, low, high in matcher.get_opcodes():
            if verb != "equal":
                new = list(zip(after[low:high], values[low:high], strict=True))
                self._exchange(node, start, end, new)
                continue
            for index, value in enumerate(values[low:high], start):
                is_repeated = node.kind == "map" and before[index] in before[index + 1 :]
                if before[index] != MERGE and not is_repeated:
                    self._entry(node, node.entries[index], value)

    def _exchange(self, node: Node, start: int, end: int, new: list[tuple[str, Any]]) -> None:
        """Puts new entries in the place of a run of old ones. Either may be none."""
        values = [value for _, value in new]
        if node.style:
            pairs = [yaml_write.flow({key: value})[1:-1] for key, value in new]
            spelled = pairs if node.kind == "map" else [yaml_write.flow(each) for each in values]
            self.lines.exchange_in_brackets(node, start, end, spelled)
            return
        for index in range(start, end):
            self.lines.delete(node, index)
        column = self.lines.column_of(node)
        if new and node.kind == "map":
            self.lines.insert(node, end, yaml_write.block(dict(new), self.indent, column))
        elif new:
            self.lines.insert(node, end, yaml_write.items(values, self.indent, column))

    def _entry(self, parent: Node, entry: Entry, wanted: Any) -> None:
        node, lines = entry.value, self.lines
        if same(data(node), wanted):
            return
        if node.earlier and same(data(node.earlier), wanted) and not parent.style:
            lines.restore(entry)
            return
        if self._within(node, wanted, bool(parent.style)):
            return
        column = lines.column_of(parent)
        is_text = isinstance(wanted, str) and (not parent.style or node.style == '"')
        if is_text and (source := yaml_text.respell(lines.text, node, wanted, column)):
            lines.splice(node.start, node.end, source)
        elif parent.style:
            space = " " if node.start == node.end else ""
            lines.splice(node.start, node.end, space + yaml_write.flow(wanted))
        elif parent.kind == "list":
            index = parent.entries.index(entry)
            self._exchange(parent, index, index + 1, [("", wanted)])
        else:
            lines.replace(entry, *yaml_write.after_key(wanted, self.indent, column))


def _edit(text: str, wanted: list[Any]) -> str:
    roots = yaml_tree.parse(text)
    if not roots:  # nothing but comments
        return text + yaml_write.block(wanted[0], yaml_write.Indent()) if wanted[0] else text
    for _ in range(_PASSES):
        editor = _Editor(text, roots)
        for root, document in zip(roots, wanted, strict=False):
            editor.document(root, document)
        text = editor.lines.result()
        roots = yaml_tree.parse(text)
        found = [data(root) or None for root in roots] or [None]
        if same(found, [document or None for document in wanted]):
            return text
    raise CommandError("cannot change this YAML without changing the meaning of another part")


def edit(text: str, wanted: list[Any]) -> str:
    """`wanted` has the data of each document. Raises YAMLError or CommandError."""
    if text.endswith("\n") or not text:
        return _edit(text, wanted)
    return _edit(text + "\n", wanted).removesuffix("\n")
