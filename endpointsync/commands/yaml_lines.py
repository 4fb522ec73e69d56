"""Splices for a YAML text: where an entry's lines begin and end, and where new ones belong."""

import re
from collections.abc import Iterator

from endpointsync.commands import yaml_tree
from endpointsync.commands.yaml_tree import Entry, Node
from endpointsync.commands.yaml_write import Indent

_DASH = re.compile(r"^ *(-)", re.MULTILINE)


def _nested_blocks(node: Node) -> Iterator[Entry]:
    for entry in node.entries:
        if entry.value.entries and not entry.value.style:
            if node.kind == "map":
                yield entry
            yield from _nested_blocks(entry.value)


class Lines:
    """All positions are in the text as it was given, which ends with a line break."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._splices: list[tuple[int, int, str]] = []

    def splice(self, start: int, end: int, new: str) -> None:
        self._splices.append((start, end, new))

    def result(self) -> str:
        parts, done = [], 0
        for start, end, new in sorted(self._splices, key=lambda splice: splice[:2]):
            parts += [self.text[done:start], new]
            done = max(done, end)
        return "".join(parts) + self.text[done:]

    def _line(self, position: int) -> int:
        return self.text.rfind("\n", 0, position) + 1

    def _next_line(self, position: int) -> int:
        return self.text.index("\n", position) + 1

    def _column(self, position: int) -> int:
        return position - self._line(position)

    def _start(self, node: Node, index: int) -> int:
        """Of an entry: its key, or its dash."""
        start = node.entries[index].key.start
        if node.kind == "map" or node.style:
            return start
        above = node.entries[index - 1].value.end if index else self._line(node.start)
        dash = _DASH.search(self.text, above, start)
        return dash.start(1) if dash else node.start

    def _below(self, position: int, column: int) -> int:
        """The next line, or the one after the comments that are indented into this entry."""
        found = start = self._next_line(position)
        while start < len(self.text):
            line = self.text[start : self._next_line(start) - 1]
            if line.strip() and not line.lstrip().startswith("#"):
                break
            start += len(line) + 1
            if len(line) - len(line.lstrip(" ")) > column:
                found = start
        return found

    def column_of(self, node: Node) -> int:
        return self._column(self._start(node, 0))

    def indent(self, roots: list[Node]) -> Indent:
        """As the first nested map and the first list have it."""
        steps: dict[str, int] = {}
        for root in roots:
            for key, value in _nested_blocks(root):
                steps.setdefault(value.kind, self.column_of(value) - self._column(key.start))
        return Indent(steps.get("map", 2), steps.get("list", 0))

    def insert(self, node: Node, index: int, lines: str) -> None:
        if index:
            position = self._below(node.entries[index - 1].value.end, self.column_of(node))
        else:
            position = self._line(self._start(node, 0))
        self.splice(position, position, lines)

    def delete(self, node: Node, index: int) -> None:
        start = self._start(node, index)
        if self.text[self._line(start) : start].strip() and index + 1 < len(node.entries):
            self.splice(start, self._start(node, index + 1), "")  # the next key gets the dash
        else:
            self.splice(self._line(start), self._next_line(node.entries[index].value.end), "")

    def exchange_in_brackets(self, node: Node, start: int, end: int, new: list[str]) -> None:
        entries = node.entries
        if start:
            added = "".join(f", {each}" for each in new)
            self.splice(entries[start - 1].value.end, entries[end - 1].value.end, added)
        elif end < len(entries):
            added = "".join(f"{each}, " for each in new)
            self.splice(entries[0].key.start, entries[end].key.start, added)
        else:
            self.splice(node.start + 1, node.end - 1, ", ".join(new))

    def replace(self, entry: Entry, beside: str, below: str) -> None:
        """Gives a key a new value. An empty value or an alias is remembered in a comment."""
        key, old = entry
        source = self.text[old.start : old.end]
        if self._line(old.start) > key.start:
            self.splice(self.text.index(":", key.end) + 1, old.end, f" {beside}".rstrip())
        else:
            if (old.target or not yaml_tree.data(old)) and not (old.note or " " in source):
                beside = f"{beside} {yaml_tree.note(source)}".lstrip()
            self.splice(old.start, old.end, beside if source else f" {beside}".rstrip())
        position = self._below(old.end, self._column(key.start))
        self.splice(position, position, below)

    def restore(self, entry: Entry) -> None:
        """Undoes `replace`."""
        node, note = entry.value, entry.value.note
        assert note
        spelling = "" if note[1] == "blank" else f" {note[1]}"
        self.splice(min(node.start - 1, note.start()), note.end(), spelling)
        if node.end > note.end():
            first = self._next_line(note.end())
            if node.entries:
                first = self._line(self._start(node, 0))
            self.splice(first, self._next_line(node.end), "")

    def replace_document(self, root: Node, lines: str) -> None:
        if root.start == root.end:  # blank, after its ---
            start = end = self._next_line(self.text.rindex("---", 0, root.start + 1))
        elif root.entries and not root.style:
            start, end = self._line(root.start), self._next_line(root.end)
        else:
            start, end = root.start, root.end
            lines = ("\n" if self._column(start) else "") + lines.removesuffix("\n")
        self.splice(start, end, lines)
