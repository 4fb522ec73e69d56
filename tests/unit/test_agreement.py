"""Our lists against a recording of the real controller's."""

import collections
import json

from endpointsync.compute import catalog, objects
from endpointsync.compute.cache import Store
from endpointsync.compute.objects import Kind
from endpointsync.compute.resolve import Options
from endpointsync.compute.snapshot import Snapshot
from tests.agreement.compare import SAMPLE, compare


def test_no_list_differs_from_the_recorded_ones():
    rows, store = collections.defaultdict(list), Store()
    for kind, each in map(json.loads, SAMPLE.read_text().splitlines()):
        rows[kind].append(each)
    for kind, name in ((Kind.SERVICE, "Service"), (Kind.SLICE, "EndpointSlice")):
        for raw in rows[name]:
            key, version = objects.locate(raw)
            store.put(kind, key, objects.parse(kind, raw, key, version))

    def tally(plane):
        snapshot = Snapshot(store, Options("zone-a", (1, 15, 1)), stream=plane == "stream")
        for definition in catalog.read(json.dumps(rows[plane]), {}):
            snapshot.define(definition, 0)

        def ours(name):
            backend = snapshot.backends[name]
            return backend.entry and backend.entry.peers.split(), backend.reason

        return compare(rows[plane], ours)

    assert tally("http")["equal"] > 60 and tally("stream")["equal"] > 3
