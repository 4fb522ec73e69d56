"""Pushes lists and pending changes to nginx in the sidecar's place."""

import itertools
from collections.abc import Iterable

from benchmarks.rig import Figures, Rig
from endpointsync.model.changes import Changes, Edit
from endpointsync.model.covers import Cover, start_of
from tests.lab.apps import App, address

_PODS = 8
# Resource versions. The pods that the controller lists are older than each change of a rule.
_LISTED_BORN, _FIRST_CHANGE, _EARLY_BORN = 1_000_000_000, 1_000_001_000, 1_000_009_000


def pods(number: int) -> list[str]:
    return [address(40_000 + (number + n) % 9973) for n in range(_PODS)]


def new_routes(routes: Iterable[tuple[str, str]]) -> str:
    """The table of pending changes, with a new Ingress for each of these hosts and paths."""
    table = Changes()
    for number, (host, path) in enumerate(routes):
        key = f"shop/new{number}"
        cover = Cover(ingresses=[key], paths=[(host, start_of(path), len(path))])
        edit = Edit(f"ingress {key}", cover, _FIRST_CHANGE + number, 1, 1, 1)
        assert table.add(edit).edit is edit, "the table is full"
    return table.text


class Pusher:
    """Takes the sidecar's place, and holds every backend."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        state = self._call("state")
        self._common = {"instance": state["instance"], "epoch": state["epoch"] + 1}
        self._common["lease_ms"] = 600_000
        self._common["confirmed_post"] = state["posts"]
        self._call("claim", self._common | {"writer": "1" * 16})
        self._bases = itertools.count(state["generation"])
        self.push(changes=new_routes([]))
        for number, app in enumerate(rig.apps):
            self.hold(app, pods(number))

    def _call(self, route: str, message: object = None) -> Figures:
        response = self._rig.sidecar.control(route, message)
        assert response.status == 200, response.text
        return dict(response.json)

    def push(self, **fields: object) -> None:
        base = next(self._bases)
        self._call(
            "push", self._common | {"base": base, "generation": base + 1, "entries": {}} | fields
        )

    def hold(self, app: App, listed: list[str], early: str | None = None) -> None:
        """`early` is a pod that the controller does not list. It is newer than each change."""
        born = dict.fromkeys(listed, _LISTED_BORN) | ({early: _EARLY_BORN} if early else {})
        entry = {"service": f"shop/{app.name}", "identities": [app.service["spec"]["clusterIP"]]}
        entry["peers"] = " ".join(f"{pod}:8080" for pod in born)
        entry["births"] = " ".join(f"{version}.0" for version in born.values())
        self.push(entries={app.backend: entry})
