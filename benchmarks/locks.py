"""The locks that all workers share, counted for each request under callgrind.

Two cores cannot show what they cost with 64 workers, so they are counted instead of timed.
"""

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.changes import APPS, Pusher, create_apps
from benchmarks.rig import Figures, Rig
from tests.lab import REAL_CONTROLLER, ROOT, web
from tests.lab.released import RELEASED_TREE
from tests.lab.session import Lab

_REQUESTS = 500
# Each request for the status page has the counts written to a file, and starts them anew.
_CALLGRIND = [
    *("valgrind", "--tool=callgrind", "--smc-check=all-non-file", "--compress-strings=no"),
    *("--dump-before=ngx_http_stub_status_handler", "--callgrind-out-file=/tmp/counts"),
]
_LOCKS = re.compile(r"^cfn=ngx_shmtx_lock\ncalls=(\d+)", re.MULTILINE)


def _count(rig: Rig, requests: int, before: Callable[[], object] = lambda: None) -> int:
    ingress = rig.ingress
    before()
    with contextlib.closing(web.connect(ingress.port)) as connection:
        for _ in range(requests):
            assert web.exchange(connection, "/", None, {"Host": rig.apps[0].host}).status == 200
    assert web.request(ingress.status_port, "/nginx_status").status == 200
    (file,) = (ingress.directory / "tmp").glob("counts.*")
    text = file.read_text()
    file.unlink()
    return sum(map(int, _LOCKS.findall(text)))


def _for_each_request(rig: Rig, post: bytes, tree: Path | None) -> float:
    """Another backend has just changed."""
    if tree:
        rig.sidecar.env["PYTHONPATH"] = str(tree)
        rig.sidecar.install()
    with rig.ingress.alone(_CALLGRIND, post):
        pusher = Pusher(rig) if tree else None
        _count(rig, 1)
        _count(rig, 0, lambda: pusher and pusher.change(APPS - 1))
        return round(_count(rig, _REQUESTS) / _REQUESTS, 1)  # timers take a few too


def compare(lab: Lab, scale: float) -> Figures:
    if not (REAL_CONTROLLER and shutil.which("valgrind")):
        return {"skipped": "it needs the real controller and valgrind"}
    with lab.pod() as (ingress, sidecar):
        rig = Rig(lab, ingress, sidecar, scale)
        rig.apps = create_apps(lab)
        ingress.sync()
        post = web.request(ingress.status_port, "/configuration/backends").body
        ingress.stop()
        trees = {"stock": None, "released": RELEASED_TREE, "endpointsync": ROOT}
        return {side: _for_each_request(rig, post, tree) for side, tree in trees.items()}
