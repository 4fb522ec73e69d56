"""Edits YAML text until it holds the wanted data, and leaves all else as it was written.

Loading and dumping the user's file would give all of it one indentation and one spelling. So this
compares the parsed data with the wanted data, and makes *splices*, each of which replaces one range
of the text. It then parses the result, and fails unless that has the wanted data and every line
that was not meant to change.

A `Node` is a parsed value with its position in the text, and a `Member` is one key of a map or one
item of a list. A map or list has a `style` if it is in brackets, and none if it is a block. A
*note* is a comment such as "# was [] before endpointsync". It is left where an empty value or an
alias is replaced, so that `helm-values --remove` can put that back. A map's `earlier` has the
values that its notes or its merge key (<<) give.
"""

import bisect
import contextlib
import difflib
import re
import statistics
from collections.abc import Iterator
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import warn, yaml_write
from endpointsync.tools.helm.yaml_read import MERGE, NOTE, Member, Node, at, parse, with_lf

# Stands for the value of a member that must be deleted.
_GONE = object()
# An edit inside an anchor also changes its aliases, so a second pass writes those out with the data
# that they had. The last pass only confirms the result.
_PASSES = 3


def _match(node: Node, wanted: Any) -> tuple[list[Any], Any]:
    """Pairs the members of a map or list with the wanted data. List items are paired by `name`.

    Returns the value that each member must get, or _GONE, and the data to add after the last
    member.
    """
    if isinstance(wanted, list):
        values, rest = [], wanted[::-1]
        for member in node.members:
            stays = rest and at(rest[-1], "name") == at(member.value.data, "name")
            values.append(rest.pop() if stays else _GONE)
        return values, rest[::-1]
    values, last = [], {member.key: member for member in node.members}
    for member in node.members:
        key, present, earlier = member.key, member.value.data, node.data.earlier
        if key == MERGE and isinstance(present, dict):
            values.append({name: each for name, each in present.items() if name in wanted})
        elif key == MERGE or (key in wanted and member is not last[key]):
            values.append(present)
        elif not member.note and present != wanted.get(key) == earlier.get(key, _GONE):
            # The merge key already gives the wanted value, so this member is not needed.
            values.append(_GONE)
        else:
            values.append(wanted.get(key, _GONE))
    rest = [key for key in wanted if key not in last and node.data.get(key, _GONE) != wanted[key]]
    return values, {key: wanted[key] for key in rest}


def _spellings(source: str, node: Node, new: str, column: int) -> Iterator[str]:
    """Yields ways to write a changed string in the style that it has in `source`. Some may parse to
    another string, so the caller must test each."""
    old, new = node.data.rstrip("\n"), new.rstrip("\n")
    if node.style == "|":  # each line of the string is one line of the source
        (header, *lines), before, after = source.split("\n"), old.split("\n"), new.split("\n")
        margin = " " * next(len(a) - len(b) for a, b in zip(lines, before, strict=False) if b)
        for verb, i, j, low, high in difflib.SequenceMatcher(None, before, after).get_opcodes()[
            ::-1
        ]:
            if verb != "equal":
                lines[i:j] = [line and margin + line for line in after[low:high]]
        yield "\n".join([header, *lines])
    # The string loses its last line.
    elif old.startswith(new):
        yield re.sub(rf"(\\n|\s+){re.escape(old.removeprefix(new).strip())}", "", source)
    # The string gains a last line.
    elif new.startswith(old):
        ending = {'"': r'(\\n)*"\Z', "'": r"\s*'\Z"}.get(node.style, r"\Z")
        start = re.sub(ending, "", source)
        spaces = [*re.findall(r"\n( +)\S", source), " " * (column + 2)][0]
        for gap in ("", "\\n", "\n" + spaces, "\n\n" + spaces):
            yield start + gap + new.removeprefix(old).strip() + source[len(start) :]
    else:
        yield node.style + new + node.style


class _Editor:
    """Collects one pass of splices. All positions are in the text as it was given."""

    def __init__(self, text: str, roots: list[Node]) -> None:
        self.text = text
        self.splices: list[tuple[int, int, str]] = []
        self.changing: list[tuple[int, int]] = []  # the members whose lines may differ afterwards
        steps = dict(reversed([step for root in roots for step in self.steps(root)]))
        self.indent = yaml_write.Indent(steps.get(False, 2), steps.get(True, 0))

    def steps(self, node: Node) -> Iterator[tuple[bool, int]]:
        """Yields, for each block below a key, whether it is a list and how far it is indented. New
        lines copy the indentation of the file's first map and first list."""
        for key, start, value, _ in node.members:
            if key and value.members and not value.style:
                yield isinstance(value.data, list), self.column(value.start) - self.column(start)
            yield from self.steps(value)

    def line(self, position: int) -> int:
        return self.text.rfind("\n", 0, position) + 1

    def next_line(self, position: int) -> int:
        return self.text.index("\n", position) + 1

    def column(self, position: int) -> int:
        return position - self.line(position)

    def splice(self, start: int, end: int, new: str) -> None:
        self.splices.append((start, end, new))

    def insert_below(self, end: int, column: int, lines: str) -> None:
        """Inserts lines below the line in which `end` is. They also go below any comments that
        follow and are indented deeper than `column`, because a new | block would take those as its
        own text."""
        position = self.next_line(end)
        deeper = re.compile(rf"( *(#.*)?\n)* {{{column + 1},}}(#.*)?\n").match(self.text, position)
        position = deeper.end() if deeper else position
        self.splice(position, position, lines)

    def document(self, root: Node, wanted: Any) -> None:
        if (root.data or {}) == (wanted or {}) or self.within(root, wanted or {}):
            return
        self.changing.append((root.start, root.end))
        lines = "\n" * bool(self.column(root.start)) + yaml_write.block(
            wanted or {}, self.indent, 0
        )
        self.splice(root.start, root.end, lines if root.start == root.end else lines[:-1])

    def within(self, node: Node, wanted: Any) -> bool:
        """Edits a map or list member by member. Returns False if it must be replaced as a whole."""
        if not node.members or not isinstance(
            wanted, list if isinstance(node.data, list) else dict
        ):
            return False
        values, added = _match(node, wanted)
        if node.style and all(value is _GONE for value in values):
            return False
        follows_one = False
        for index, (member, value) in enumerate(zip(node.members, values, strict=True)):
            if value is not _GONE:
                follows_one = True
                self.member(node, member, value)
            elif not node.style:
                self.changing.append((member.start, member.value.end))
                self.splice(self.line(member.start), self.next_line(member.value.end), "")
            elif follows_one:
                self.splice(node.members[index - 1].value.end, member.value.end, "")
            else:
                self.splice(member.start, node.members[index + 1].start, "")
        end, column = node.members[-1].value.end, self.column(node.start)
        if node.style and (added or _GONE in values):
            self.changing.append((node.start, node.end))
            self.splice(end, end, f", {yaml_write.flow(added)[1:-1]}" if added else "")
        elif added:
            self.insert_below(end, column, yaml_write.block(added, self.indent, column))
        return True

    def member(self, parent: Node, member: Member, wanted: Any) -> None:
        """Gives one member the wanted value, and rewrites as little of it as it can."""
        node, column = member.value, self.column(member.start)
        is_as_before = member.note and parent.data.earlier[member.key] == wanted
        if node.data == wanted or (wanted and not is_as_before and self.within(node, wanted)):
            return
        self.changing.append((member.start, node.end))
        source = self.text[node.start : node.end]
        if member.note and is_as_before:
            self.restore(node, member.note)
        elif spelling := self.respell(parent, node, wanted, column):
            self.splice(node.start, node.end, spelling)
        elif parent.style:
            self.splice(node.start, node.end, " " * (not source) + yaml_write.flow(wanted))
        elif not member.key or (node.members and not node.style):
            whole = {member.key: wanted} if member.key else [wanted]
            self.splice(
                member.start, node.end, yaml_write.block(whole, self.indent, column).strip()
            )
        else:
            beside, below = yaml_write.after_key(wanted, self.indent, column)
            if below and (node.style == "*" or not node.data) and not re.search("[\n#]", source):
                beside = f"{beside} {NOTE.format(source or 'blank')}".lstrip()
            self.splice(node.start, node.end, " " * (not source) + beside)
            self.insert_below(node.end, column, below)

    def restore(self, node: Node, note: re.Match[str]) -> None:
        """Puts back the empty value or the alias that a note names."""
        start, is_blank = min(node.start, note.start()), note[1] == "blank"
        self.splice(start - is_blank, note.end(), "" if is_blank else note[1])
        first = self.line(node.start) if node.members else self.next_line(note.end())
        self.splice(first, self.next_line(node.end), "")

    def respell(self, parent: Node, node: Node, wanted: Any, column: int) -> str:
        """Returns a changed string in its present style, or "" if no such spelling parses right."""
        are_text = isinstance(wanted, str) and isinstance(node.data, str) and node.data.strip()
        if are_text and node.style != "*" and (node.style == '"' or not parent.style):
            for each in _spellings(self.text[node.start : node.end], node, wanted, column):
                with contextlib.suppress(ValueError):
                    if parse(f"{' ' * column}key: {each}\n")[0].data == {"key": wanted}:
                        return each
        return ""

    def other_lines(self) -> list[str]:
        """Returns the lines that belong to no changing member, and so must survive the edit."""
        parts, done = [], 0
        for start, end in sorted(self.changing):
            parts.append(self.text[done : self.line(start)])
            done = max(done, self.text.find("\n", end) + 1 or end)
        return ("".join(parts) + self.text[done:]).split("\n")


def _apply(text: str, splices: list[tuple[int, int, str]]) -> str:
    """Makes the splices in a text that may have any kind of line break.

    Their positions come from a copy with only LF, so they count CRLF as one character. New lines
    get the line break that is most common in the text.
    """
    usual = statistics.mode(re.findall(r"\r\n?|\n", text))
    pairs = [found.start() - count for count, found in enumerate(re.finditer("\r\n", text))]
    parts, done = [], 0
    for start, end, new in sorted(splices, key=lambda splice: splice[:2]):
        parts += [text[done : start + bisect.bisect_left(pairs, start)], new.replace("\n", usual)]
        done = max(done, end + bisect.bisect_left(pairs, end))
    return "".join(parts) + text[done:]


def _edit(text: str, wanted: list[Any]) -> str:
    for _ in range(_PASSES):
        plain = with_lf(text)
        roots = parse(plain) or [Node(len(plain), len(plain), None)]
        if [root.data or None for root in roots] == [each or None for each in wanted]:
            return text
        editor = _Editor(plain, roots)
        for root, document in zip(roots, wanted, strict=True):
            editor.document(root, document)
        text = _apply(text, editor.splices)
        remaining = iter([*with_lf(text).split("\n"), ""])
        if not all(line in remaining for line in editor.other_lines()):
            raise ValueError("one of your lines would be lost")
    raise ValueError("some of your data would change")


def edit(text: str, wanted: list[Any]) -> str:
    """Returns the text, edited so that each YAML document has its data in `wanted`. Raises
    CommandError if that cannot be done safely."""
    try:
        if text.endswith(("\n", "\r")):
            return _edit(text, wanted)
        if not text:
            return _edit("\n", wanted).lstrip("\n")
        line_break = statistics.mode(re.findall(r"\r\n?|\n", text) or ["\n"])
        edited = _edit(text + line_break, wanted).removesuffix(line_break)
        before, after = ([r.data for r in parse(with_lf(text)[:end])] for end in (-1, None))
        if before != after and edited != text:
            warn("the | or > text in the last line has no line break at its end, and may gain one")
        return edited
    except ValueError as error:
        raise CommandError(
            f"cannot edit this YAML safely: {error}; write controller's lists and snippets as"
            " plain blocks, without anchors or merge keys, or copy ours in from manifests/helm/"
        ) from error
