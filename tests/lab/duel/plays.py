"""What operators do. A scenario is two plays in a row, and all of it follows from one seed.

Where people and tools take the steps of a play in different orders, the order is drawn too.
"""

import math
import random
import time
from functools import partial

from tests.lab.duel.schedule import SIDE_BY_SIDE
from tests.lab.duel.stage import Stage
from tests.lab.duel.traffic import PAUSE_SECONDS
from tests.lab.pods import TLS_PORT

_HASHED = {"upstream-hash-by": "$http_key"}
_PERSISTENT = {"affinity": "cookie", "affinity-mode": "persistent"}
_BALANCERS = ({}, {}, {"load-balance": "ewma"}, _HASHED, {"affinity": "cookie"}, _PERSISTENT)
_CANARY = {"canary": "true", "canary-weight": 0}
_CAPACITY = 3  # requests a second, which is under half of a host's
_ALLOW_LIST = {"whitelist-source-range": "192.0.2.0/24"}  # our client is not on it
_DENY_LIST = {"denylist-source-range": "192.0.2.0/24"}  # nor on this
_HEAD_START_SECONDS = 1.5


class Scenario:
    def __init__(self, lab, seed, addresses, habit=""):
        """`habit` is that of a slow controller, if the round has one."""
        self.seed, self.random = seed, random.Random(seed)
        self.stage = Stage(lab, f"s{seed}", addresses, self.random)
        self.plays = [self.random.choice(PLAYS)]
        self.plays.append(
            self.random.choice([p for p in PLAYS + LAST_PLAYS if p not in self.plays])
        )
        self.replicas = self.random.choice((1, 1, 2, 3))
        self.annotations = dict(self.random.choice(_BALANCERS))
        for play, balancer in _BEST_WITH.items():
            if play in self.plays and self.chance(0.7):
                self.annotations, self.replicas = dict(balancer), 4
        # One scenario makes the first edit of a slow round, since a sidecar may treat that apart.
        self.is_first = bool(habit) and seed % SIDE_BY_SIDE == 0
        self.is_new = self.is_first and habit == "late posts"  # the first sync brings its Ingress
        self._delay = 0 if self.is_first else _HEAD_START_SECONDS * bool(habit)
        if habit and seed % SIDE_BY_SIDE < len(SLOW_PLAYS):
            self.plays = [SLOW_PLAYS[seed % SIDE_BY_SIDE]]
        if self.plays == [guard_and_drain]:
            self.annotations, self.replicas = {}, 8
        self.service, self.port = self.stage.new_name("service"), 80
        self.label = None  # of the pods that the Service selects
        self.canary = self.stage.new_name("canary")  # both its Ingress and its Service

    def create_services(self):
        stage = self.stage
        self.label = self.deploy(flawed=0)
        stage.create_service(self.service, self.label)
        if self.chance(0.2):
            fallback = self.annotations["default-backend"] = stage.new_name("fallback")
            stage.create_service(fallback, stage.start(fallback).label)

    def expose(self):
        stage = self.stage
        self.route()
        if {argo_canary, flagger_canary, shift_and_shrink} & {*self.plays}:
            stage.create_service(self.canary, "nothing")
            stage.put_ingress(self.canary, self.canary, 80, _CANARY)
        if repair_then_pods in self.plays:
            self.annotations |= _ALLOW_LIST | {"client-body-buffer-size": "invalid"}
            self.route()

    def play(self):
        self.stage.pause(self._delay, self._delay + (0.3 if self.is_first else 2))
        for play in self.plays:
            self.stage.tell(f"-- {play.__name__}")
            self.stage.truth.plays.append((time.monotonic(), play.__name__))
            play(self, self.stage)
            self.stage.pause(0.5, 2.5)
        self.stage.finish()

    def chance(self, share):
        return self.random.random() < share

    def flaw(self, share):
        return "deaf" if self.chance(share) else None

    def deploy(self, flawed=0.4, private=False):
        """Starts a new revision, and returns its label."""
        label, flaw = self.stage.new_name("revision"), self.flaw(flawed)
        for _ in range(self.replicas):
            self.stage.start(label, flaw, private)
        return label

    def route(self):
        self.stage.route(self.service, self.port, self.annotations)

    def pods(self):
        return self.stage.labelled(self.label)

    def retire(self, label):
        self.stage.terminate(*self.stage.labelled(label))

    def publish(self, label):
        for pod in self.stage.labelled(label):
            pod.private.set(False)

    def select(self, label):
        self.publish(label)
        self.label = label
        self.stage.set_selector(self.service, label)

    def set_target(self, target, name="http"):
        self.stage.set_ports(
            self.service, [{"name": name, "port": self.port, "targetPort": target}]
        )

    def in_any_order(self, *steps):
        """Half of the time the first step comes first, as a careful operator has it."""
        careful = self.chance(0.5)
        for step in (*steps[:careful], *self.random.sample(steps[careful:], len(steps) - careful)):
            step()
            self.stage.pause(0, self.random.choice((0, 0.3, 1.5)))

    def roll(self, start):
        """Replaces each pod by one that `start` gives: all at once, or one by one."""
        old = self.pods()
        for batch in [old] if self.chance(0.4) else [[pod] for pod in old]:
            self.in_any_order(
                lambda batch=batch: [start() for _ in batch], partial(self.stage.terminate, *batch)
            )

    def step_up(self, label):
        self.publish(label)
        for weight in sorted(self.random.sample((10, 30, 50, 100), 2)):
            self.stage.set_weight(self.canary, weight)
            self.stage.pause(0.5, 3)


def rollout(app, stage):
    app.roll(partial(stage.start, app.label, app.flaw(0.5)))


def cold_rollout(app, stage):
    app.roll(partial(stage.start, app.label, "cold"))
    stage.pause(2, 2)


def _surge(app, stage, lasts):
    """A plain rolling update: each old pod terminates when its successor is ready."""
    pause = app.random.choice((0, 0.5))
    for pod in app.pods():
        stage.start(app.label)
        stage.terminate(pod, seconds=lasts)
        stage.pause(0, pause)


def slow_answers(app, stage):
    """The pods are at half their capacity, and have a long preStop hook."""
    seconds = app.random.choice((0.5, 2, 3))
    at_a_time = 2 * math.ceil(seconds / PAUSE_SECONDS / len(app.pods()))
    with stage.slow_answers(seconds, at_a_time):
        _surge(app, stage, lasts=7)
        stage.pause(3, 3)


def long_polls(app, stage):
    """The old pods exit before they have answered the polls that came after they terminated."""
    with stage.slow_answers(3):
        _surge(app, stage, lasts=2)
        stage.pause(2, 2)


def failing_client(app, stage):
    """A second client asks for a URL that gives 500, or hangs up, while a cold pod comes."""
    target = app.random.choice(("/?status=500", "/?sleep=1"))
    stage.tell(f"another client asks for {target}")
    stage.tell_client(other=target)
    stage.start(app.label, "cold")
    stage.pause(3, 3)
    stage.tell_client(other=None)


def scale_to_zero_and_back(app, stage):
    app.retire(app.label)
    stage.pause(0.2, 5)
    for _ in range(app.replicas):
        stage.start(app.label, app.flaw(0.3))


def readiness_blip(app, stage):
    pods = app.pods()[: app.random.randint(1, app.replicas)]
    for ready in (False, True):
        for pod in pods:
            stage.set_ready(pod, ready)
        stage.pause(0.2, app.random.choice((1, 4)))


def database_down(app, stage):
    """Every pod answers errors, and so does one that is added to help."""
    pods = app.pods()
    for pod in pods:
        stage.harm(pod, "fail")
    stage.pause(0, 1)
    stage.start(app.label, "cold")
    stage.pause(2, 2)
    for pod in pods:
        stage.repair(pod)


def crash(app, stage):
    pod = app.random.choice(app.pods())
    stage.harm(pod, "crash")
    stage.pause(1, 3)
    if noticed := app.chance(0.6):  # or else it restarts between two readiness probes
        stage.set_ready(pod, False)
        stage.pause(0.5, 2)
    stage.revive(pod)
    if noticed:
        stage.set_ready(pod, True)


def poison_request(app, stage):
    stage.send_poison(app.pods())


def lost_node(app, stage):
    pod = app.random.choice(app.pods())
    stage.harm(pod, "silence")
    stage.pause(4, 8)
    stage.set_ready(pod, False)
    stage.start(app.label, app.flaw(0.3))
    stage.pause(0.5, 2)
    stage.remove(pod)


def _green_service(app, stage):
    app.label, app.service = app.deploy(), stage.new_name("service")
    stage.create_service(app.service, app.label, app.port)
    stage.pause(0, 1)


def switch_ingress(app, stage):
    blue, blue_label = app.service, app.label
    _green_service(app, stage)
    app.in_any_order(
        app.route, partial(app.retire, blue_label), partial(stage.delete_service, blue)
    )


def shared_node_address(app, stage):
    """Blue drains on the node's network, and another tenant starts there on another port."""
    blue, neighbour = app.pods(), stage.create_neighbour(9090)
    _green_service(app, stage)
    app.route()
    stage.terminate(*blue, seconds=6)
    for pod in blue:
        stage.start(neighbour, private=True, address=pod.address, only_port=9090)
    stage.pause(2, 4)


def switch_selector(app, stage):
    blue, green = app.label, app.deploy()
    if app.chance(0.3):  # and back again
        app.select(green)
        stage.pause(0.2, 3)
        blue, green = green, blue
    app.in_any_order(partial(app.select, green), partial(app.retire, blue))


def rename_port(app, stage):
    name = app.random.choice(("web", "api", "www")) + str(app.random.randrange(100))
    app.port += app.chance(0.5)
    app.in_any_order(partial(app.set_target, app.random.choice((8080, "main")), name), app.route)


def add_port(app, stage):
    ports = [{"name": "http", "port": app.port, "targetPort": 8080}]
    stage.set_ports(app.service, [*ports, {"name": "metrics", "port": 90, "targetPort": 9090}])


def rename_service(app, stage):
    old, app.service = app.service, stage.new_name("service")
    create = partial(stage.create_service, app.service, app.label, app.port)
    app.in_any_order(create, app.route, partial(stage.delete_service, old))


def delete_and_reuse_address(app, stage):
    """The application is uninstalled, a neighbour gets one of its addresses, and it comes back."""
    pods, neighbour = app.pods(), stage.create_neighbour(8080)
    steps = [partial(stage.delete_service, app.service), partial(stage.terminate, *pods)]
    app.in_any_order(*steps, *[stage.unroute] * app.chance(0.3))
    while not pods[0].exited:
        stage.pause(0.1, 0.1)
    stage.start(neighbour, private=True, address=pods[0].address)
    stage.pause(2, 4)
    app.label = app.deploy()
    stage.create_service(app.service, app.label, app.port)
    app.route()


def argo_canary(app, stage):
    """Argo Rollouts moves the selectors of a stable and a canary Service between revisions."""
    stable, revision = app.label, app.deploy(private=True)
    stage.set_weight(app.canary, 0)
    stage.set_selector(app.canary, revision)
    stage.pause(0, 1)
    app.step_up(revision)
    promoted = app.chance(0.5)
    if promoted:
        app.select(revision)
    stage.set_weight(app.canary, 0)
    # The next revision may be on its way already, and is to get no traffic yet.
    stage.set_selector(app.canary, app.deploy(private=True) if app.chance(0.5) else app.label)
    stage.pause(0, 1)
    app.retire(stable if promoted else revision)


def flagger_canary(app, stage):
    """Flagger scales one canary Deployment up and down, and promotes by rolling the primary."""
    revision = stage.new_name("revision")
    stage.set_selector(app.canary, revision)
    if hasty := app.chance(0.3):  # by hand, people set the weight first
        app.step_up(revision)
    for _ in range(app.replicas):
        stage.start(revision, app.flaw(0.5), private=not hasty)
    stage.pause(0, 1)
    app.step_up(revision)
    if app.chance(0.5):
        rollout(app, stage)
    stage.set_weight(app.canary, 0)
    stage.pause(0, 0.5)
    app.retire(revision)
    if app.chance(0.5):  # the next revision starts
        stage.start(revision, private=True)
        stage.pause(2, 3)
        app.retire(revision)


# These leave an application that no other play can go on with.


def shift_and_shrink(app, stage):
    """All weight goes to the canary, and then the other side shrinks to a pod that cannot cope."""
    stage.set_selector(app.canary, app.deploy(flawed=0))
    last, *others = app.pods()
    stage.pause(1, 4)
    if others:
        stage.harm(last, "limit", _CAPACITY)
    stage.set_weight(app.canary, 100)
    stage.pause(0, 0.5)
    stage.terminate(*others, seconds=6)


def _private_pods(app, stage):
    stage.pause(0, app.random.choice((0, 1)))
    app.roll(partial(stage.start, app.label, private=True))
    stage.pause(2, 4)


def allow_list_then_pods(app, stage):
    app.annotations |= _ALLOW_LIST
    app.route()
    _private_pods(app, stage)


def no_ingress_then_pods(app, stage):
    stage.unroute()
    _private_pods(app, stage)


def move_port(app, stage):
    """Only the next pods listen on the new port."""
    for pod in app.pods():
        stage.close_port(pod, 9090, is_the_services=True)
    app.set_target(9090)
    app.roll(lambda: stage.close_port(stage.start(app.label), 8080, is_the_services=False))


def change_protocol(app, stage):
    app.annotations["backend-protocol"] = "HTTPS"
    app.in_any_order(app.route, partial(app.set_target, TLS_PORT))
    stage.pause(2, 4)


# These need a slow controller. Each is a whole scenario, and begins in the round's first slow sync.


def _private_pod_in_two_syncs(app, stage):
    """No sync can list a pod that starts after it has begun, so only a sidecar can reach it."""
    for number in (1, 2):
        stage.await_slow_sync(number)
        stage.pause(0.5, 1)
        stage.start(app.label, private=True)


def guard_then_pods(app, stage):
    app.annotations |= _ALLOW_LIST
    app.route()
    _private_pod_in_two_syncs(app, stage)


def repair_then_pods(app, stage):
    """The controller has rejected the version that brought an allow list, for an invalid size.

    So an edit of that size, which looks harmless, is what puts the allow list into effect.
    """
    app.annotations["client-body-buffer-size"] = "16k"
    app.route()
    _private_pod_in_two_syncs(app, stage)


def guard_between_selectors(app, stage):
    """The selector goes to green, the Ingress is edited, and the selector goes back to blue."""
    blue, green = app.label, app.deploy(flawed=0)
    app.select(green)
    stage.pause(0.5, 1.5)
    app.annotations |= _DENY_LIST
    app.route()
    stage.pause(0.5, 1.5)
    app.select(blue)
    stage.pause(1, 2)
    for pod in stage.labelled(green):
        stage.remove(pod)
        stage.server.silence(pod.address)  # as an address does that no pod has


def guard_and_drain(app, stage):
    """After an edit, all pods but one are replaced. One pod alone cannot carry the load."""
    old = app.pods()
    for pod in old:
        stage.server.limit(pod.address, 2)
    app.annotations |= _DENY_LIST
    app.route()
    for pod in old[1:]:
        stage.pause(0.1, 0.3)
        stage.start(app.label)
        stage.drain(pod)
    # The limit ends before we owe every answer, since by chance a pod can pass it on any side.
    stage.await_slow_sync(2)
    for pod in old:
        stage.server.limit(pod.address, 1000)


SLOW_PLAYS = [guard_then_pods, repair_then_pods, guard_between_selectors, guard_and_drain]
PLAYS = [
    *(rollout, rollout, cold_rollout, scale_to_zero_and_back, readiness_blip, database_down),
    *(crash, poison_request, lost_node, switch_ingress, shared_node_address, switch_selector),
    *(rename_port, add_port, rename_service, delete_and_reuse_address, argo_canary, flagger_canary),
    *(slow_answers, long_polls, failing_client),
]
LAST_PLAYS = 2 * [
    *(shift_and_shrink, allow_list_then_pods, no_ingress_then_pods, move_port, change_protocol)
]
_BEST_WITH = {
    poison_request: _HASHED,
    readiness_blip: _PERSISTENT,
    add_port: _PERSISTENT,
    shift_and_shrink: {},
    slow_answers: {},
}
