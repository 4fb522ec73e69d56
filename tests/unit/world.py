"""A snapshot with its cache, fed by hand."""

import json
from types import SimpleNamespace

from endpointsync.model import controller_backends, objects
from endpointsync.model.cache import Cache
from endpointsync.model.changes import Changes, Edit
from endpointsync.model.covers import Cover
from endpointsync.model.evidence import AppliedUntil
from endpointsync.model.objects import Kind
from endpointsync.model.resolve import Options
from endpointsync.model.snapshot import Snapshot
from endpointsync.model.withheld import WithheldPods
from endpointsync.nginx.plane import Plane
from tests.lab.apps import slice_body

PORTS = [
    {"name": "tcp", "port": 53, "targetPort": 1053, "protocol": "TCP"},
    {"name": "udp", "port": 53, "targetPort": 2053, "protocol": "UDP"},
]
SLICE_PORTS = [port | {"port": port["targetPort"]} for port in PORTS]
SPEC = {"clusterIP": "198.19.0.1", "ports": PORTS}


def ignore(*_):
    pass


def sources():
    return Cache(), Options(), WithheldPods(Changes())


def plane_for(nginx, goal, on_reply=ignore):
    owner = SimpleNamespace(lease_goal=goal, on_step=ignore, on_reply=on_reply, on_post=ignore)
    return Plane("http", nginx, *sources(), owner)


class World:
    def __init__(self, stream=False, snapshot=None):
        self.on_step = ignore
        self.snapshot = snapshot or Snapshot(
            *sources(), stream, lambda step: self.on_step(step), ignore
        )
        self.resource_version = 0

    def put(self, kind, key, raw):
        self.resource_version += 1
        parsed = raw and objects.parse(kind, raw, key, str(self.resource_version), "")
        cache = self.snapshot.cache
        cache.resource_versions[kind] = self.resource_version
        for service in cache.put(kind, key, parsed):
            self.snapshot.touch(kind, service, 0, "")
        self.snapshot.flush_debounced(0, all_of_them=True)
        self.refresh_due()

    def edit(self, *names):
        """A rule changes that covers every request for these backends."""
        self.resource_version += 1
        edit = Edit("ingress a/web", Cover(backends=names), self.resource_version, 0, 0, 0)
        self.snapshot.changes.add(edit)

    def load(self):
        """The controller and the workers have caught up with every rule."""
        self.snapshot.changes.apply(AppliedUntil(until=0, posted_at=1))
        self.snapshot.changes.follow_workers(loaded_at=1, current_at=2, now=2)

    def refresh_due(self):
        while self.snapshot.due:
            self.snapshot.refresh(self.snapshot.due.pop(), 0)

    def service(self, key, spec):
        self.put(Kind.SERVICE, key, spec and {"metadata": {}, "spec": spec})

    def pods(self, key, pods, part=1, ports=SLICE_PORTS):
        self.put(Kind.SLICE, f"{key}-{part}", slice_body(*key.split("/"), "", pods, ports))

    def post(self, name, spec, *pods, port=1053, now=0, **more):
        listed = [{"address": pod, "port": str(port)} for pod in pods]
        text = json.dumps([{"name": name, "service": {"spec": spec}, "endpoints": listed, **more}])
        self.snapshot.record_posted(next(controller_backends.read(text.encode(), {})), now)
        self.refresh_due()

    def outcome(self, name):
        found = self.snapshot.backends[name]
        return found.entry.peers if found.entry else found.state.reason
