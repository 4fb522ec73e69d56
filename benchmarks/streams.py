"""Fifty TCP and UDP services that move together, against one.

They move as fifty Services, which takes fifty writes, and as fifty ports of one, which takes one.
"""

import asyncio
import contextlib
import socket

from benchmarks.probe import measure
from benchmarks.rig import Figures, Rig, spread
from tests.lab.apps import A, App, address
from tests.lab.pods import UDP_PORT

_FIRST_PORT, _COUNT, _MOVES = 20_000, 50, 20


async def _answerer(port: int) -> str:
    loop, udp = asyncio.get_running_loop(), bool(port % 2)
    with socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM) as client:
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", port))
        await loop.sock_sendall(client, b"HEAD / HTTP/1.0\r\n\r\n")
        answer = ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                answer = (await loop.sock_recv(client, 1000)).decode()
    return answer if udp else answer.partition("X-Pod: ")[2].partition("\r")[0]


def _expose(rig: Rig, name: str, listeners: range) -> App:
    """Odd ports are UDP."""
    ports = [
        {"name": f"p{n}", "port": n, "protocol": "UDP" if n % 2 else "TCP"}
        | {"targetPort": UDP_PORT if n % 2 else 8080}
        for n in listeners
    ]
    app = rig.lab.app(name, None, spec={"ports": ports}, exposed=False)
    app.slice_ports = [
        {"name": p["name"], "protocol": p["protocol"], "port": p["targetPort"]} for p in ports
    ]
    app.set([A])
    app.listeners = listeners
    for n in listeners:
        rig.ingress.streams["udp" if n % 2 else "tcp"][n] = f"shop/{name}:{n}"
    return app


async def _reach(app: App, pod: str) -> bool:
    """Asks one port until that has moved, then all the others."""
    first, *others = app.listeners
    moved = await _answerer(first) == pod
    return moved and set(await asyncio.gather(*map(_answerer, others))) <= {pod}


def together(rig: Rig) -> Figures:
    rig.lab.pods.serve_udp(A, *map(address, range(2 * (_COUNT + 2) * (_MOVES + 1))))
    ports = range(_FIRST_PORT, _FIRST_PORT + 2 * _COUNT)
    apps = [_expose(rig, f"stream{n}", ports[n : n + 1]) for n in range(_COUNT)]
    wide = _expose(rig, "wide", ports[_COUNT:])
    rig.sidecar.set(stream_port=10272).install()
    rig.ingress.sync()
    moves = {"one": apps[:1], "fifty_services": apps}
    figures = {
        f"floor_{name}": spread(measure(rig, moved, _MOVES, 0.3, land=False, reach=_reach))
        for name, moved in moves.items()
    }
    rig.sidecar.start()
    for name, moved in (moves | {"fifty_ports": [wide]}).items():
        figures[name] = spread(measure(rig, moved, _MOVES, 0.3, reach=_reach))
    return figures
