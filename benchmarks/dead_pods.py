"""One of three pods dies, unknown to Kubernetes, behind five proxies with the same load."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import proxies
from benchmarks.rig import Figures, progress
from tests.lab.apps import A, B, C
from tests.lab.session import Lab
from tests.lab.web import fetch

_PODS = [A, B, C]
_PER_SECOND = 100  # for each side
_TARGET = "/?sleep=0.01"
_BEFORE, _DEAD, _AFTER = 2, 15, 11  # seconds; nginx's max_fails takes up to 10 to forgive
_SLOW_SECONDS, _PATIENCE_SECONDS = 1, 10


class Request(NamedTuple):
    began: float
    seconds: float
    pod: str  # empty if it failed
    tried: str

    @property
    def is_slow(self) -> bool:
        return bool(self.pod) and self.seconds > _SLOW_SECONDS


async def _ask(port: int, host: str) -> Request:
    began = time.monotonic()
    text = await fetch(port, _TARGET, f"Host: {host}\r\n", _PATIENCE_SECONDS)
    headers = dict(re.findall(r"\nx-(\w+): ([^\r]+)", text.lower()))
    return Request(
        began, time.monotonic() - began, headers.get("pod", ""), headers.get("tried", "")
    )


async def _load(port: int, host: str) -> list[Request]:
    began, requests = time.monotonic(), []
    for number in range((_BEFORE + _DEAD + _AFTER) * _PER_SECOND):
        await asyncio.sleep(began + number / _PER_SECOND - time.monotonic())
        requests.append(asyncio.create_task(_ask(port, host)))
    return await asyncio.gather(*requests)


async def _round(
    lab: Lab, ports: dict[str, int], host: str, pod: str, kill: Callable[[str], None]
) -> dict[str, Figures]:
    loads = {side: asyncio.create_task(_load(port, host)) for side, port in ports.items()}
    await asyncio.sleep(_BEFORE)
    await asyncio.to_thread(kill, pod)
    await asyncio.sleep(_DEAD)
    recovering = time.monotonic()
    await asyncio.to_thread(lab.pods.recover, pod)
    return {side: _judge(await load, pod, recovering) for side, load in loads.items()}


def _judge(requests: list[Request], pod: str, recovering: float) -> Figures:
    met = [r.began for r in requests if r.pod != pod and (r.is_slow or not r.pod or pod in r.tried)]
    back = [r.began for r in requests if r.pod == pod and r.began > recovering]
    return {
        "requests": len(requests),
        "slow": sum(each.is_slow for each in requests),
        "failed": sum(not each.pod for each in requests),
        "longest_s": round(max(each.seconds for each in requests), 2),
        "out_s": round(max(met) - min(met), 2)
        if met
        else 0,  # from the first to meet it to the last
        "back_s": round(min(back) - recovering, 2) if back else _AFTER,
    }


def _total(rounds: list[Figures]) -> Figures:
    """Counts are summed, and times are the worst."""
    return {k: (max if k.endswith("_s") else sum)(each[k] for each in rounds) for k in rounds[0]}


def compare(lab: Lab, scale: float) -> Figures:
    app, figures = lab.app("web", _PODS), {}
    with contextlib.ExitStack() as stack:
        ports = {}
        for slot, side in enumerate(("stock", "endpointsync", "ejecting")):
            ingress, sidecar = stack.enter_context(lab.pod(slot))
            ingress.flags, ingress.free, ports[side] = [], True, ingress.port
            if side != "stock":
                sidecar.install()
            ingress.sync()
            if side != "stock":
                sidecar.start(eject=side == "ejecting")
        ports["nginx"] = stack.enter_context(proxies.plain_nginx(lab, _PODS, 8500)).port
        ports["haproxy"] = stack.enter_context(proxies.haproxy(lab, _PODS, 8600)).port
        for fault, kill in (("crash", lab.pods.crash), ("lost_node", lab.pods.silence)):
            progress(f"  {fault}")
            victims = _PODS if scale == 1 else _PODS[:1] if fault == "crash" else _PODS[1:2]
            rounds = [asyncio.run(_round(lab, ports, app.host, pod, kill)) for pod in victims]
            figures[fault] = {side: _total([each[side] for each in rounds]) for side in ports}
    return figures
