"""Tracks the edits of Ingresses and ConfigMaps that nginx may not have loaded yet.

This only tells operators what a slow ingress controller is behind on. No request depends on it.

An edit that the sidecar has seen since nginx's last reload is not loaded, unless it changes nothing
in nginx. An edit from before that reload may be missing too, because the controller may have read
the objects for that reload before the edit was made.
"""

from typing import NamedTuple


class UnloadedEdit(NamedTuple):
    label: str  # the object, such as "ingress shop/web"
    at: float
    before: int  # the digest that the object had until then


class Unloaded:
    def __init__(self) -> None:
        # Each object's first edit since the last reload, the oldest first, and the time of its
        # last.
        self._edits: dict[str, UnloadedEdit] = {}
        self._last_at: dict[str, float] = {}
        # The time of each object's last edit between the last two reloads. Any earlier edit is
        # loaded, because the controller began to prepare the last reload after the one before it.
        self._before_reload: dict[str, float] = {}
        self._loaded_at = 0.0

    @property
    def oldest(self) -> UnloadedEdit | None:
        """The oldest edit since the last reload."""
        return next(iter(self._edits.values()), None)

    def candidates(self, applied_until: float) -> dict[str, float]:
        """Returns each object that may not be loaded, with the time of its edit. The controller has
        surely applied every edit up to `applied_until`."""
        earlier = {label: at for label, at in self._before_reload.items() if at > applied_until}
        return {label: edit.at for label, edit in self._edits.items()} | earlier

    def add(self, edit: UnloadedEdit, after: int) -> None:
        """Records an edit that gives the object the digest `after`. If that puts the object back to
        what it was before its first edit, the object is forgotten."""
        self._last_at[edit.label] = edit.at
        if self._edits.setdefault(edit.label, edit).before == after:
            del self._edits[edit.label], self._last_at[edit.label]

    def inherit(self, edit: UnloadedEdit, present: int) -> None:
        """Records the oldest edit that an earlier sidecar knew of, unless the object's `present`
        digest shows that it has been undone since."""
        self._edits.pop(edit.label, None)
        if edit.before != present:
            self._edits = {edit.label: edit} | self._edits

    def follow(self, loaded_at: float, applied_until: float) -> None:
        """Drops the edits from before nginx's last reload, at `loaded_at`, and those up to
        `applied_until`, which the controller has surely applied."""
        if loaded_at != self._loaded_at:
            self._loaded_at, self._before_reload = loaded_at, {}
        while (oldest := self.oldest) and oldest.at <= max(loaded_at, applied_until):
            del self._edits[oldest.label]
            last_at = self._last_at.pop(oldest.label, oldest.at)
            if last_at > applied_until:
                self._before_reload[oldest.label] = last_at
