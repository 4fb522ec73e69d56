"""The edits that have reached us since nginx last loaded nginx.conf, for what operators are told.

A load is no proof that it has an edit, but a quiet controller may give no proof for hours. So no
request depends on this.
"""

from typing import NamedTuple


class UnloadedEdit(NamedTuple):
    label: str  # the object, such as "ingress shop/web"
    at: float
    before: int  # the digest that the object had until then


class Unloaded:
    def __init__(self) -> None:
        self._edits: dict[str, UnloadedEdit] = {}  # the first of each object, the oldest first

    @property
    def oldest(self) -> UnloadedEdit | None:
        return next(iter(self._edits.values()), None)

    def add(self, edit: UnloadedEdit, after: int) -> None:
        """An object that is changed and changed back does not count."""
        if self._edits.setdefault(edit.label, edit).before == after:
            del self._edits[edit.label]

    def inherit(self, edit: UnloadedEdit, present: int) -> None:
        """Takes the oldest edit that an earlier sidecar knew of, and its object's digest now."""
        self._edits.pop(edit.label, None)
        if edit.before != present:
            self._edits = {edit.label: edit} | self._edits

    def drop_until(self, at: float) -> None:
        while (oldest := self.oldest) and oldest.at <= at:
            del self._edits[oldest.label]
