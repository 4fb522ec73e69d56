"""The locks that all workers share, counted for each request under callgrind.

Two cores cannot show what they cost with 64 workers, so they are counted instead of timed.
"""

import contextlib
import re
import shutil

from benchmarks.changes import APPS, Pusher, create_apps, new_routes, pods
from benchmarks.rig import VERSIONS, Figures, Rig
from tests.lab import REAL_CONTROLLER, web
from tests.lab.apps import A
from tests.lab.session import Lab

_REQUESTS, _WARM_UP = 500, 20
# Each request for the status page has the counts written to a file, and starts them anew.
_CALLGRIND = [
    *("valgrind", "--tool=callgrind", "--smc-check=all-non-file", "--compress-strings=no"),
    *("--dump-before=ngx_http_stub_status_handler", "--callgrind-out-file=/tmp/counts"),
]
_LOCKS = re.compile(r"^cfn=ngx_shmtx_lock\ncalls=(\d+)", re.MULTILINE)


def _count(rig: Rig, requests: int, path: str = "/") -> int:
    ingress = rig.ingress
    with contextlib.closing(web.connect(ingress.port)) as connection:
        for _ in range(requests):
            assert web.exchange(connection, path, None, {"Host": rig.apps[0].host}).status == 200
    assert web.request(ingress.status_port, "/nginx_status").status == 200
    (file,) = (ingress.directory / "tmp").glob("counts.*")
    text = file.read_text()
    file.unlink()
    return sum(map(int, _LOCKS.findall(text)))


def _for_each_request(rig: Rig, path: str = "/") -> float:
    return round(_count(rig, _REQUESTS, path) / _REQUESTS, 1)  # timers take a few too


def _of_side(rig: Rig, post: bytes, side: str) -> Figures:
    """Another backend has just changed. Then the loaded one gets an early pod, and its host gets 50
    pending changes."""
    if side != "stock":
        rig.sidecar.env["PYTHONPATH"] = str(VERSIONS[side])
        rig.sidecar.install()
    with rig.ingress.alone(_CALLGRIND, post):
        pusher = Pusher(rig) if side != "stock" else None
        _count(rig, 1)
        if pusher:
            pusher.hold(rig.apps[-1], pods(APPS))
        _count(rig, 0)
        figures = {side: _for_each_request(rig)}
        if pusher and side == "endpointsync":
            app = rig.apps[0]
            pusher.push(changes=new_routes((app.host, f"/users/{n}") for n in range(50)))
            pusher.hold(app, pods(0), early=A)
            for name, path in (("not_covered", "/"), ("covered", "/users/7")):
                _count(rig, _WARM_UP, path)  # the early pod passes its trial
                figures[name] = _for_each_request(rig, path)
        return figures


def compare(lab: Lab, scale: float) -> Figures:
    if not (REAL_CONTROLLER and shutil.which("valgrind")):
        return {"skipped": "it needs the real controller and valgrind"}
    with lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.apps = create_apps(lab)
        ingress.sync()
        post = web.request(ingress.status_port, "/configuration/backends").body
        ingress.stop()
        figures: Figures = {}
        for side in ("stock", *VERSIONS):
            figures |= _of_side(rig, post, side)
        return figures
