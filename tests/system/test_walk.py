"""A seeded random walk of the request path, in real nginx.

Every try must go to an address that is in the present entry or the present post: without a lease,
in the post alone, and under one, only where the entry allows. Each new list has addresses that no
earlier one had, so a try from any older list shows. Half of all pods drop their requests.
"""

import itertools
import os
import random

import pytest

from tests.lab.apps import address
from tests.lab.process import until
from tests.lab.writer import Writer

pytestmark = pytest.mark.timeout(600)
STEPS = 250
SEEDS = range(int(os.environ.get("LAB_SEEDS", "2")))
BALANCERS = [
    {},
    {"load-balance": "ewma"},
    {"upstream-hash-by": "$http_key"},
    {"affinity": "cookie"},
]


class Stray(AssertionError):
    pass


class Walk:
    def __init__(self, lab, ingress, sidecar, apps, seed):
        self.pods, self.ingress, self.apps = lab.pods, ingress, apps
        self.random, self.numbers, self.trail = random.Random(seed), itertools.count(1), []
        self.writer, self.control = Writer(sidecar, apps[0]), sidecar.control
        self.backends = {each["name"]: each for each in ingress.backends()}
        self.posted = {app: [address(0)] for app in apps}
        self.entries = None  # by app, while there is a lease
        self.last_posts = {}  # of each worker that has been replaced
        self.held, self.retries = [], 0

    def some(self, *lists):
        """A few new pods, and a few of these."""
        new = [address(next(self.numbers)) for _ in range(self.random.randint(0, 2))]
        for pod in new:
            (self.pods.stop if self.random.random() < 0.5 else self.pods.start)(pod)
        return list({pod: 0 for each in lists for pod in each if self.random.random() < 0.5}) + new

    def claim(self):
        self.writer.claim()
        self.entries = self.entries or {}
        assert self.writer.push(self.writer.draft()) == 200

    def lapse(self):
        if self.entries is not None:
            assert self.writer.push(self.writer.draft() | {"lease_ms": 1}) == 200
            until(lambda: not self.writer.state()["lease_ms"], step=0.002)
        self.entries = None

    def pause(self):
        assert self.control("release", {}).status == 200
        self.entries = None

    def push(self):
        if self.entries is None:
            return self.claim()
        app = self.random.choice(self.apps)
        theirs, ours = self.posted[app], self.entries.pop(app, {}).get("peers", ())
        entry = None
        if self.random.random() < 0.85:
            peers = theirs if self.random.random() < 0.3 else self.some(theirs, ours)
            lists = {field: self.some(theirs) for field in ("last_resort", "gated", "unready")}
            self.entries[app] = lists | {"peers": peers}
            entry = Writer.entry_for(app, " ".join(f"{pod}:8080" for pod in peers))
            entry |= {field: " ".join(pods) for field, pods in lists.items()}
        assert self.writer.push(self.writer.draft() | {"entries": {app.backend: entry}}) == 200
        return None

    def post(self):
        for app in self.random.sample(self.apps, 2):
            ours = (self.entries or {}).get(app, {}).get("peers", ())
            pods = self.some(self.posted[app], ours) or self.posted[app]
            self.posted = self.posted | {app: pods}
            self.backends[app.backend]["endpoints"] = [{"address": p, "port": "8080"} for p in pods]
        self.ingress.post(list(self.backends.values()), wait=False)
        if self.entries is not None:
            assert self.writer.push(self.writer.draft()) == 200
        self.poll()

    def poll(self):
        self.ingress.poll_now()

    def reload(self):
        self.last_posts |= dict.fromkeys(self.ingress.workers(), self.posted)
        self.ingress.reload()

    def keys(self):
        key = str(self.random.random())
        return {"Key": key, "Cookie": f"INGRESSCOOKIE={key}"}

    def request(self):
        app = self.random.choice(self.apps)
        for response in self.ingress.responses(app.host, 2, **self.keys()):
            self.check(app, response, response.tried)

    def begin(self):
        """A request that its pod sits on, unless it finds none."""
        app = self.random.choice(self.apps)
        if len(self.held) < 4 and (self.entries or {}).get(app, {"peers": 1})["peers"]:
            send = lambda path: self.ingress.get(app.host, path, **self.keys())  # noqa: E731
            self.held.append((app, self.pods.hold(send)))

    def retry(self):
        if self.held:
            app, drop = self.held.pop(self.random.randrange(len(self.held)))
            response = drop()
            self.retries += len(response.tried) > 1
            self.check(app, response, response.tried[1:])

    def check(self, app, response, tried):
        worker = int(response.headers["X-Worker"])
        allowed = post = set(self.last_posts.get(worker, self.posted)[app])
        if entry := (self.entries or {}).get(app):
            allowed = {*entry["peers"], *post.intersection(entry["last_resort"] + entry["gated"])}
            allowed |= post if worker in self.last_posts else set()  # it may have older rules
        if strays := set(tried) - allowed - {""}:
            raise Stray(f"{app.backend} tried {strays}, not {allowed}, after {self.trail[-15:]}")

    def run(self):
        weights = {self.request: 20, self.push: 25, self.post: 10, self.begin: 10, self.retry: 8}
        weights |= {self.claim: 4, self.lapse: 3, self.pause: 3, self.poll: 4, self.reload: 2}
        try:
            for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
                self.trail.append(step.__name__)
                step()
        finally:
            for _, drop in self.held:
                drop()


@pytest.fixture
def walk(lab, ingress, sidecar):
    apps = [lab.app(f"web{n}", [address(0)], notes) for n, notes in enumerate(BALANCERS)]

    def walk(seed):
        ingress.restart()
        walk = Walk(lab, ingress, sidecar, apps, seed)
        walk.run()
        return walk

    return walk


@pytest.mark.parametrize("seed", SEEDS)
def test_every_try_goes_to_the_present_entry_or_post(walk, seed):
    done = walk(seed)
    assert done.retries > 5 and done.writer.state()["errors"] == 0


@pytest.mark.parametrize(
    ("file", "code", "fault"),
    [
        ("pick/request.lua", "  refresh(request)\n", ""),
        ("pick/backends.lua", "    posts.catch_up(name)\n", "    return backend\n"),
    ],
    ids=["a retry keeps its view", "the host's balancer stays behind"],
)
def test_the_walk_finds_a_fault(walk, ingress, file, code, fault):
    path = ingress.mount / "endpointsync" / file
    assert path.read_text().count(code) == 1
    path.write_text(path.read_text().replace(code, fault))
    with pytest.raises(Stray):
        for seed in range(6):
            walk(seed)
