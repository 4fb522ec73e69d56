"""The stand-in for the controller, which the node lab uses if it lacks the real one."""

import threading

from tests.lab import web
from tests.lab.scripted import View

_STATUS_PORT = 10246
_POST_SECONDS = 2  # ingress-nginx's Lua misses the second of two posts in one second


class StandinController:
    """A thread outside the guest. It posts the backends to each nginx, unless `posting` is held."""

    def __init__(self, node, namespace):
        self.node, self.namespace = node, namespace
        self.posting = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._control, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def _control(self):
        posted = {}
        while not self._stopped.wait(_POST_SECONDS):
            with self.posting:
                backends, _ = View(self.node.cluster).http({})
                for pod in self.node.pods(self.namespace):
                    nginx = pod.container_id("controller")
                    if nginx and posted.get(nginx) != backends and self._post(pod, backends):
                        posted[nginx] = backends

    def _post(self, pod, backends):
        if not pod.address:
            return False
        try:
            target = "/configuration/backends"
            return web.request(_STATUS_PORT, target, backends, host=pod.address).status == 201
        except ConnectionError:
            return False
