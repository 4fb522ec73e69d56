"""What a request costs nginx, counted under callgrind: instructions, and locks that workers share.

The count does not depend on what else the machine is doing. It leaves out the kernel's part of a
request, which we do not change, so its ratios overstate our cost. LuaJIT compiles other code in
each process, by chance, so each turn has a new one.
"""

import contextlib
import itertools
import math
import re
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import Figures, Rig, progress
from tests.lab import REAL_CONTROLLER, ROOT, web
from tests.lab.apps import App, address
from tests.lab.released import RELEASED_TREE
from tests.lab.session import Lab

_TURNS, _PODS, _APPS = 12, 8, 100
_WARM_UP, _REQUESTS = 2200, 2200
_REQUESTS_PER_CHANGE = 110  # 100 changes a second, on a core that serves 11,000 requests
# Each request for the status page has the counts written to a file, and starts them anew.
_CALLGRIND = [
    *("valgrind", "--tool=callgrind", "--smc-check=all-non-file", "--compress-strings=no"),
    *("--dump-before=ngx_http_stub_status_handler", "--callgrind-out-file=/tmp/counts"),
]
_LOCKS = re.compile(r"^cfn=ngx_shmtx_lock\ncalls=(\d+)", re.MULTILINE)


class Cost(NamedTuple):
    instructions: float
    locks: float


class _Writer:
    """Pushes in the sidecar's place, so that changes and requests keep their proportion."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._numbers = rig, itertools.count()
        state = self._call("state")
        self._common = {"instance": state["instance"], "epoch": 1, "lease_ms": 600_000}
        self._call("claim", self._common | {"writer": "1" * 16})
        self._base = itertools.count()
        for app in rig.apps:
            self._push(app, 0)

    def _call(self, route: str, message: object = None) -> Figures:
        response = self._rig.sidecar.control(route, message, **{"Endpointsync-Protocol": "1"})
        assert response.status == 200, response.text
        return dict(response.json)

    def _push(self, app: App, first: int) -> None:
        entry = {"service": f"shop/{app.name}", "identities": [app.service["spec"]["clusterIP"]]}
        listed = " ".join(f"{address(first + n)}:8080" for n in range(_PODS))
        entries, base = {app.backend: entry | {"peers": listed, "draining": ""}}, next(self._base)
        self._call(
            "push", self._common | {"base": base, "generation": base + 1, "entries": entries}
        )

    def change(self) -> None:
        """Of each Service in turn, but for the one that takes the load."""
        number = next(self._numbers)
        self._push(self._rig.apps[1 + number % (len(self._rig.apps) - 1)], 1 + number)


def _count(rig: Rig, requests: int, change: Callable[[], None]) -> Cost:
    ingress = rig.ingress
    with contextlib.closing(web.connect(ingress.port)) as connection:
        for number in range(requests):
            if number % _REQUESTS_PER_CHANGE == 0:
                change()
            assert web.exchange(connection, "/", None, {"Host": rig.apps[0].host}).status == 200
    assert web.request(ingress.status_port, "/nginx_status").status == 200
    (file,) = (ingress.directory / "tmp").glob("counts.*")
    text = file.read_text()
    file.unlink()
    total = int(re.findall(r"^totals: (\d+)", text, re.MULTILINE)[0])
    return Cost(total / requests, sum(map(int, _LOCKS.findall(text))) / requests)


def _turn(rig: Rig, post: bytes, tree: Path | None) -> dict[str, Cost]:
    (rig.ingress.mount / "safe.lua").unlink(missing_ok=True)
    if tree:
        rig.sidecar.env["PYTHONPATH"] = str(tree)
        rig.sidecar.install()
    with rig.ingress.alone(_CALLGRIND, post):
        change = _Writer(rig).change if tree else lambda: None
        _count(rig, _WARM_UP, change)
        return {
            "changing": _count(rig, _REQUESTS, change),
            "idle": _count(rig, _REQUESTS, lambda: None),
        }


def _summary(costs: list[Cost], stock: list[Cost]) -> Figures:
    """The error is the standard error of the ratio of the means."""
    ours, theirs = ([each.instructions for each in side] for side in (costs, stock))
    errors = [statistics.stdev(s) / statistics.mean(s) / len(s) ** 0.5 for s in (ours, theirs)]
    return {
        "instructions": round(statistics.mean(ours)),
        "each": sorted(map(round, ours)),
        "locks": round(statistics.mean(each.locks for each in costs), 2),
        "ratio": round(statistics.mean(theirs) / statistics.mean(ours), 3),
        "error": round(math.hypot(*errors), 3),
    }


def compare(lab: Lab, scale: float) -> Figures:
    if not (REAL_CONTROLLER and shutil.which("valgrind")):
        return {"skipped": "it needs the real controller and valgrind"}
    trees = {"stock": None, "released": RELEASED_TREE, "endpointsync": ROOT}
    turns: dict[str, list[dict[str, Cost]]] = {side: [] for side in trees}
    with lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.apps = [lab.app(f"app{n}", list(map(address, range(_PODS)))) for n in range(_APPS)]
        ingress.sync()
        post = web.request(ingress.status_port, "/configuration/backends").body
        ingress.stop()
        for number in range(rig.scaled(_TURNS)):
            progress(f"  turn {number + 1}")
            for side, tree in trees.items():
                turns[side].append(_turn(rig, post, tree))
    return {
        state: {
            side: _summary([t[state] for t in turns[side]], [t[state] for t in turns["stock"]])
            for side in trees
        }
        for state in ("idle", "changing")
    }
