"""The two ingress controllers. Each has a chart, and can be made late: it then posts nothing."""

import contextlib
import shutil
import threading

from tests.lab import CHART, ROOT, web
from tests.lab.apps import ingress_body
from tests.lab.scripted import View
from tests.node import HERE
from tests.node.node import wait
from tests.node.pods import list_pods

NAMESPACE = "ingress-nginx"
NAME = "ingress-nginx-controller"  # of the Deployment, the Service and the ConfigMap

_STATUS_PORT = 10246
_POST_SECONDS = 2  # the host misses the second of two posts in one second


class RealHost(contextlib.AbstractContextManager):
    def __init__(self, node):
        self.node = node

    def __exit__(self, *_):
        pass

    def copy_chart(self, target):
        shutil.copytree(CHART, target)

    def _failed_reloads(self, pod):
        return self.node.logs(pod, "controller").count("Unexpected failure reloading")

    @contextlib.contextmanager
    def late(self):
        """A controller whose config does not load posts nothing, and its pod stays ready.

        The fault is another host's. One in the ConfigMap would have every backend wait for it.
        """
        cluster, pods = self.node.cluster, list_pods(self.node.cluster, NAMESPACE)
        before = {pod: self._failed_reloads(pod) for pod in pods}
        notes = {"use-regex": "true"}
        ingress = ingress_body(NAMESPACE, "broken", "broken.test", "broken", 80, notes, "/(")
        ingress["spec"]["ingressClassName"] = "nginx"
        ingress["spec"]["rules"][0]["http"]["paths"][0]["pathType"] = "ImplementationSpecific"
        cluster.create(ingress)
        try:
            wait(lambda: all(self._failed_reloads(pod) > before[pod] for pod in pods))
            yield
        finally:
            cluster.delete("Ingress", NAMESPACE, "broken")


class StandinHost:
    """Its controller is a thread outside the guest, which posts to each pod."""

    def __init__(self, node):
        self.cluster = node.cluster
        self._posting = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._control, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def copy_chart(self, target):
        shutil.copytree(HERE / "standin", target)
        shutil.copytree(ROOT / "tests/lab/standin", target, dirs_exist_ok=True)

    def late(self):
        return self._posting

    def _control(self):
        posted = {}
        while not self._stopped.wait(_POST_SECONDS):
            with self._posting:
                backends, _ = View(self.cluster).http({})
                for pod in list_pods(self.cluster, NAMESPACE):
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
