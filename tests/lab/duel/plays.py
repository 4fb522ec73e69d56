"""What operators do. A scenario is a few plays in a row, and all of it follows from one seed.

Where people and tools take the steps of a play in different orders, the order is drawn too.
"""

import random
import time
from functools import partial

from tests.lab.duel.stage import Stage

_BALANCERS = (
    {},
    {},
    {"load-balance": "ewma"},
    {"upstream-hash-by": "$http_key"},
    {"affinity": "cookie"},
)
_CANARY = {"canary": "true", "canary-weight": 0}


class Scenario:
    def __init__(self, lab, seed, addresses):
        self.seed, self.random = seed, random.Random(seed)
        self.stage = Stage(lab, f"s{seed}", addresses, self.random)
        self.plays = self.random.sample(PLAYS, 2)
        self.replicas = self.random.choice((1, 1, 2, 3))
        self.annotations = dict(self.random.choice(_BALANCERS))
        self.service, self.port = self.stage.new_name("service"), 80
        self.label = None  # of the pods that the Service selects
        self.canary = self.stage.new_name("canary")  # both its Ingress and its Service

    def prepare(self):
        stage = self.stage
        self.label = self.deploy(early=False)
        stage.create_service(self.service, self.label)
        if self.random.random() < 0.2:
            fallback = self.annotations["default-backend"] = stage.new_name("fallback")
            stage.create_service(fallback, stage.start(fallback).label)
        self.route()
        if argo_canary in self.plays or flagger_canary in self.plays:
            stage.create_service(self.canary, "nothing")
            stage.put_ingress(self.canary, self.canary, 80, _CANARY)

    def play(self):
        self.stage.pause(0, 2)
        for play in self.plays:
            self.stage.tell(f"-- {play.__name__}")
            play(self, self.stage)
            self.stage.pause(0.5, 2.5)
        self.stage.finish()

    def chance(self, share):
        return self.random.random() < share

    def deploy(self, early=None, withdrawn=False):
        """Starts a new revision, and returns its label."""
        label = self.stage.new_name("revision")
        early = self.chance(0.4) if early is None else early
        for _ in range(self.replicas):
            self.stage.start(label, early, withdrawn)
        return label

    def route(self):
        self.stage.put_ingress(self.stage.name, self.service, self.port, self.annotations)

    def retire(self, label):
        self.stage.terminate(*self.stage.labelled(label))

    def select(self, label):
        """Points the Service at other pods, which withdraws those that it had."""
        for pod in self.stage.labelled(label):
            pod.offer()
        for pod in self.stage.labelled(self.label):
            pod.withdraw(f"{self.service}-")
        self.label = label
        self.stage.patch_service(self.service, selector={"app": label})

    def in_any_order(self, *steps):
        """Half of the time the first step comes first, as a careful operator has it."""
        careful = self.chance(0.5)
        for step in (*steps[:careful], *self.random.sample(steps[careful:], len(steps) - careful)):
            step()
            self.stage.pause(0, self.random.choice((0, 0.3, 1.5)))

    def step_up(self, label):
        for pod in self.stage.labelled(label):
            pod.offer()
        for weight in sorted(self.random.sample((10, 30, 50, 100), 2)):
            self.stage.set_weight(self.canary, weight)
            self.stage.pause(0.5, 3)


def rollout(app, stage):
    old, early = stage.labelled(app.label), app.chance(0.5)
    for batch in [old] if app.chance(0.4) else [[pod] for pod in old]:
        app.in_any_order(
            lambda batch=batch: [stage.start(app.label, early) for _ in batch],
            partial(stage.terminate, *batch),
        )


def scale_to_zero_and_back(app, stage):
    app.retire(app.label)
    stage.pause(0.2, 5)
    for _ in range(app.replicas):
        stage.start(app.label, early=app.chance(0.3))


def readiness_flap(app, stage):
    pods = stage.labelled(app.label)[: app.random.randint(1, app.replicas)]
    for ready in (False, True):
        for pod in pods:
            stage.set_ready(pod, ready)
        stage.pause(0.2, 4)


def crash(app, stage):
    pod = app.random.choice(stage.labelled(app.label))
    stage.kill(pod, silent=False, seconds=(1, 3))
    if noticed := app.chance(0.6):  # or else it restarts between two readiness probes
        stage.set_ready(pod, False)
        stage.pause(0.5, 2)
    stage.revive(pod)
    if noticed:
        stage.set_ready(pod, True)


def lost_node(app, stage):
    pod = app.random.choice(stage.labelled(app.label))
    stage.kill(pod, silent=True, seconds=(4, 8))
    stage.set_ready(pod, False)
    stage.start(app.label, early=app.chance(0.3))
    stage.pause(0.5, 2)
    stage.evict(pod)


def switch_ingress(app, stage):
    blue, blue_label = app.service, app.label
    app.label, app.service = app.deploy(), stage.new_name("service")
    stage.create_service(app.service, app.label, app.port)
    stage.pause(0, 1)
    app.in_any_order(
        app.route, partial(app.retire, blue_label), partial(stage.delete_service, blue)
    )


def switch_selector(app, stage):
    blue, green = app.label, app.deploy()
    if app.chance(0.3):  # and back again
        app.select(green)
        stage.pause(0.2, 3)
        blue, green = green, blue
    app.in_any_order(partial(app.select, green), partial(app.retire, blue))


def rename_port(app, stage):
    name = app.random.choice(("web", "api", "www")) + str(app.random.randrange(100))
    target = app.random.choice((8080, "main"))
    app.port += app.chance(0.5)
    ports = [{"name": name, "port": app.port, "targetPort": target}]
    app.in_any_order(partial(stage.patch_service, app.service, ports=ports), app.route)


def rename_service(app, stage):
    old, app.service = app.service, stage.new_name("service")
    create = partial(stage.create_service, app.service, app.label, app.port)
    app.in_any_order(create, app.route, partial(stage.delete_service, old))


def delete_and_reuse_address(app, stage):
    """The application is uninstalled, a neighbour gets one of its addresses, and it comes back."""
    pods, neighbour = stage.labelled(app.label), stage.new_name("neighbour")
    stage.create_service(neighbour, neighbour)
    steps = [partial(stage.delete_service, app.service), partial(stage.terminate, *pods)]
    app.in_any_order(*steps, *[partial(stage.delete_ingress, stage.name)] * app.chance(0.3))
    while not pods[0].exited:
        stage.pause(0.1, 0.1)
    stage.start(neighbour, withdrawn=True, address=pods[0].address)
    stage.pause(2, 4)
    app.label = app.deploy()
    for pod in pods:
        pod.disowned_at = time.monotonic()
    stage.create_service(app.service, app.label, app.port)
    app.route()


def argo_canary(app, stage):
    """Argo Rollouts moves the selectors of a stable and a canary Service between revisions."""
    stable, revision = app.label, app.deploy(withdrawn=True)
    stage.set_weight(app.canary, 0)
    stage.patch_service(app.canary, selector={"app": revision})
    stage.pause(0, 1)
    app.step_up(revision)
    promoted = app.chance(0.5)
    if promoted:
        app.select(revision)
    stage.set_weight(app.canary, 0)
    if app.chance(0.5):  # the next revision is on its way already, and is to get no traffic yet
        stage.patch_service(app.canary, selector={"app": app.deploy(withdrawn=True)})
    else:
        for pod in stage.labelled(app.label):
            pod.offer()
        stage.patch_service(app.canary, selector={"app": app.label})
    stage.pause(0, 1)
    app.retire(stable if promoted else revision)


def flagger_canary(app, stage):
    """Flagger scales one canary Deployment up and down, and promotes by rolling the primary."""
    revision = stage.new_name("revision")
    stage.patch_service(app.canary, selector={"app": revision})
    if hasty := app.chance(0.3):  # by hand, people set the weight first
        app.step_up(revision)
    for _ in range(app.replicas):
        stage.start(revision, early=app.chance(0.5), withdrawn=not hasty)
    stage.pause(0, 1)
    app.step_up(revision)
    if app.chance(0.5):
        rollout(app, stage)
    stage.set_weight(app.canary, 0)
    stage.pause(0, 0.5)
    app.retire(revision)
    if app.chance(0.5):  # the next revision starts
        stage.start(revision, withdrawn=True)
        stage.pause(2, 3)
        app.retire(revision)


PLAYS = [
    rollout,
    rollout,
    scale_to_zero_and_back,
    readiness_flap,
    crash,
    lost_node,
    switch_ingress,
    switch_selector,
    rename_port,
    rename_service,
    delete_and_reuse_address,
    argo_canary,
    flagger_canary,
]
