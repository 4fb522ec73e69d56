"""Our lists against a recording of the real controller's."""

import collections
import json

from endpointsync.model import controller_backends, objects
from endpointsync.model.cache import Cache
from endpointsync.model.changes import Changes
from endpointsync.model.objects import Kind
from endpointsync.model.resolve import Options
from endpointsync.model.snapshot import Snapshot
from endpointsync.model.withheld import WithheldPods
from tests.agreement.compare import SAMPLE, compare
from tests.unit.world import ignore


def test_no_list_differs_from_the_recorded_ones():
    rows, cache = collections.defaultdict(list), Cache()
    for kind, each in map(json.loads, SAMPLE.read_text().splitlines()):
        rows[kind].append(each)
    for kind, name in ((Kind.SERVICE, "Service"), (Kind.SLICE, "EndpointSlice")):
        for raw in rows[name]:
            key, version = objects.locate(raw)
            cache.put(kind, key, objects.parse(kind, raw, key, version, ""))

    def counts(plane):
        options = Options("zone-a", (1, 15, 1))
        snapshot = Snapshot(
            cache, options, WithheldPods(Changes()), plane == "stream", ignore, ignore
        )
        for controller_backend in controller_backends.read(json.dumps(rows[plane]).encode(), {}):
            snapshot.record_posted(controller_backend, 0)

        def ours(name):
            backend = snapshot.backends[name]
            return backend.entry and backend.entry.peers.split(), backend.summary.reason

        return compare(rows[plane], ours)

    assert counts("http")["equal"] > 60 and counts("stream")["equal"] > 3
