"""The pods and their controllers, and one round of scenarios side by side."""

import contextlib
import itertools
import random
import threading
import time
from typing import NamedTuple

from tests.lab import REAL_CONTROLLER, kubelet
from tests.lab.apps import address
from tests.lab.assembly import Assembly
from tests.lab.duel import totals
from tests.lab.duel.faults import BLINDING, OPERATIONS
from tests.lab.duel.judge import CONTROL, RULE_SECONDS, STOCK, Conditions, Judge, account
from tests.lab.duel.plays import Scenario
from tests.lab.duel.posts import Recorder
from tests.lab.duel.traffic import Traffic
from tests.lab.duel.truth import Spans
from tests.lab.process import until
from tests.lab.relay import Relay
from tests.lab.scripted import View

CONTROLLERS = ("free", "late")
OURS = {"ours": {}, "ejecting": {"eject": "true"}, "least-busy": {"least_busy_namespaces": "*"}}
_SYNC_SECONDS = 3.4  # the real controller's rate limit
_SCRIPTED_SYNC_SECONDS = 1
_RECOVERY_SECONDS = 15  # after a fault: a request's time-out, and the longest back-off
_RESUME_SECONDS = 2
_WATCH_SECONDS = 1  # for a running controller to see a write


class Result(NamedTuple):
    scenario: Scenario
    judge: Judge
    losses: dict  # an account, for each side that has lost
    samples: list


class Arena(Assembly):
    def __init__(self, lab, ours=tuple(OURS), checkout=None):
        """`checkout` is another version of endpointsync to put on our side."""
        super().__init__()
        self.lab, self._ours, self._checkout = lab, ours, checkout
        self.sides, self.sidecars = {}, {}
        self._conditions = Conditions(Spans(), Spans(), Spans())
        self._addresses = itertools.cycle([address(n) for n in range(50000)])  # threads share it
        self._running = threading.Lock()  # the scripted controllers stand while it is held

    def _start(self):
        self.lab.cluster.start_slice_controller()
        self.relay = self.enter_context(Relay())
        self._live = kubelet.project(self.lab.directory(), {})
        for slot, side in enumerate((STOCK, CONTROL), len(self._ours)):
            self.sides[side], _ = self.enter_context(self.lab.pod(slot))
        for slot, side in enumerate(self._ours):
            self.sides[side], sidecar = self.enter_context(self.lab.pod(slot))
            self.sidecars[side] = sidecar
            sidecar.use(self.relay.url, self.lab.cluster.ca)
            if self._checkout:
                sidecar.env["PYTHONPATH"] = str(self._checkout)
            sidecar.set(config_dir=self._live, **OURS[side]).install()
        for ingress in self.sides.values():
            ingress.flags, ingress.free = [], REAL_CONTROLLER  # the real controller's defaults
        self._recorders = {side: Recorder(ingress) for side, ingress in self.sides.items()}
        self._sync()
        self.lab.cluster.each(lambda sidecar: sidecar.start(), self.sidecars.values())

    def set_live(self, settings):
        files = {f"ENDPOINTSYNC_{name.upper()}": value for name, value in settings.items()}
        kubelet.project(self._live, files)

    def errors(self):
        return [
            *(
                line
                for s in self.sidecars.values()
                for line in s.logs()
                if line["level"] == "error"
            ),
            *(line for side in self.sidecars for line in self.sides[side].complaints()),
        ]

    def round(self, seeds, controller, fault):
        cluster, chance = self.lab.cluster, random.Random(seeds[0])
        scenarios = [Scenario(self.lab, seed, self._addresses) for seed in seeds]
        # A controller that sees an Ingress before its default backend's Service never uses that.
        cluster.each(Scenario.create_services, scenarios)
        time.sleep(_WATCH_SECONDS)
        # From here on they sync in step, which leaves less to chance.
        with self._controllers_held():
            began = time.monotonic()
            cluster.each(Scenario.expose, scenarios)
            time.sleep(max(0, began + _SYNC_SECONDS * REAL_CONTROLLER - time.monotonic()))
        with self._busy_controllers():
            self._await_service([each.stage.host for each in scenarios])
            with Traffic(self.sides, scenarios) as traffic:
                jobs = [each.play for each in scenarios]
                if controller == "late":
                    seconds = chance.uniform(0, 3), chance.uniform(8, 14)
                    jobs.append(lambda: self._hold(*seconds))
                if fault:
                    jobs.append(lambda: self._inject(chance.uniform(1, 6), fault))
                cluster.each(lambda job: job(), jobs, len(jobs))
                time.sleep(5)  # the controllers catch up
        posts = {side: recorder.take() for side, recorder in self._recorders.items()}
        cluster.clear()
        self.lab.pods.reset()
        return [self._judge(each, traffic, posts) for each in scenarios]

    def _judge(self, scenario, traffic, all_posts):
        stage = scenario.stage
        judge = Judge(stage.truth, traffic.requests[stage.host], self._conditions)
        losses = {
            side: account([*stage.story, *judge.circumstances(side, posts)], side, offences)
            for side, posts in all_posts.items()
            if side in self.sidecars and (offences := judge.offences(side, posts))
        }
        has_sessions = scenario.annotations.get("affinity-mode") == "persistent"
        return Result(scenario, judge, losses, totals.samples(scenario.seed, judge, has_sessions))

    def _sync(self, *view):
        self.lab.cluster.each(lambda ingress: ingress.sync(*view), self.sides.values())

    def _await_service(self, hosts):
        time.sleep(RULE_SECONDS)
        pairs = list(itertools.product(self.sides.values(), hosts))
        until(lambda: all(ingress.get(host).status == 200 for ingress, host in pairs), 120, 0.5)

    @contextlib.contextmanager
    def _busy_controllers(self):
        """A pod of another tenant moves all the time, so each sync has something to post."""
        stopped, tenant = threading.Event(), self.lab.app("busy")

        def run():
            while not stopped.wait(_SCRIPTED_SYNC_SECONDS):
                tenant.set([next(self._addresses)])
                if not REAL_CONTROLLER:
                    with self._running:
                        self._sync(View(self.lab.cluster))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
            assert thread.is_alive()
        finally:
            stopped.set()
            thread.join()

    @contextlib.contextmanager
    def _controllers_held(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._running)
            for ingress in self.sides.values() if REAL_CONTROLLER else ():
                stack.enter_context(ingress.controller_frozen())
            self._conditions.held.set(True)
            yield
        self._conditions.held.set(False)

    def _hold(self, after, seconds):
        """Between two syncs, or one controller would stand a whole sync behind the others."""

        def are_between_syncs():
            return all(0.3 < each.seconds_since_last() < 2 for each in self._recorders.values())

        time.sleep(after)
        with contextlib.suppress(TimeoutError):
            until(are_between_syncs, _SYNC_SECONDS)
        with self._controllers_held():
            time.sleep(seconds)

    def _inject(self, after, fault):
        context, seconds = (BLINDING | OPERATIONS)[fault]
        spans, recovery = self._conditions.blind, _RECOVERY_SECONDS
        if fault in OPERATIONS:
            spans, recovery = self._conditions.stock_only, _RESUME_SECONDS
        time.sleep(after)
        began = time.monotonic()
        with context(self):
            time.sleep(seconds)
        spans.spans.append([began, time.monotonic() + recovery])
