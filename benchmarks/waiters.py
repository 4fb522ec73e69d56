"""What callers of /wait cost a bystander's change, while they wait on a very large backend."""

import contextlib
import json
import select
import socket
import time
from collections.abc import Iterator

from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, spread
from tests.lab.apps import App, address
from tests.lab.scripted import View

_CALLERS = 250
_FIRST_POD, _SLICE, _SLICES = 40_000, 1000, 10


@contextlib.contextmanager
def _large_backend(rig: Rig, post: bytes) -> Iterator[App]:
    app = App(rig.lab.cluster, "awaited").create(None, exposed=False)
    names = [f"{app.name}-{n + 1}" for n in range(rig.scaled(_SLICES))]
    for number, name in enumerate(names):
        app.set([address(_FIRST_POD + number * _SLICE + n) for n in range(_SLICE)], name=name)
    backend = View(rig.lab.cluster).backend(app.backend, (app.namespace, app.name), app.port, {})
    rig.ingress.post([*json.loads(post), backend])
    yield app
    for name in names:
        app.cluster.delete("EndpointSlice", app.namespace, name)
    app.delete("Service")
    rig.ingress.post(post)


@contextlib.contextmanager
def _waiting(rig: Rig, callers: int, query: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        calls = []
        for number in range(callers):
            call = stack.enter_context(socket.create_connection(("127.0.0.1", rig.sidecar.port)))
            target = f"/wait?address={address(_FIRST_POD + number)}&timeout=600{query}"
            call.sendall(f"GET {target} HTTP/1.0\r\n\r\n".encode())
            calls.append(call)
        time.sleep(2)
        yield
        assert not select.select(calls, [], [], 0)[0], "a caller has stopped waiting"


def _first_call(rig: Rig) -> float:
    """The CPU seconds of a call that names no backend, when nobody else is waiting."""
    before = rig.sidecar.cpu_seconds()
    assert rig.sidecar.get(f"/wait?address={address(_FIRST_POD)}&state=in").status == 200
    return float(rig.sidecar.cpu_seconds() - before)


def compare(rig: Rig, post: bytes) -> Figures:
    with _large_backend(rig, post) as app:
        sides = {
            "none": (0, ""),
            "with_backend": (_CALLERS, f"&backend={app.backend}"),
            "without_backend": (_CALLERS, ""),
        }
        seconds: dict[str, list[float]] = {side: [] for side in (*sides, "first_call_cpu")}
        rig.become("endpointsync")
        for side in [*sides] * 2:
            seconds["first_call_cpu"].append(_first_call(rig))
            with _waiting(rig, *sides[side]):
                seconds[side] += measure(rig, rig.apps[0], rig.scaled(100), 0.03)
            rig.sidecar.stop()  # which ends the waits
            rig.sidecar.start()
    return {side: spread(each) for side, each in seconds.items()}
