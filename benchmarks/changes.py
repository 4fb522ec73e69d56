"""A hundred Services that change in turn, through the API server or pushed by the lab."""

import itertools

from benchmarks.rig import Figures, Rig
from tests.lab.apps import App, address
from tests.lab.session import Lab

APPS, _PODS = 100, 8


def pods(number: int) -> list[str]:
    return [address(40_000 + (number + n) % 9973) for n in range(_PODS)]


def create_apps(lab: Lab) -> list[App]:
    return [lab.app(f"app{n}", pods(n)) for n in range(APPS)]


class Pusher:
    """Takes the sidecar's place, and holds every backend."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        state = self._call("state")
        self._common = {"instance": state["instance"], "epoch": state["epoch"] + 1}
        self._common["lease_ms"] = 600_000
        self._common["answered"] = state.get("posts", 0)
        self._call("claim", self._common | {"writer": "1" * 16})
        self._bases = itertools.count(state["generation"])
        for number in range(APPS):
            self.change(number)

    def _call(self, route: str, message: object = None) -> Figures:
        response = self._rig.sidecar.control(route, message)
        assert response.status == 200, response.text
        return dict(response.json)

    def change(self, number: int) -> None:
        app, base = self._rig.apps[number % APPS], next(self._bases)
        entry = {"service": f"shop/{app.name}", "identities": [app.service["spec"]["clusterIP"]]}
        entry |= {"peers": " ".join(f"{pod}:8080" for pod in pods(number)), "draining": ""}
        message = {"base": base, "generation": base + 1, "entries": {app.backend: entry}}
        self._call("push", self._common | message)
