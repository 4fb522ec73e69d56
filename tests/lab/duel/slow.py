"""The controllers of a slow round. Their syncs take 5 to 40 s each, and follow one another at once.

A round starts from a quiet cluster, and the plays begin just after the first sync has read it.
Each sync waits for the same sync of the other pods before its `nginx -t`, which keeps them in step.
The round's habit is what causes the first sync, or what goes wrong in the syncs.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.lab import web
from tests.lab.apps import address
from tests.lab.churn import slow_and_busy
from tests.lab.process import frozen, until

_SHORTEST, _LONGEST = 5, 40  # seconds of a sync
_PATIENCE_SECONDS = _LONGEST + 60
_CHURN_AFTER_SECONDS = 2  # so that a scenario's edit is the first one of the round
_NOTICE_SECONDS = 3  # for a sidecar to find a new nginx
_PARSE_SECONDS = 8  # of a slow master
_REPEAT_SECONDS = 2.5
_LATE_SECONDS = 0.3
_BACKENDS = "/configuration/backends"


class SlowControllers:
    def __init__(self, arena):
        """Make it before the controllers start."""
        self._arena, self._ingresses = arena, list(arena.sides.values())
        self._neighbour = arena.lab.app("neighbour", [address(61000)])
        self._tcp, self._tcp_pods = arena.lab.app("tcp", exposed=False), []
        self._masters = [ingress.gate_the_master() for ingress in self._ingresses]
        for ingress in self._ingresses:
            ingress.streams["tcp"] = {str(7000 + ingress.slot): "shop/tcp:80"}
            ingress.configure(allow_snippet_annotations="true", annotations_risk_level="Critical")

    @contextlib.contextmanager
    def round(self, plan, scenarios):
        """The block begins with the first slow sync. The one in which it ends is the last."""
        has_ended, chance = threading.Event(), random.Random(f"syncs {plan.seeds[0]}")
        with self._arena.quiet_cluster():
            for ingress in self._ingresses:
                ingress.pace.test.hold_next()
            self._cause_first_sync(plan, scenarios)
            self._await_all("test")
        with ThreadPoolExecutor(2) as pool:
            conducting = pool.submit(self._conduct, plan.habit, scenarios, chance, has_ended)
            churning = pool.submit(self._churn, conducting)
            try:
                yield
            finally:
                has_ended.set()
        conducting.result()
        churning.result()

    def _cause_first_sync(self, plan, scenarios):
        if new := [each for each in scenarios if each.is_new]:
            new[0].expose()
        elif plan.habit == "tcp":  # a first or a last pod, which brings no post of HTTP backends
            self._tcp_pods = [] if self._tcp_pods else [address(61001)]
            self._tcp.set(self._tcp_pods)
        elif plan.habit == "restart":
            self._arena.conditions.restarting.set(True)
            self._each(lambda ingress: ingress.crash())
            self._arena.conditions.restarting.set(False)
            time.sleep(_NOTICE_SECONDS)
        elif plan.habit == "broken snippet":
            self._neighbour.annotate({"configuration-snippet": "broken;"})
        else:
            self._neighbour.annotate({"proxy-read-timeout": 100 + plan.seeds[0]})

    def _churn(self, conducting):
        """Another tenant's Ingresses come and go, so that each sync has an nginx.conf to test."""
        time.sleep(_CHURN_AFTER_SECONDS)
        with slow_and_busy(self._arena.lab):
            conducting.exception()

    def _conduct(self, habit, scenarios, chance, has_ended):
        number, least = 0, 3 if habit == "slow master" else 2
        try:
            while (number := number + 1) <= least or not has_ended.is_set():
                seconds = chance.uniform(_SHORTEST, _LONGEST)
                for each in scenarios:
                    each.stage.begin_slow_sync()
                self._sync(habit, number, seconds)
                self._await_all("test")
        finally:
            for ingress in self._ingresses:
                ingress.slow(0)
                ingress.pace.test.open()

    def _sync(self, habit, number, seconds):
        """Lets the sync that waits on each pod go on."""
        match habit, number:
            case "repeated posts", _:
                self._sync_beside_repeated_posts(seconds)
            case ("late posts", _) | ("restart", 1):
                self._sync_with_late_post(seconds)
            case "broken snippet", 1:
                self._release(seconds)
                time.sleep(seconds - 2)  # this sync fails, and the next has the repair
                self._neighbour.annotate({"configuration-snippet": None})
            case "slow master", 1:
                self._sync_and_hold_the_master(seconds)
            case "slow master", 2:
                self._release(_SHORTEST)  # it writes nginx.conf and posts while the master parses
            case "slow master", 3:
                self._sync_and_release_the_master(seconds)
            case _:
                self._release(seconds)

    def _sync_beside_repeated_posts(self, seconds):
        """To nginx this looks like a sync that posts one snapshot again and again."""
        end = time.monotonic() + seconds - 1  # a later one could overwrite this sync's own post
        bodies = {each: web.request(each.status_port, _BACKENDS).body for each in self._ingresses}
        self._release(seconds)
        while time.monotonic() + _REPEAT_SECONDS < end:
            time.sleep(_REPEAT_SECONDS)
            for ingress, body in bodies.items():
                assert web.request(ingress.status_port, _BACKENDS, body).status == 201

    def _sync_with_late_post(self, seconds):
        old = {ingress: ingress.workers() for ingress in self._ingresses}
        with self._posts_held(seconds):
            self._each(lambda ingress: ingress.await_new_workers(old[ingress]))
            time.sleep(_LATE_SECONDS)

    def _sync_and_hold_the_master(self, seconds):
        # The masters' gates can close only after `nginx -t`, so until then they get no signal.
        with contextlib.ExitStack() as masters:
            masters.enter_context(frozen([ingress.master() for ingress in self._ingresses]))
            with self._posts_held(seconds):
                self._arena.conditions.slow_master.set(True)
                for gate in self._masters:
                    gate.hold_next()
                masters.close()
                for gate in self._masters:
                    gate.await_master()

    def _sync_and_release_the_master(self, seconds):
        """The first sync's workers start only now, and run while the second's file is parsed."""
        time.sleep(_PARSE_SECONDS - _SHORTEST)
        for gate in self._masters:
            gate.hold_next()
        time.sleep(1)  # or a master could still seem to wait at the gate that it has just passed
        for gate in self._masters:
            gate.await_master()
        self._release(seconds)
        time.sleep(_PARSE_SECONDS)
        for gate in self._masters:
            gate.open()
        self._arena.conditions.slow_master.set(False)

    @contextlib.contextmanager
    def _posts_held(self, seconds):
        """Runs a sync until it has signalled the master. It posts when the block ends."""
        for ingress in self._ingresses:
            ingress.pace.post.hold_next()
        self._release(seconds)
        try:
            self._await_all("post")
            yield
        finally:
            for ingress in self._ingresses:
                ingress.pace.post.open()

    def _release(self, seconds):
        for ingress in self._ingresses:
            ingress.slow(seconds)
            ingress.pace.test.hold_next()

    def _await_all(self, gate):
        gates = [getattr(ingress.pace, gate) for ingress in self._ingresses]
        until(lambda: all(each.holds_a_sync for each in gates), _PATIENCE_SECONDS, 0.05)

    def _each(self, action):
        self._arena.lab.cluster.each(action, self._ingresses, len(self._ingresses))
