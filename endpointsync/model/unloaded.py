"""The edits that nginx may not have loaded, for what operators are told. No request depends on it.

An edit that has reached us since the last reload is not loaded, unless it changes nothing in nginx.
One from before that reload may be missing too, because a slow sync can have begun before the edit.
"""

from typing import NamedTuple


class UnloadedEdit(NamedTuple):
    label: str  # the object, such as "ingress shop/web"
    at: float
    before: int  # the digest that the object had until then


class Unloaded:
    def __init__(self) -> None:
        # Each object's first edit since the last reload, the oldest first, and its last's time.
        self._edits: dict[str, UnloadedEdit] = {}
        self._last_at: dict[str, float] = {}
        # The time of each object's last edit between the last two reloads. An earlier edit is
        # loaded, because the sync of the last reload began after the reload before it.
        self._before_reload: dict[str, float] = {}
        self._loaded_at = 0.0

    @property
    def oldest(self) -> UnloadedEdit | None:
        """The oldest edit since the last reload."""
        return next(iter(self._edits.values()), None)

    def candidates(self, applied_until: float) -> dict[str, float]:
        """Each object that may not be loaded, with the time of its edit. `applied_until` is the
        time up to which the controller has surely applied every edit."""
        earlier = {label: at for label, at in self._before_reload.items() if at > applied_until}
        return {label: edit.at for label, edit in self._edits.items()} | earlier

    def add(self, edit: UnloadedEdit, after: int) -> None:
        """An object that is changed and changed back does not count."""
        self._last_at[edit.label] = edit.at
        if self._edits.setdefault(edit.label, edit).before == after:
            del self._edits[edit.label], self._last_at[edit.label]

    def inherit(self, edit: UnloadedEdit, present: int) -> None:
        """Takes the oldest edit that an earlier sidecar knew of, and its object's digest now."""
        self._edits.pop(edit.label, None)
        if edit.before != present:
            self._edits = {edit.label: edit} | self._edits

    def follow(self, loaded_at: float, applied_until: float) -> None:
        """Takes when nginx last loaded nginx.conf, and up to when every edit is surely applied."""
        if loaded_at != self._loaded_at:
            self._loaded_at, self._before_reload = loaded_at, {}
        while (oldest := self.oldest) and oldest.at <= max(loaded_at, applied_until):
            del self._edits[oldest.label]
            last_at = self._last_at.pop(oldest.label, oldest.at)
            if last_at > applied_until:
                self._before_reload[oldest.label] = last_at
