"""Which backends wait for the controller to load a rule. evidence.py says when it has.

Invariant: the edits are in the order in which we saw them, and each has a later time than the last.
Times are arguments: there is no clock here.
"""

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

from endpointsync.model.affected import EVERY_BACKEND, Names

_MOST_EDITS = 1000
NO_BACKEND = "-"


class Edit(NamedTuple):
    """A change that the controller has to load."""

    at: float
    label: str  # of the object
    names: Names  # the backends that wait for it, which are none if it is harmless
    is_single: bool  # or else it stands for any number of changes, which we have not seen
    version: int = 0  # its resource version; 0 if the pods have been checked against that
    before: int = 0  # the digest of the rule that it replaces, or 0 for none
    after: int | None = None  # the same of the new rule, if we know it


class Waits:
    def __init__(self) -> None:
        self._edits = collections.deque[Edit]()
        self._named: dict[str, Edit] = {}  # the last edit that each backend waits for
        self._every: Edit | None = None

    def __bool__(self) -> bool:
        return bool(self._edits)

    def awaited(self, name: str) -> Edit | None:
        return self._named.get(name) or self._every

    def open(self) -> dict[str, str]:
        """The label that each backend waits for, with "" for all of them.

        An edit that makes none wait is there too, or its load would pass for that of a later one.
        """
        harmless = {NO_BACKEND: self._edits[-1].label} if self._edits else {}
        every = {"": self._every.label} if self._every else {}
        return harmless | every | {name: edit.label for name, edit in self._named.items()}

    def begin(self, edit: Edit) -> None:
        if self._edits and edit.at <= self._edits[-1].at:
            edit = edit._replace(at=math.nextafter(self._edits[-1].at, math.inf))
        if len(self._edits) == _MOST_EDITS:
            self._edits.popleft()
            self._edits[0] = self._edits[0]._replace(is_single=False)
        self._edits.append(edit)
        if edit.names is EVERY_BACKEND:
            self._every = edit
        self._named |= dict.fromkeys(edit.names or (), edit)

    def share(self, name: str, other: str) -> None:
        """Has the other backend wait for all that this one does."""
        edit, own = self._named.get(name), self._named.get(other)
        if edit and not (own and own.at >= edit.at):
            self._named[other] = edit

    def oldest(self, names: Collection[str] | None = None) -> float:
        """The time of the first edit, or the first for one of these backends, if we can tell."""
        for edit in self._edits:
            if not edit.is_single:
                break
            if names is None or not (edit.names or frozenset()).isdisjoint(names):
                return edit.at
        return -math.inf

    def first_after(self, at: float, earlier: Edit | None = None) -> Edit | None:
        """That no later one has undone. We cannot tell for an object whose first we have missed."""
        firsts = {earlier.label: earlier} if earlier else {}
        for edit in self._edits:
            if edit.at > at and firsts.setdefault(edit.label, edit).before == edit.after:
                del firsts[edit.label]
        return next((edit for edit in firsts.values() if edit.is_single), None)

    def end(self, until: float) -> Names:
        """The edits up to this time have loaded. Returns the backends that they concern."""
        is_for_all = False
        while self._edits and self._edits[0].at <= until:
            is_for_all |= self._edits.popleft().names is EVERY_BACKEND
        if self._every and self._every.at <= until:
            self._every, is_for_all = None, True
        names = {name for name, edit in self._named.items() if edit.at <= until}
        for name in names:
            del self._named[name]
        return EVERY_BACKEND if is_for_all else frozenset(names)
