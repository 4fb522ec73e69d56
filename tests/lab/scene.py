"""Plays an exact order of events beside a slow controller.

A sync that reloads nginx waits inside its `nginx -t` until the test lets it go. Nothing here asks
the sidecar what it is waiting for, so a test can judge only by what clients and pods see.
"""

import itertools
import time

from tests.lab.apps import CLASS, address, endpoint, ingress_body, ingress_with
from tests.lab.process import until
from tests.lab.sidecar import own_pod

# The sidecar takes two things that the controller does for two syncs if they are 2 s apart.
SLOW_SECONDS = 2.5


def pod(at, conditions=None, uid=None):
    """An endpoint with a uid, as the EndpointSlice controller writes it."""
    target = {"targetRef": {"kind": "Pod", "uid": uid or f"pod-{at}"}}
    return (endpoint(at, conditions) if conditions else endpoint(at)) | target


class Scene:
    def __init__(self, lab, ingress, sidecar):
        self.lab, self.ingress, self.sidecar = lab, ingress, sidecar
        self._test = ingress.pace.test
        self._numbers = itertools.count(1)
        # Another team's app. Its changes keep the controller busy, and concern no other app.
        self.neighbour = lab.app("neighbour", [address(61000)], {"enable-global-auth": "false"})
        self.neighbour.patch("Ingress", {"metadata": {"annotations": {CLASS: "nginx"}}})

    def expose(self, name, rules, annotations=None):
        self.lab.cluster.create(ingress_with("shop", name, rules, annotations))

    def start(self, flags=("--watch-ingress-without-class",), **settings):
        """Lets the controller load what exists now, and starts the sidecar beside it.

        The sidecar finds these flags in its pod, and those that name the controller's ConfigMaps.
        With None, the test has made the pod.
        """
        self.ingress.configure()
        self.ingress.configure_streams()
        if flags is not None:
            own_pod(self.lab, self.sidecar, *self.ingress.watched_objects(), *flags)
        self.ingress.sync()
        self.sidecar.start(**settings)
        self._test.hold_next()
        self.ingress.free = True

    def edit_neighbour(self):
        """Gives the next sync a reason to reload."""
        self.neighbour.annotate({"proxy-read-timeout": 100 + next(self._numbers)})

    def move_neighbour(self):
        """Gives the next sync something to post. Returns the new pod's address."""
        self.neighbour.set([moved := address(61000 + next(self._numbers))])
        return moved

    def begin_sync(self):
        """Returns when a sync for the neighbour's sake has read the cluster and is held."""
        self.edit_neighbour()
        self._await_sync()

    def begin_posting_sync(self):
        """The same, for a sync that will also post. An idle controller would post at once."""
        self.begin_sync()
        self.move_neighbour()
        self.next_sync()

    def next_sync(self):
        """Lets the held sync end. Returns when the next has read the cluster and is held."""
        self.edit_neighbour()
        self._test.hold_next()
        self._await_sync()

    def _await_sync(self):
        """If the controller has exited instead, the failure shows its log."""
        self.ingress.process.wait_until(lambda: self._test.holds_a_sync)

    def catch_up(self):
        """Returns when the sidecar has seen all Ingresses and slices, and nginx has its answer.

        Each kind has one watch, which keeps the order. So it is enough to see one later change.
        """
        cluster, sidecar = self.lab.cluster, self.sidecar
        count = len(cluster.items("Ingress", sidecar.status()["controller"]["namespace"]))
        body = ingress_body("shop", "sentinel", "sentinel.test", "sentinel", 80)
        body["metadata"]["annotations"][CLASS] = "other"
        cluster.create(body)
        until(lambda: sidecar.status()["ingresses"]["objects"] == count + 1, 60)
        cluster.delete("Ingress", "shop", "sentinel")
        until(lambda: sidecar.status()["ingresses"]["objects"] == count, 60)
        sidecar.sees(self.neighbour.backend, self.move_neighbour())

    def linger(self, look=lambda: False):
        """Keeps the held sync slow, for as long as `look` finds nothing.

        Meanwhile each worker polls for posts, and the sidecar hears from nginx again and again.
        """
        self.catch_up()
        deadline = time.monotonic() + SLOW_SECONDS
        for rounds in itertools.count():
            if look() or (rounds >= 8 and time.monotonic() > deadline):
                break
            time.sleep(0.25)
            self.sidecar.sees(self.neighbour.backend, self.move_neighbour())

    def listed(self, app):
        """The pods that the controller has last posted for this app."""
        (backend,) = [each for each in self.ingress.backends() if each["name"] == app.backend]
        return {each["address"] for each in backend.get("endpoints", ())}

    def finish(self):
        """Lets the controller run until the newest workers alone serve all that it has read."""
        self.ingress.pace.post.open()
        self._test.open()
        self.ingress.sync()

    def break_config(self):
        """A snippet fails each `nginx -t` from now on. The ConfigMap must allow snippets."""
        self._test.open()
        before = self._test.arrivals
        self.lab.app("broken", [], {"configuration-snippet": "broken;"})
        until(lambda: self._test.arrivals >= before + 2)  # the first has failed, and is repeated
