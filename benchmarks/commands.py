"""How long each command and route takes in a large cluster, and how long it delays a push.

The controller is behind on some backends, so that the answers have differences and a history.
Each call is first timed alone. It is then repeated while pods move back to back, and the slowest
of those moves shows how long the call has kept the sidecar from pushing.
"""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.probe import Probe, probing
from benchmarks.rig import VERSIONS, Figures, Rig, progress, timed
from tests.lab.apps import App, address
from tests.lab.process import until

_BEHIND, _EARLIER_MOVES = 100, 1000
_PAUSE_SECONDS, _IDLE_SECONDS = 0.002, 0.3
# `fleet` and `helm-values` run on a workstation, and the start has a scenario of its own.
_CALLS = (
    *("status", "doctor", "diff", "backends", "backends --failing", "explain {host}"),
    *("explain {pod}", "history", "report", "pause --dry-run", "wait {pod} in"),
    *("/livez", "/healthz", "/metrics", "/status", "/diff", "/backends", "/explain?what={host}"),
    *("/history", "/report", "/cluster-checks", "/wait?address={pod}&state=in"),
    "/wait?address={pod}&state=in&backend={backend}",
)


def _runs(rig: Rig) -> int:
    return rig.scaled(5 if len(rig.apps) < 10_000 else 3)


def _call(rig: Rig, text: str) -> None:
    if text.startswith("/"):
        response = rig.sidecar.get(text)
        assert response.status == 200, f"{text}: {response.text}"
        return
    result = rig.sidecar.command(*text.split())
    # `doctor` exits 1 here, because the lab's sidecar has no pod.
    is_well = result.returncode == 0 or (text == "doctor" and not result.stderr)
    assert is_well and result.stdout, f"{text}: {result.stdout}{result.stderr}"


async def _delays_during(
    probe: Probe, apps: Iterator[App], action: Callable[[], None]
) -> list[float]:
    """Times each move from its event, which leaves out the API server's time for the write."""
    running, delays = asyncio.ensure_future(asyncio.to_thread(action)), []
    while not (delays and running.done()):
        delays.append((await probe.move(next(apps))).since_event)
        await asyncio.sleep(_PAUSE_SECONDS)
    await running
    return delays


async def _push_delays(rig: Rig, calls: dict[str, Callable[[], None]]) -> dict[str, float]:
    """Returns for each call the slowest move, less the usual one. It is the median of the runs."""
    apps, added = itertools.cycle(rig.apps[: rig.scaled(_BEHIND)]), {}
    async with probing(rig) as probe:
        usual = statistics.median(await _delays_during(probe, apps, partial(time.sleep, 1)))
        for name, call in calls.items():
            runs = [await _delays_during(probe, apps, call) for _ in range(_runs(rig))]
            added[name] = statistics.median(map(max, runs)) - usual
    return added


def _pause_and_resume(rig: Rig) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {"pause": [], "resume": []}
    for _ in range(_runs(rig)):
        seconds["pause"].append(timed(partial(_call, rig, "pause")))
        until(lambda: not rig.sidecar.plane()["holding"])  # as in any pause of a useful length
        seconds["resume"].append(timed(partial(_call, rig, "resume")))
        rig.sidecar.caught_up()
    return seconds


def _of_side(rig: Rig, side: str) -> Figures:
    progress(f"  {side}")
    rig.become(side)
    asked, pod = rig.apps[-1], address(59_000)
    asked.set([pod])
    for number in range(rig.scaled(_EARLIER_MOVES)):
        rig.apps[number % rig.scaled(_BEHIND)].set([rig.new_address()])
    rig.sidecar.acknowledged(asked.backend, pod)
    # The scripted controller has put this Ingress's host in no nginx.conf, but the sidecar has it.
    words = {"host": f"{asked.name}.{asked.namespace}.test", "pod": pod, "backend": asked.backend}
    calls = {name: partial(_call, rig, name.format(**words)) for name in _CALLS}
    seconds = {name: [timed(c) for _ in range(_runs(rig))] for name, c in calls.items()}
    # The row `nothing` shows how much of a delay is the machine's own noise.
    added = asyncio.run(_push_delays(rig, calls | {"nothing": partial(time.sleep, _IDLE_SECONDS)}))
    seconds |= _pause_and_resume(rig)  # no move would land during a pause
    return {
        "seconds": {name: round(statistics.median(each), 3) for name, each in seconds.items()},
        "push_delay_ms": {name: round(each * 1000, 1) for name, each in added.items()},
    }


def compare(rig: Rig, _: bytes) -> Figures:
    return {side: _of_side(rig, side) for side in VERSIONS}
