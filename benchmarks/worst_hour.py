"""A node pool that drains, and a sidecar that gets no more CPU than it requests."""

import asyncio
import collections
import contextlib
import itertools
import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence

from benchmarks.probe import probing
from benchmarks.rig import (
    VERSIONS,
    Figures,
    Rig,
    background,
    counting_setbacks,
    progress,
    sides,
    spread,
    traffic,
)
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import DRAINING, App, address, endpoint
from tests.lab.load import Sample
from tests.lab.process import cpu_seconds, send
from tests.lab.session import Lab

_DRAINS, _WRITERS, _MOVE_SECONDS = 4, 16, 0.5
_CPU_REQUEST, _PERIOD_SECONDS = 0.025, 0.1  # the manifests', and that of the kernel's quota
_MOVES, _GRACE_SECONDS = 15, 8
_SYNC_SECONDS = 3.4


def _drain(rig: Rig, apps: Sequence[App]) -> None:
    """Each gets a terminating pod and a successor, and then that pod exits."""
    olds = {
        each["metadata"]["name"]: each["endpoints"][0]["addresses"][0]
        for each in rig.lab.cluster.items("EndpointSlice", rig.namespace)
        if each["endpoints"]
    }
    first = time.monotonic_ns()
    moves = [(app, address(30_000 + (first + n) % 29_000)) for n, app in enumerate(apps)]
    for has_exited in (False, True):

        def write(move: tuple[App, str], has_exited: bool = has_exited) -> None:
            app, new = move
            app.set([new, *[endpoint(olds[f"{app.name}-1"], DRAINING)] * (not has_exited)])

        rig.lab.cluster.each(write, moves, _WRITERS)


async def _moves_while(rig: Rig, apps: Sequence[App], lasts: Callable[[], bool]) -> list[float]:
    async with probing(rig) as probe, asyncio.TaskGroup() as tasks:
        moves = []
        for app in itertools.takewhile(lambda _: lasts(), apps):
            moves.append(tasks.create_task(probe.move(app)))
            await asyncio.sleep(_MOVE_SECONDS)
        return [each.seconds for each in await asyncio.gather(*moves)]


def _one_drain(rig: Rig) -> tuple[list[float], Figures]:
    count = rig.scaled(2000)
    rig.ingress.sync()
    writer = multiprocessing.get_context("fork").Process(
        target=_drain, args=(rig, rig.apps[-count:]), daemon=True
    )
    with counting_setbacks(rig) as setbacks:
        began = time.monotonic()
        writer.start()
        delays = asyncio.run(_moves_while(rig, rig.apps[:-count], writer.is_alive))
        writer.join()
        assert writer.exitcode == 0, "the drain has failed"
        seconds = time.monotonic() - began
        time.sleep(2 * _SYNC_SECONDS)  # the last posts may bring a setback too
    return delays, setbacks | {"seconds": round(seconds)}


def drain(rig: Rig) -> Figures:
    """Bystanders' changes, while 2,000 Services drain as fast as the API server takes that.

    One drain gives only some ten samples, so each side but stock has several, in turns.
    """
    delays: dict[str, list[float]] = {side: [] for side in sides()}
    sums = {side: collections.Counter[str]() for side in sides()}
    for turn in range(rig.scaled(_DRAINS)):
        for side in sides(with_stock=REAL_CONTROLLER and not turn)[:: (-1) ** turn]:
            progress(f"  {side}")
            rig.become(side)
            found, counts = _one_drain(rig)
            delays[side] += found
            sums[side].update(counts)
    return {side: spread(delays[side]) | dict(sums[side]) for side in sides()}


def _starve(rig: Rig) -> Callable[[int], None]:
    """Returns one period of a CPU quota. The sidecar is stopped once it has spent that."""
    budgets: dict[int, float] = {}

    def period(_: int) -> None:
        child, ends_at = rig.sidecar.child, time.monotonic() + _PERIOD_SECONDS * 0.9
        with contextlib.suppress(OSError):  # it has just been replaced
            used = cpu_seconds(child)
            budgets[child] = min(budgets.get(child, used), used) + _CPU_REQUEST * _PERIOD_SECONDS
            if used < budgets[child]:
                send(child, signal.SIGCONT)
            while cpu_seconds(child) < budgets[child] and time.monotonic() < ends_at:
                time.sleep(0.002)
            if cpu_seconds(child) >= budgets[child]:
                send(child, signal.SIGSTOP)

    return period


def _roll(rig: Rig, app: App) -> list[str]:
    """Replaces its pod again and again. Each answers on for a while, as with a preStop hook."""
    pods, lagging = [address(50_000 + n) for n in range(rig.scaled(_MOVES) + 1)], 2
    for number in range(1, len(pods) + lagging):
        if number < len(pods):
            app.set([pods[number], endpoint(pods[number - 1], DRAINING)])
        if number > lagging:
            rig.lab.pods.stop(pods[number - lagging - 1])
        time.sleep(_GRACE_SECONDS / lagging)
    return pods[1:]


def _arrivals(samples: list[Sample], pods: list[str]) -> list[float]:
    """For each pod, when the last request went to an earlier one, or failed."""
    return [
        max(each.began for each in samples if each.outcome not in pods[number:])
        for number in range(len(pods))
    ]


def starved(lab: Lab, scale: float) -> Figures:
    """The pods run side by side, with their controllers in step, at 100 writes a second."""
    if not REAL_CONTROLLER:
        progress("skipping starved: it needs the real controller")
        return {}
    with contextlib.ExitStack() as stack:
        rigs = {s: Rig(lab, *stack.enter_context(lab.pod(n)), scale) for n, s in enumerate(sides())}
        first, app = rigs["stock"], lab.app("rolling", [address(50_000)])
        first.grow(first.scaled(300), 1)
        for side, rig in rigs.items():
            rig.start_controller()
            rig.become(side)
        with contextlib.ExitStack() as frozen:
            for rig in rigs.values():
                frozen.enter_context(rig.ingress.controller_frozen())
            others = itertools.cycle(first.apps)
            stack.enter_context(background(lambda _: next(others).set([first.new_address()]), 0.01))
            time.sleep(_SYNC_SECONDS)
        with contextlib.ExitStack() as load:
            setbacks = {s: load.enter_context(counting_setbacks(rig)) for s, rig in rigs.items()}
            samples = {s: load.enter_context(traffic(r, [app.host], 0.04)) for s, r in rigs.items()}
            for side in VERSIONS:
                load.enter_context(background(_starve(rigs[side]), _PERIOD_SECONDS))
            pods = _roll(first, app)
    stock = _arrivals(samples["stock"], pods)
    return {
        side: {
            "requests": len(each),
            "failed": sum(isinstance(sample.outcome, int) for sample in each),
            "most_seconds_behind_stock": round(
                max(own - theirs for own, theirs in zip(_arrivals(each, pods), stock, strict=True)),
                2,
            ),
        }
        | setbacks[side]
        for side, each in samples.items()
    }
