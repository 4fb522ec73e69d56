"""Runs traffic and endpoint churn through a seeded series of faults, and judges the responses.

    python -m tests.lab.chaos --faults 200 --seed 1

Each change gives a Service a higher address, so a response shows how new its list is. Three things
suspend the promises, until traffic has converged:

- the lease ends;
- the API server has been away. The watch of slices may then have skipped changes, and new pods
  wait until the watches of rules are back too;
- nginx reloads close to a time in which the sidecar could not watch the rules. It may then have
  loaded a rule that the sidecar has never seen, so new pods wait for the controller.

Even then no list may be older than the controller's. Each post lists a pod that has already left
the slices, and a request that waits for rules gets 503 until the sidecar has checked that address.
"""

import argparse
import bisect
import collections
import contextlib
import math
import random
import signal
import sys
import threading
import time

from tests import lab as lab_package
from tests.lab.apps import A, B, C, D, address, address_number
from tests.lab.load import Load
from tests.lab.process import send, until
from tests.lab.session import Lab

LEASE = 8
_BALANCERS = ({}, {"load-balance": "ewma"}, {"upstream-hash-by": "$host"}, {"affinity": "cookie"})
_FIRST = range(1000, 60000, 15000)  # of the addresses of each: no two pods share one
_CONVERGE_SECONDS = 60
# Unknown rules are pending from 1 s before the fault, until two posts that are 2 s apart have come
# at least 8 s after it. These bounds have some room on both sides.
_SECONDS_BEFORE_UNKNOWN_RULES, _POSTS_AFTER_UNKNOWN_RULES = 2, 12
_SECONDS_TO_READ_A_POST = 0.25
# After a restart, the lab's controller may sync up to 100 times a second, so the sidecar can skip a
# post that a worker reads. That worker keeps it until it has read the next post from `post_late`.
_SECONDS_ON_A_SKIPPED_POST = 2.5


class Timeline:
    """For one Service, a list number that only grows, and since when it has been known."""

    def __init__(self, first):
        self.times, self.numbers = [-math.inf], [first]

    def add(self, number, at):
        self.numbers.append(max(number, self.numbers[-1]))
        self.times.append(at)

    def at(self, moment):
        return self.numbers[bisect.bisect(self.times, moment) - 1]


class Chaos:
    def __init__(self, lab, ingress, sidecar, seed):
        self.lab, self.ingress, self.sidecar = lab, ingress, sidecar
        self.random, self.stopped = random.Random(seed), threading.Event()
        self.apps = [
            lab.app(f"moving{n}", [address(_FIRST[n])], each) for n, each in enumerate(_BALANCERS)
        ]
        self.bystanders = [lab.app(f"still{n}", [A, B], _BALANCERS[n]) for n in range(2)]
        self.bystanders.append(lab.app("crashing", [A, B, C]))
        self.remote = lab.app("remote", [A, D])  # it has a load of its own, which may hang
        self.ejection_counts = collections.Counter()
        self.large = lab.app("large", [A])
        self.written = dict(zip(self.apps, _FIRST, strict=True))
        self.acknowledged = {app: Timeline(first) for app, first in self.written.items()}
        self.posted = {app: Timeline(first) for app, first in self.written.items()}
        self.controller = threading.Lock()  # held while the controller is to post nothing
        self.suspended, self.unreachable, self.convergence = [], [], collections.defaultdict(list)
        self.history, self.lapses, self.unread_posts = [(-math.inf, "the start")], 0, []
        self.reloaded_at, self.posts_since_unknown_rules = -math.inf, math.inf
        self.faults = {
            self.kill_sidecar: 3,
            self.kill_sidecars_child: 2,
            self.freeze_sidecar: 3,
            self.kill_sidecar_past_lease: 1,
            self.freeze_sidecar_past_lease: 1,
            self.kill_apiserver_and_force_410: 1,
            self.freeze_apiserver: 2,
            self.kill_worker: 3,
            self.freeze_worker: 3,
            self.reload_nginx: 3,
            self.restart_nginx: 2,
            self.fill_dict: 2,
            self.crash_pod: 2,
            self.lose_node: 2,
        }

    def churn(self):
        while not self.stopped.wait(0.03):
            app = random.choice(self.apps)
            with contextlib.suppress(OSError, AssertionError):  # one end or the other is down
                number = self.written[app] + 1
                app.set([address(number)])
                self.written[app] = number
                query = f"backend={app.backend}&address={address(number)}&state=in&timeout=0.2"
                if self.sidecar.get(f"/wait?{query}", seconds=0.3).status == 200:
                    self.acknowledged[app].add(number, time.monotonic())

    def post_late(self):
        """The controller posts lists that are a few changes old."""
        while not self.stopped.wait(1.1):
            with self.controller:
                backends = {each["name"]: each for each in self.ingress.backends()}
                late = {
                    app: max(self.written[app] - 2, self.posted[app].numbers[-1])
                    for app in self.apps
                }
                for app, number in late.items():
                    backends[app.backend]["endpoints"][0]["address"] = address(number)
                began = time.monotonic()
                self.ingress.post(list(backends.values()), wait=False)
                self.unread_posts.append((began, time.monotonic() + _SECONDS_TO_READ_A_POST))
                self.posts_since_unknown_rules += 1
            for app, number in late.items():
                self.posted[app].add(number, time.monotonic())

    def kill_sidecar(self):
        self.sidecar.stop()
        self.sidecar.start()

    def kill_sidecars_child(self):
        victim = self.sidecar.child
        send(victim, signal.SIGKILL)
        until(lambda: self.sidecar.child != victim and self.sidecar.health() == "ok", 90)

    def freeze_sidecar(self):
        self.has_frozen = True
        with self.sidecar.process.frozen():
            time.sleep(self.random.uniform(0.2, 2))

    def _await_answer(self):
        until(lambda: self.sidecar.control("state").json["lease_ms"] > 2000)

    def _await_lapse(self):
        until(lambda: not self.sidecar.control("state").json["lease_ms"])
        time.sleep(0.3)

    def kill_sidecar_past_lease(self):
        self.sidecar.stop()
        self._await_lapse()
        self.sidecar.start()

    def freeze_sidecar_past_lease(self):
        with self.sidecar.process.frozen():
            self._await_lapse()

    @contextlib.contextmanager
    def _without_apiserver(self):
        """The controller needs the API server too, so it has nothing new to post meanwhile."""
        with self.controller:
            self._await_answer()
            since = time.monotonic()
            ages = lambda: [w["age_seconds"] for w in self.sidecar.status()["watches"].values()]  # noqa: E731
            until(lambda: max(ages()) < time.monotonic() - since - 0.1, step=0.1)
            yield
            until(lambda: self.sidecar.health() == "ok", _CONVERGE_SECONDS)

    def kill_apiserver_and_force_410(self):
        lists = self.sidecar.metric("lists_total")
        with self._without_apiserver():
            self.lab.cluster.restart_apiserver()
            self.ended = time.monotonic()
            until(lambda: self.sidecar.metric("lists_total") > lists, _CONVERGE_SECONDS, 0.1)

    def freeze_apiserver(self):
        with self._without_apiserver(), self.lab.cluster.apiserver.frozen():
            time.sleep(self.random.choice((1, 2, LEASE + 2)))
            self.ended = time.monotonic()

    def kill_worker(self):
        with self.controller:
            victim = self.random.choice(sorted(self.ingress.workers()))
            send(victim, signal.SIGKILL)
            until(lambda: len(self.ingress.workers() - {victim}) == 2)

    def freeze_worker(self):
        self.has_frozen = True
        with self.ingress.workers_frozen([self.random.choice(sorted(self.ingress.workers()))]):
            time.sleep(self.random.uniform(0.2, 2))

    def reload_nginx(self):
        with self.controller:
            self.ingress.reload()
        self.reloaded_at = time.monotonic()

    def restart_nginx(self):
        with self.controller:
            began = time.monotonic()
            self.ingress.restart()
            self.unreachable.append((began, time.monotonic()))
        self.reloaded_at = time.monotonic()
        self.unread_posts.append((began, self.reloaded_at + _SECONDS_ON_A_SKIPPED_POST))

    def fill_dict(self):
        self.ingress.fill_dict()
        self.large.set([address(n) for n in range(900)])
        until(lambda: self.sidecar.explain(self.large.backend)["reason"] == "dict-full")
        time.sleep(1)
        self.ingress.empty_dict()
        self.large.set([A])

    def crash_pod(self):
        self._kill_pod(self.bystanders[-1], C, self.lab.pods.crash, A, B)

    def lose_node(self):
        self._kill_pod(self.remote, D, self.lab.pods.silence, A)

    def _kill_pod(self, app, pod, kill, *others):
        """Kubernetes never learns of it. Once it is out, a quick fault must not bring it back."""

        def is_out():
            self.ingress.poke(app.host)
            return self.sidecar.holds(app.backend, *others)

        kill(pod)
        until(is_out, _CONVERGE_SECONDS)
        with self.controller:
            self._await_answer()
            self.freeze_sidecar()
        self.random.choice((self.reload_nginx, self.kill_worker))()
        for response in self.ingress.responses(app.host):
            good = response.status == 200 and pod not in response.tried
            self.ejection_counts["good" if good else "sent to an ejected pod"] += 1
        self.lab.pods.recover(pod)
        self.ended = time.monotonic()
        until(lambda: self.sidecar.holds(app.backend, pod, *others), 2 * _CONVERGE_SECONDS)

    def _has_reloaded_near_unknown_rules(self, fault, began, posts_before):
        """Call this once after each fault. It also notes whether that has hidden the rules."""
        name = fault.__name__
        if "apiserver" in name or ("sidecar" in name and fault != self.freeze_sidecar):
            self.posts_since_unknown_rules = 0
            return self.reloaded_at > began - _SECONDS_BEFORE_UNKNOWN_RULES
        return self.reloaded_at > began and posts_before < _POSTS_AFTER_UNKNOWN_RULES

    def inject(self, fault):
        oldest_epoch = self.sidecar.control("state").json["oldest_epoch"]
        began, self.ended, self.has_frozen = time.monotonic(), None, False
        self.history.append((began, fault.__name__))
        posts_before = self.posts_since_unknown_rules
        fault()
        ended, goals = self.ended or time.monotonic(), dict(self.written)
        withholds = self._has_reloaded_near_unknown_rules(fault, began, posts_before)

        def converged():
            # The controller's posts alone would also move traffic on, but never that early.
            if any(self.acknowledged[app].numbers[-1] <= goals[app] for app in self.apps):
                return False
            served = {app: self.ingress.served(app.host, 1) for app in self.apps}
            return self.sidecar.health() == "ok" and all(
                isinstance(pod, str) and address_number(pod) > goals[app]
                for app, pods in served.items()
                for pod in pods
            )

        try:
            until(converged, _CONVERGE_SECONDS, 0.05)
            self.convergence[fault.__name__].append(time.monotonic() - ended)
        except TimeoutError:
            self.convergence[fault.__name__].append(math.inf)
        # The controller posts every second, so a sidecar that stands for 2 s loses its lease.
        lapsed = self.sidecar.control("state").json["oldest_epoch"] != oldest_epoch
        stops_pushes = "sidecar" in fault.__name__ or self.has_frozen
        self.lapses += lapsed and not fault.__name__.endswith("past_lease")
        is_restart = fault in (self.restart_nginx, self.kill_apiserver_and_force_410)
        if (lapsed and stops_pushes) or withholds or is_restart:
            self.suspended.append((began, time.monotonic()))
        elif fault == self.freeze_apiserver:
            self.suspended.append((ended, time.monotonic()))

    def run(self, count, seconds):
        """Every kind of fault comes once, and then they are drawn by weight."""
        series = self.random.sample(list(self.faults), len(self.faults))
        series += self.random.choices(list(self.faults), list(self.faults.values()), k=count)
        self.sidecar.set(dict_size="1m").install()
        self.ingress.sync()
        self.sidecar.start(lease_seconds=LEASE, eject="true")
        threads = [
            threading.Thread(target=job, daemon=True) for job in (self.churn, self.post_late)
        ]
        hosts, deadline = (
            [app.host for app in self.apps + self.bystanders],
            time.monotonic() + seconds,
        )
        with Load(self.ingress.port, hosts, seconds=seconds + 120) as load:
            for thread in threads:
                thread.start()
            try:
                for number, fault in enumerate(series[:count], 1):
                    if time.monotonic() < deadline:
                        self.inject(fault)
                        print(f"{number}/{count} {fault.__name__}", file=sys.stderr, flush=True)
                assert all(thread.is_alive() for thread in threads)
            finally:
                self.stopped.set()
                for thread in threads:
                    thread.join()
        return self.judge(load.samples) + self.ejection_counts

    def judge(self, samples):
        apps, counts = {app.host: app for app in self.apps}, collections.Counter()

        def during(windows, sample):
            return any(start <= sample.ended and sample.began <= end for start, end in windows)

        for sample in samples:
            app = apps.get(sample.host)
            _, fault = self.history[bisect.bisect(self.history, (sample.began,)) - 1]
            if during(self.unreachable, sample):
                verdict = "while nginx restarted"
            elif (
                app
                and sample.outcome == 503
                and during(self.suspended, sample)
                and during(self.unread_posts, sample)
            ):
                verdict = "503 just after a post, during such a fault"
            elif isinstance(sample.outcome, int):
                kind = "moving" if app else "untouched"
                verdict = f"failed, {kind} backend, with status {sample.outcome} after {fault}"
            elif not app or address_number(sample.outcome) >= self.acknowledged[app].at(
                sample.began
            ):
                verdict = "good"
            elif not during(self.suspended, sample):
                verdict = f"sent to a removed address, after {fault}"
            elif address_number(sample.outcome) >= self.posted[app].at(sample.began - 2.5):
                verdict = "on the controller's list, during such a fault"
            else:
                verdict = "older than the controller's list"
            counts[verdict] += 1
        return counts

    def passed(self, counts):
        fine = {"good", "while nginx restarted", "on the controller's list, during such a fault"}
        fine.add("503 just after a post, during such a fault")
        times = [each for times in self.convergence.values() for each in times]
        return counts["good"] > 0 and counts.keys() <= fine and all(map(math.isfinite, times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=30, help="no fault starts after this")
    options = parser.parse_args()
    lab_package.enter()
    with Lab() as lab, lab.pod() as (ingress, sidecar):
        chaos = Chaos(lab, ingress, sidecar, options.seed)
        counts = chaos.run(options.faults, options.minutes * 60)
    print(f"\n{lab_package.describe()}\n\n{'fault':<32}{'times':>6}{'longest to converge':>22}")
    for name, times in sorted(chaos.convergence.items()):
        print(f"{name.replace('_', ' '):<32}{len(times):>6}{max(times):>20.2f} s")
    print(f"{chaos.lapses} brief faults left a post unanswered, and so ended the lease")
    print(f"\n{sum(chaos.written.values()) - sum(_FIRST)} changes. Requests:")
    for verdict in (
        "sent to a removed address",
        "sent to an ejected pod",
        "failed, untouched backend",
    ):
        if not any(each.startswith(verdict) for each in counts):
            counts[verdict] = 0
    for verdict, count in counts.items():
        print(f"{count:>10}  {verdict}")
    return 0 if chaos.passed(+counts) else 1


if __name__ == "__main__":
    sys.exit(main())
