"""Creates and deletes Services under traffic, and shows whether memory stays flat.

    python -m tests.lab.soak --minutes 30

With the scripted controller nginx is never reloaded, since new workers would hide a leak in the old
ones. The real controller reloads it in every round, so that run judges the master instead.
"""

import argparse
import collections
import itertools
import statistics
import sys
import time

from tests import lab as lab_package
from tests.lab import REAL_CONTROLLER
from tests.lab.apps import address
from tests.lab.process import memory_mib, until
from tests.lab.scripted import View
from tests.lab.session import Lab

_ALIVE, _NEW_EACH_ROUND = 200, 10
_MOST_TURNS = 100  # of changes to every Service, to fill the history
_GROWTH, _SLACK_MIB = 1.03, 0.5


def _create(lab, number):
    notes = {"affinity": "cookie"} if number % 3 == 0 else None
    return lab.app(f"soak{number}", [address(number)], notes)


def _publish(lab, ingress, newest):
    """Gives nginx the Services that exist. Returns a function from an app to its host."""
    if not REAL_CONTROLLER:
        ingress.post(View(lab.cluster).http({})[0])
        return lambda app: app.backend
    ingress.sync()
    # Old workers take up the post too, so it can arrive before the reload that adds the hosts.
    until(lambda: 404 not in ingress.served(newest.host), 60, 0.1)
    return lambda app: app.host


def _fill_history(lab, sidecar, apps):
    """It has a limit, but the soak's own changes would take half of the run to reach that."""
    for turn in range(_MOST_TURNS):
        lab.cluster.each(lambda app, turn=turn: app.set([address(turn)]), apps)
        if sidecar.get(f"/history?since=1h&what={apps[0].backend}").json["forgotten_until"]:
            return
    raise AssertionError("the history has no limit")


def _move_pods(ingress, sidecar, apps, host, pods):
    """Yields what is wrong. The rules of a new Ingress count as pending for two syncs, so its old
    pod may serve until the worker has read the controller's post with the new ones."""
    for app in apps:
        allowed = {*pods, address(int(app.name.removeprefix("soak")))}
        app.set(pods)
        sidecar.acknowledged(app.backend, *pods)
        if others := ingress.served(host(app)) - allowed:
            yield f"{app.backend} has {pods}, but answered with {others}"
    for app in apps:
        until(lambda app=app: ingress.served(host(app)) <= set(pods))


def soak(lab, ingress, sidecar, seconds):
    ingress.free = REAL_CONTROLLER
    sidecar.install()
    ingress.sync()
    sidecar.start(drain_seconds=seconds / 30, audit_seconds=max(1, seconds / 10))
    watched = {f"worker {n}": pid for n, pid in enumerate(sorted(ingress.workers()))}
    if REAL_CONTROLLER:
        watched = {"master": ingress.master()}
    alive = collections.deque(_create(lab, number) for number in range(_ALIVE))
    numbers = itertools.count(_ALIVE)
    _publish(lab, ingress, alive[-1])
    _fill_history(lab, sidecar, alive)
    samples, began, wrong = collections.defaultdict(list), time.monotonic(), []
    while (elapsed := time.monotonic() - began) < seconds:
        for number in itertools.islice(numbers, _NEW_EACH_ROUND):
            alive.append(_create(lab, number))
        while len(alive) > _ALIVE:
            alive.popleft().delete()
        host = _publish(lab, ingress, alive[-1])
        newest = list(itertools.islice(reversed(alive), _NEW_EACH_ROUND))
        pods = [address(number + n) for n in range(3)]
        wrong += _move_pods(ingress, sidecar, newest, host, pods)
        state = sidecar.control("state").json
        reading = {"sidecar": memory_mib(sidecar.child)}
        reading |= {name: memory_mib(pid) for name, pid in watched.items()}
        reading["dict"] = (state["dict_bytes"] - state["dict_free_bytes"]) / 2**20
        for part, mib in reading.items():
            samples[part, int(elapsed / seconds * 6)].append(mib)
        print(f"\r{elapsed:.0f} of {seconds:.0f} s", end="", file=sys.stderr, flush=True)
    sixths = {part: [statistics.median(samples[part, n]) for n in range(6)] for part in reading}
    return sixths, next(numbers), wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=30)
    seconds = max(60, parser.parse_args().minutes * 60)
    lab_package.enter()
    with Lab() as lab, lab.pod() as (ingress, sidecar):
        sixths, services, wrong = soak(lab, ingress, sidecar, seconds)
    print(f"\n{lab_package.describe()}\n{services} Services, {len(wrong)} served wrongly")
    for line in wrong:
        print(line)
    print("Median MiB in each sixth of the run. The first is the warm-up.")
    flat = True
    for part, medians in sixths.items():
        allowed = medians[1] * _GROWTH + (0.05 if part == "dict" else _SLACK_MIB)
        flat &= medians[-1] <= allowed
        print(
            f"{part:<10}",
            *(f"{m:7.2f}" for m in medians),
            "" if medians[-1] <= allowed else "grows",
        )
    return 0 if flat and not wrong else 1


if __name__ == "__main__":
    sys.exit(main())
