"""The pods and their controllers, and rounds of scenarios side by side."""

import contextlib
import copy
import itertools
import random
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.lab import REAL_CONTROLLER, kubelet
from tests.lab.apps import address
from tests.lab.assembly import Assembly
from tests.lab.duel import stage
from tests.lab.duel.faults import OPERATIONS, SIDECAR_FAULTS
from tests.lab.duel.judge import loaded_at, resync_times
from tests.lab.duel.plays import Scenario
from tests.lab.duel.posts import Recorder
from tests.lab.duel.record import CONTROL, STOCK, Conditions, Played, Round
from tests.lab.duel.schedule import LATE, SLOW
from tests.lab.duel.slow import SlowControllers
from tests.lab.duel.traffic import LONG_PAUSE_SECONDS, PAUSE_SECONDS, Traffic
from tests.lab.process import until
from tests.lab.relay import Relay
from tests.lab.scripted import View

OURS = {"ours": {}, "ejecting": {"eject": "true"}, "least-busy": {"least_busy_namespaces": "*"}}
_SYNC_SECONDS = 3.4  # the real controller's rate limit
_SCRIPTED_SYNC_SECONDS = 1
_RECOVERY_SECONDS = 15  # after a fault: a request's time-out, and the longest back-off
# While the API server throttles a client, it keeps doubling the wait that it asks for in the header
# Retry-After. By the end of the fault "throttled", that wait can be this long.
_RETRY_AFTER_SECONDS = 16
_RESUME_SECONDS = 2
_WATCH_SECONDS = 1  # for a running controller to see a write
_CATCH_UP_SECONDS = 5  # of traffic after the last play


class Seat(NamedTuple):
    """A pod with our sidecar."""

    settings: dict
    checkout: Path | None = None  # another version of endpointsync


class Arena(Assembly):
    def __init__(self, lab, seats):
        """`seats` has the pods to judge, by name. One that is None is a further stock pod."""
        super().__init__()
        self.lab, self._seats = lab, seats
        self.sides, self.sidecars = {}, {}
        self.conditions = Conditions.none()
        self._addresses = itertools.cycle([address(n) for n in range(50000)])  # threads share it
        self._running = threading.Lock()  # the scripted controllers stand while it is held
        self._moving = threading.Lock()  # the busy tenant's pod stays while it is held
        self._errors_reported = []

    def _start(self):
        self.lab.cluster.start_slice_controller()
        self.relay = self.enter_context(Relay())
        self._live = kubelet.project(self.lab.directory(), {})
        for slot, side in enumerate((STOCK, CONTROL), len(self._seats)):
            self.sides[side], _ = self.enter_context(self.lab.pod(slot))
        for slot, (side, seat) in enumerate(self._seats.items()):
            self.sides[side], sidecar = self.enter_context(self.lab.pod(slot))
            if seat:
                self.sidecars[side] = sidecar
                sidecar.use(self.relay.url, self.lab.cluster.ca)
                if seat.checkout:
                    sidecar.env["PYTHONPATH"] = str(seat.checkout)
                sidecar.set(config_dir=self._live, **seat.settings).install()
        for ingress in self.sides.values():
            ingress.flags, ingress.free = [], REAL_CONTROLLER  # the real controller's defaults
        self._recorders = {side: Recorder(ingress) for side, ingress in self.sides.items()}

    def set_live(self, settings):
        files = {f"ENDPOINTSYNC_{name.upper()}": value for name, value in settings.items()}
        kubelet.project(self._live, files)

    def play(self, plans):
        """Starts the pods, and yields each round when it has been played."""
        plans = list(plans)
        slow = SlowControllers(self) if any(each.controller == SLOW for each in plans) else None
        self._sync()
        self.lab.cluster.each(lambda sidecar: sidecar.start(), self.sidecars.values())
        with self._busy_controllers():
            scenarios = self._set_up(plans[0])
            # From here on they sync in step, which leaves less to chance.
            with self._controllers_frozen():
                time.sleep(_SYNC_SECONDS * REAL_CONTROLLER)
            for plan, following in itertools.zip_longest(plans, plans[1:]):
                began = time.monotonic()
                self._await_service(scenarios, plan)
                pause = LONG_PAUSE_SECONDS if plan.controller == SLOW else PAUSE_SECONDS
                with Traffic(self.sides, scenarios, pause) as traffic:
                    self._play_round(plan, scenarios, slow)
                    ended = time.monotonic()
                    # The next round's rules load while the controllers catch up with this one.
                    upcoming = following and self._set_up(following)
                    if plan.controller == SLOW:
                        self._await_loaded(ended)  # or nothing would show how the last wait ends
                    time.sleep(max(2, ended + _CATCH_UP_SECONDS - time.monotonic()))
                yield self._record(plan, scenarios, traffic, pause, began)
                stage.clear(self.lab.cluster, [each.stage for each in scenarios])
                self.lab.pods.reset()
                scenarios = upcoming

    def _set_up(self, plan):
        cluster = self.lab.cluster
        scenarios = [Scenario(self.lab, seed, self._addresses, plan.habit) for seed in plan.seeds]
        # A controller that sees an Ingress before its default backend's Service never uses that.
        cluster.each(Scenario.create_services, scenarios)
        time.sleep(_WATCH_SECONDS)
        cluster.each(Scenario.expose, [each for each in scenarios if not each.is_new])
        return scenarios

    def _await_service(self, scenarios, plan):
        """Waits until no change is pending for these scenarios, and each pod serves them."""
        changes = [at for each in scenarios for at in each.stage.truth.rule_changes]
        if plan.controller == SLOW:  # nor for any other, such as the deletion of the last round
            changes.append(time.monotonic())
        self._await_loaded(max(changes + resync_times(self.conditions)))
        hosts = [each.stage.host for each in scenarios if not each.is_new]
        pairs = list(itertools.product(self.sides.values(), hosts))
        until(lambda: all(ingress.get(host).status == 200 for ingress, host in pairs), 120, 0.5)

    def _await_loaded(self, changed):
        def is_loaded(recorder):
            return loaded_at(changed, recorder.posts(changed), self.conditions) < time.monotonic()

        until(lambda: all(map(is_loaded, self._recorders.values())), 120, 0.2)

    def _play_round(self, plan, scenarios, slow):
        chance, jobs = random.Random(plan.seeds[0]), [each.play for each in scenarios]
        if plan.controller == LATE:
            seconds = chance.uniform(0, 3), chance.uniform(8, 14)
            jobs.append(lambda: self._hold(*seconds))
        if plan.fault != "none":
            after = chance.uniform(1, 6)
            jobs.append(lambda: self._inject(after, plan.fault))
        with slow.round(plan, scenarios) if plan.controller == SLOW else contextlib.nullcontext():
            self.lab.cluster.each(lambda job: job(), jobs, len(jobs))

    def _record(self, plan, scenarios, traffic, pause, began):
        played = [
            Played(
                s.seed, s.annotations, s.stage.steps, s.stage.truth, traffic.requests[s.stage.host]
            )
            for s in scenarios
        ]
        # The posts go back to the set-up, because they show that its rules have loaded.
        first = min(began, *(each.truth.rule_changes[0] for each in played))
        posts = {side: recorder.posts(first) for side, recorder in self._recorders.items()}
        conditions = copy.deepcopy(self.conditions)
        return Round(plan, played, posts, list(self.sidecars), conditions, pause, self._errors())

    def _errors(self):
        """Those that no earlier round has reported."""
        errors = [
            f"{side}: {line}"
            for side, sidecar in self.sidecars.items()
            for line in (
                *(line for line in sidecar.logs() if line["level"] == "error"),
                *self.sides[side].complaints(),
            )
        ]
        reported, self._errors_reported = set(self._errors_reported), errors
        return [each for each in errors if each not in reported]

    def _sync(self, *view):
        self.lab.cluster.each(lambda ingress: ingress.sync(*view), self.sides.values(), 10)

    @contextlib.contextmanager
    def _busy_controllers(self):
        """A pod of another tenant moves all the time, so each sync has something to post."""
        stopped, tenant = threading.Event(), self.lab.app("busy")

        def run():
            while not stopped.wait(_SCRIPTED_SYNC_SECONDS):
                with self._moving:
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
    def quiet_cluster(self):
        """When the block begins, the controllers have nothing left to sync."""
        with self._moving:
            time.sleep(_WATCH_SECONDS)
            recorders = self._recorders.values()
            until(lambda: all(r.seconds_since_last() > _SYNC_SECONDS + 1 for r in recorders), 60)
            yield

    @contextlib.contextmanager
    def _controllers_frozen(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._running)
            for ingress in self.sides.values() if REAL_CONTROLLER else ():
                stack.enter_context(ingress.controller_frozen())
            self.conditions.controllers_frozen.set(True)
            yield
        self.conditions.controllers_frozen.set(False)

    def _hold(self, after, seconds):
        """Between two syncs, or one controller would stand a whole sync behind the others."""

        def are_between_syncs():
            recorders = self._recorders.values()
            ages = [each.seconds_since_last() for each in recorders]
            have_posted_together = min(ages) > 0.3 and max(ages) < 2
            return have_posted_together and not any(r.has_unposted_config() for r in recorders)

        time.sleep(after)
        with contextlib.suppress(TimeoutError):
            until(are_between_syncs, 3 * _SYNC_SECONDS)
        with self._controllers_frozen():
            time.sleep(seconds)

    def _inject(self, after, fault):
        context, seconds = (SIDECAR_FAULTS | OPERATIONS)[fault]
        spans, recovery = self.conditions.stale, _RECOVERY_SECONDS
        if fault in OPERATIONS:
            spans, recovery = self.conditions.stock_only, _RESUME_SECONDS
        elif fault == "throttled":
            recovery += _RETRY_AFTER_SECONDS
        time.sleep(after)
        began = time.monotonic()
        with context(self):
            time.sleep(seconds)
        spans.spans.append([began, time.monotonic() + recovery])
