"""The two pods, their controllers, and the faults on our path to the API server."""

import contextlib
import itertools
import random
import threading
import time

from tests.lab import REAL_CONTROLLER, kubelet
from tests.lab.apps import address
from tests.lab.assembly import Assembly
from tests.lab.duel.judge import Judge
from tests.lab.duel.plays import Scenario
from tests.lab.duel.traffic import Traffic
from tests.lab.process import until
from tests.lab.relay import Relay
from tests.lab.scripted import View
from tests.lab.sidecar import USER

CONTROLLERS = ("free", "late")
FAULTS = (None, "refused", None, "silent", None, "throttled", None, "silent watches")
_SCRIPTED_SYNC_SECONDS = 2
_FAULT_SECONDS = 18


class Arena(Assembly):
    def __init__(self, lab, checkout=None):
        """`checkout` is another version of endpointsync to put on our side."""
        super().__init__()
        self.lab, self._checkout = lab, checkout
        self._addresses = itertools.cycle([address(n) for n in range(50000)])  # threads share it
        self._running = threading.Lock()  # the scripted controllers stand while it is held

    def _start(self):
        self.lab.cluster.start_slice_controller()
        self.stock, _ = self.enter_context(self.lab.pod(slot=1))
        self.ours, self.sidecar = self.enter_context(self.lab.pod(slot=0))
        self.relay = self.enter_context(Relay())
        self.sidecar.use(self.relay.url, self.lab.cluster.ca)
        if self._checkout:
            self.sidecar.env["PYTHONPATH"] = str(self._checkout)
        self._live = kubelet.project(self.lab.directory(), {})
        self.sidecar.set(config_dir=self._live).install()
        for ingress in (self.stock, self.ours):
            ingress.flags, ingress.free = [], True  # the real controller's defaults
        self._sync()
        self.sidecar.start()

    def round(self, seeds, controller, fault, eject):
        """Plays the scenarios side by side. Returns each with its verdict."""
        cluster, chance = self.lab.cluster, random.Random(seeds[0])
        kubelet.project(self._live, {"ENDPOINTSYNC_EJECT": str(eject)})
        scenarios = [Scenario(self.lab, seed, self._addresses) for seed in seeds]
        cluster.each(Scenario.prepare, scenarios)
        hosts = [each.stage.host for each in scenarios]
        self._await_service(hosts)
        held, blind = [], []
        jobs = [each.play for each in scenarios]
        if controller == "late":
            jobs.append(lambda: self._hold(chance.uniform(0, 4), chance.uniform(8, 14), held))
        if fault:
            jobs.append(lambda: self._blind(chance.uniform(1, 6), fault, blind))
        with Traffic(self.stock, self.ours, hosts) as traffic, self._scripted_controllers():
            cluster.each(lambda job: job(), jobs, len(jobs))
            time.sleep(5)  # the controllers catch up
        cluster.clear()
        self.lab.pods.reset()
        conditions = (traffic.posts, blind, held, eject)
        return [
            (each, Judge(each.stage, traffic.pairs[host], *conditions).verdict())
            for each, host in zip(scenarios, hosts, strict=True)
        ]

    def _sync(self):
        self.lab.cluster.each(lambda ingress: ingress.sync(), (self.stock, self.ours))

    def _await_service(self, hosts):
        def all_are_served():
            if not REAL_CONTROLLER:
                self._sync()
            outcomes = [i.served(host, 1) for i in (self.stock, self.ours) for host in hosts]
            return all(isinstance(outcome, str) for each in outcomes for outcome in each)

        until(all_are_served, 120, 0.5)
        time.sleep(4 * REAL_CONTROLLER)  # for a last sync, with the pods that came after the first
        self.sidecar.caught_up()

    @contextlib.contextmanager
    def _scripted_controllers(self):
        stopped = threading.Event()

        def run():
            while not REAL_CONTROLLER and not stopped.wait(_SCRIPTED_SYNC_SECONDS):
                with self._running:
                    view = View(self.lab.cluster)
                    self.lab.cluster.each(
                        lambda i, view=view: i.sync(view), (self.stock, self.ours)
                    )

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
            assert REAL_CONTROLLER or thread.is_alive()
        finally:
            stopped.set()
            thread.join()

    def _hold(self, after, seconds, spans):
        time.sleep(after)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._running)
            for ingress in (self.stock, self.ours) if REAL_CONTROLLER else ():
                stack.enter_context(ingress.controller_frozen())
            began = time.monotonic()
            time.sleep(seconds)
        spans.append((began, time.monotonic()))

    def _blind(self, after, fault, spans):
        time.sleep(after)
        began = time.monotonic()
        with self._fault(fault):
            time.sleep(_FAULT_SECONDS)
        until(lambda: self.sidecar.health() == "ok", 90, 0.2)
        spans.append((began, time.monotonic()))

    @contextlib.contextmanager
    def _fault(self, fault):
        if fault == "refused":
            with self.relay.outage():
                yield
        elif fault == "silent":
            with self.relay.silence():
                yield
        elif fault == "throttled":
            with self.lab.cluster.throttled(USER):
                with self.relay.outage():
                    pass  # an established watch would go on
                yield
        else:
            self.relay.silence_open_connections()
            yield
