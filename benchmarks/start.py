"""How long the sidecar takes to start in a large cluster, and how much memory it needs there."""

import compileall
import statistics
import subprocess
import sys

from benchmarks.rig import VERSIONS, Figures, Rig, spread, timed

_IMPORTS = (
    "import aiohttp.web, kubernetes.config, orjson, prometheus_client, pydantic.main, watchfiles"
)


def _of_side(rig: Rig, post: bytes, side: str) -> Figures:
    cluster, sidecar = rig.lab.cluster, rig.sidecar
    bare = [sys.executable, "-m", "benchmarks.bare_list", cluster.url, cluster.ca, rig.lab.token]
    compileall.compile_dir(VERSIONS[side] / "endpointsync", quiet=1)  # as installing it does
    rig.become(side)
    lists, imports, starts, cpu, peaks = [], [], [], [], []
    for _ in range(rig.scaled(11 if len(rig.apps) < 10_000 else 3)):
        rig.forget_last_sidecar()
        lists.append(float(subprocess.check_output(bare)))
        imports.append(timed(lambda: subprocess.check_call([sys.executable, "-c", _IMPORTS])))
        starts.append(timed(sidecar.start))
        cpu.append(sidecar.cpu_seconds())
        rig.ingress.post(post)  # a later post is read with all else in memory
        sidecar.caught_up()
        peaks.append(sidecar.peak_mib())
    plane = sidecar.plane()
    not_fitting = list(plane["left_to_controller"].values()).count("dict-full")
    assert plane["backends"]["held"] + not_fitting == len(rig.apps), plane["backends"]
    own_seconds = statistics.median(starts) - statistics.median(imports)
    return {
        "services": len(rig.apps),
        "bare_list": spread(lists),
        "interpreter": spread(imports),
        "to_healthy": spread(starts),
        "cpu_to_healthy": spread(cpu),
        "over_bare_list": round(own_seconds / statistics.median(lists), 2),
        "sidecar_peak_mib": round(max(peaks), 1),
        "dict_used_mib": round(sidecar.metric("dict_used_bytes") / 2**20, 1),
        "backends_not_fitting": not_fitting,
    }


def compare(rig: Rig, post: bytes) -> Figures:
    return {side: _of_side(rig, post, side) for side in VERSIONS}
