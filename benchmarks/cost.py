"""What endpointsync costs, and how that grows with the cluster.

The lab posts the controller's list here, because the real controller's sync time grows with the
square of the number of Services.
"""

import compileall
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.probe import measure
from benchmarks.rig import VERSIONS, Figures, Rig, sides, spread
from endpointsync.config.settings import Settings
from tests.lab.process import cpu_seconds, memory_mib, until
from tests.lab.scripted import View
from tests.lab.session import Lab

PODS = 8
_IMPORTS = (
    "import aiohttp.web, kubernetes.config, orjson, prometheus_client, pydantic.main, watchfiles"
)


def resize(rig: Rig, count: int) -> bytes:
    """Grows the cluster, and returns its post. As in a real one, each backend has an Ingress."""
    rig.forget_last_sidecar()
    rig.grow(rig.scaled(count), PODS, exposed=True)
    return post_all(rig)


def post_all(rig: Rig) -> bytes:
    view = View(rig.lab.cluster)
    for app in rig.apps:
        app.host = app.backend
    backends = [view.backend(app.backend, (app.namespace, app.name), 80, {}) for app in rig.apps]
    post = json.dumps(backends, separators=(",", ":")).encode()
    rig.ingress.post(post)
    return post


def _timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _workers_cpu(rig: Rig) -> float:
    return sum(map(cpu_seconds, rig.ingress.workers()))


def _cold_start(rig: Rig, post: bytes, side: str) -> Figures:
    cluster, sidecar = rig.lab.cluster, rig.sidecar
    bare = [sys.executable, "-m", "benchmarks.bare_list", cluster.url, cluster.ca, rig.lab.token]
    rig.become(side)
    lists, imports, starts, cpu, peaks = [], [], [], [], []
    tree = Path(sidecar.env["PYTHONPATH"])
    compileall.compile_dir(tree / "endpointsync", quiet=1)  # as installing it does
    for _ in range(15 if len(rig.apps) < 10_000 else 3):
        rig.forget_last_sidecar()
        lists.append(float(subprocess.check_output(bare)))
        imports.append(_timed(lambda: subprocess.check_call([sys.executable, "-c", _IMPORTS])))
        starts.append(_timed(sidecar.start))
        cpu.append(sidecar.cpu_seconds())
        assert sidecar.plane()["entries_pushed"] >= len(rig.apps)
        rig.ingress.post(post)  # a later post is read with all else in memory
        sidecar.caught_up()
        peaks.append(sidecar.peak_mib())
    return {
        "services": len(rig.apps),
        "bare_list": spread(lists),
        "interpreter": spread(imports),
        "to_healthy": spread(starts),
        "cpu_to_healthy": spread(cpu),
        "sidecar_peak_mib": round(max(peaks), 1),
        "dict_used_mib": round(sidecar.metric("dict_used_bytes") / 2**20, 1),
    }


def cold_start(rig: Rig, post: bytes) -> Figures:
    figures = {side: _cold_start(rig, post, side) for side in VERSIONS}
    return figures.pop("endpointsync") | figures


def relist(rig: Rig) -> Figures:
    """Restarting the API server expires the watches."""
    sidecar = rig.sidecar
    rig.switch(ours=True)
    Path(f"/proc/{sidecar.worker}/clear_refs").write_text("5")  # resets the peak
    before = memory_mib(sidecar.worker)
    rig.lab.cluster.namespace("later")  # so that the restart is at a newer version than the watches
    rig.lab.cluster.restart_apiserver()
    until(lambda: sidecar.metric("lists_total") >= 6, 120, 1)
    peak = memory_mib(sidecar.worker, "VmHWM")
    return {"services": len(rig.apps), "before_mib": round(before, 1), "peak_mib": round(peak, 1)}


def idle(rig: Rig) -> Figures:
    figures = {side: _idle(rig, side) for side in VERSIONS}
    return figures.pop("endpointsync") | figures


def _idle(rig: Rig, side: str) -> Figures:
    """A minute holds all that recurs but the audit, which is measured apart and added."""

    def api_requests() -> float:
        text = rig.lab.cluster.send("/metrics").text
        pattern = r'^apiserver_request_total\{.*resource="endpointslices".*\} (\S+)$'
        return sum(map(float, re.findall(pattern, text, re.MULTILINE)))

    sidecar = rig.sidecar.set(memory_limit="256m")  # as in the manifests, so it has one to watch
    rig.become(side)
    time.sleep(2)
    seconds, requests = rig.scaled(65), api_requests()
    before = sidecar.cpu_seconds()
    time.sleep(seconds)
    between_audits = (sidecar.cpu_seconds() - before) / seconds
    requests = api_requests() - requests

    sidecar.stop()
    sidecar.start(audit_seconds=4)
    before = sidecar.cpu_seconds()
    until(lambda: sidecar.metric("audits_total"), 60, 2)
    audit = (sidecar.cpu_seconds() - before) / Settings().audit_seconds
    sidecar.set(memory_limit="", audit_seconds="")
    return {
        "percent_of_a_core": round((between_audits + audit) * 100, 3),
        "of_which_the_audit": round(audit * 100, 3),
        "slice_requests_per_minute": round(requests / seconds * 60),
    }


def restart(rig: Rig) -> Figures:
    """nginx keeps the floor of its epochs only if the lease has never lapsed."""
    figures = {}
    for side in VERSIONS:
        rig.become(side)
        floors, seconds = [], []
        for _ in range(3):
            floors.append(_floor(rig))
            rig.sidecar.stop()
            seconds.append(_timed(rig.sidecar.start))
        floors.append(_floor(rig))
        figures[side] = spread(seconds) | {"lapses": len(set(floors)) - 1}
    return figures


def _floor(rig: Rig) -> int:
    return int(rig.sidecar.control("state").json["floor"])


def worker_start(rig: Rig) -> Figures:
    """A new worker's CPU until it has served a request, with the sidecar holding its lease."""
    figures = {}
    for side in sides(with_stock=True):
        rig.become(side)
        seconds = []
        for _ in range(3):
            rig.ingress.reload()
            rig.ingress.served(rig.apps[0].host, 1)
            seconds += map(cpu_seconds, rig.ingress.workers())
        figures[side] = spread(seconds)
    return figures


def _cost_of_changes(rig: Rig) -> dict[str, float]:
    """The request that shows each change is part of it."""
    measure(rig, rig.apps[:1], rig.scaled(100), 0.005)
    count = rig.scaled(300)
    before = rig.sidecar.cpu_seconds(), _workers_cpu(rig)
    for app in rig.apps[:count]:
        app.set([pod := rig.new_address()])
        time.sleep(0.005)
        until(lambda app=app, pod=pod: rig.ingress.get(app.host).outcome == pod, step=0.005)
    sidecar, nginx = rig.sidecar.cpu_seconds() - before[0], _workers_cpu(rig) - before[1]
    return {"sidecar": sidecar / count, "nginx": nginx / count, "both": (sidecar + nginx) / count}


def _by_part(turns: dict[str, list[dict[str, float]]]) -> Figures:
    return {
        side: {part: spread([turn[part] for turn in each]) for part in each[0]}
        for side, each in turns.items()
    }


def cpu_per_change(rig: Rig) -> Figures:
    turns: dict[str, list[dict[str, float]]] = {side: [] for side in VERSIONS}
    for side in [*turns] * 3:
        rig.become(side)
        time.sleep(2)  # until the new workers have collected their garbage
        turns[side] += [_cost_of_changes(rig) for _ in range(2)]
    return {"backends": len(rig.apps)} | _by_part(turns)


def cpu_growth(lab: Lab, scale: float) -> Figures:
    """Two pods, each with a namespace of its own, take turns: the machine's speed drifts."""
    with lab.pod(slot=1, real=False) as one, lab.pod(slot=2, real=False) as other:
        rigs = {"small": Rig(lab, *one, scale), "large": Rig(lab, *other, scale)}
        for name, rig in rigs.items():
            rig.namespace = lab.cluster.namespace(name)
            rig.sidecar.set(watch_namespace=name).install()
            rig.ingress.sync()
        for rig, count in zip(rigs.values(), (3000, 30000), strict=True):
            resize(rig, count)
            rig.switch(ours=True)
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in rigs}
        for name in [*rigs] * 10:
            turns[name].append(_cost_of_changes(rigs[name]))
    return _by_part(turns)
