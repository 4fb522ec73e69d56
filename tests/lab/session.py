"""The parts of a lab that last for a whole run, and a factory for ingress pods."""

import contextlib
import tempfile
from pathlib import Path

from tests.lab import INSIDE, REAL_CONTROLLER
from tests.lab.apps import App
from tests.lab.assembly import Assembly
from tests.lab.cluster import Cluster
from tests.lab.ingress import NAMESPACE
from tests.lab.pods import Pods
from tests.lab.real import RealIngress
from tests.lab.scripted import ScriptedIngress
from tests.lab.sidecar import CLUSTER_RULES, OWN_RULES, Sidecar, account


class Lab(Assembly):
    shared = Path("/run")  # private to the lab, and the same for all that runs in it

    def _start(self):
        assert INSIDE, "the lab must run inside tests/lab/enter"
        self._root = self.enter_context(tempfile.TemporaryDirectory(prefix="lab-"))
        self.cluster = self.enter_context(Cluster(self.directory()))
        self.pods = self.enter_context(Pods(self.directory()))
        self.cluster.namespace("shop")
        self.token = account(self.cluster, "sidecar", CLUSTER_RULES, OWN_RULES)

    def directory(self):
        return Path(tempfile.mkdtemp(dir=self._root))

    def app(self, name, pods=(), annotations=None, spec=None, notes=None, exposed=True, **where):
        self.cluster.namespace(where.get("namespace", "shop"))
        return App(self.cluster, name, **where).create(pods, annotations, spec, notes, exposed)

    @contextlib.contextmanager
    def pod(self, slot=0, real=REAL_CONTROLLER):
        """An ingress pod's nginx and sidecar, neither of them started nor installed yet."""
        ingress = (RealIngress if real else ScriptedIngress)(self.directory(), self.cluster, slot)
        sidecar = Sidecar(self.directory(), ingress, self.token)
        if real:  # or sync() would wait for a frozen sidecar's lease to end, to see its marker move
            sidecar.set(deny_namespaces=NAMESPACE)
        try:
            yield ingress, sidecar
        finally:
            sidecar.stop()
            ingress.stop()
