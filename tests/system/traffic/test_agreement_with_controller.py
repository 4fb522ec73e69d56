"""Our lists against the real controller's."""

import json
import os

import pytest

from tests.agreement.compare import EMPTY, NEVER_OURS, SAMPLE, compare
from tests.agreement.generate import NAMESPACES, Generator
from tests.lab import REAL_CONTROLLER

NEEDS_CONTROLLER = pytest.mark.skipif(not REAL_CONTROLLER, reason="set LAB_CONTROLLER=real")


def run_controller(lab, ingress, sidecar, seed, count, topology):
    made = Generator(seed).generate(count)
    for namespace in NAMESPACES:
        lab.cluster.namespace(namespace)
    lab.cluster.each(lab.cluster.create, made.objects)
    ingress.streams, ingress.patience = made.streams, 400
    ingress.flags += ["--enable-topology-aware-routing"] * topology
    sidecar.set(stream_port=10272, deny_namespaces="").install()  # the marker is compared too
    ingress.sync()
    return ingress.backends(), sidecar.control("controller-backends", port=10272).json


@NEEDS_CONTROLLER
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("seed", "topology"), [(1, True), (2, False)])
def test_no_list_differs_from_the_controllers(lab, ingress, sidecar, seed, topology):
    http, stream = run_controller(lab, ingress, sidecar, seed, 2000, topology)
    sidecar.start(topology_routing=topology, zone="zone-a", controller_version="1.15.1")
    left = {
        n: r
        for each in sidecar.status()["planes"].values()
        for n, r in each["left_to_controller"].items()
    }

    def ours(name):
        explanation = sidecar.explain(name)
        return (
            (None, left[name])
            if explanation["state"] != "held"
            else (explanation["in_use"], explanation["reason"])
        )

    counts = compare(http, ours), compare(stream, ours)
    print("HTTP and stream backends:", *counts)
    assert counts[0]["equal"] > 1200 and counts[1]["equal"] > 50
    assert counts[0].keys() >= NEVER_OURS | EMPTY - {"unproven"}
    # Lua must have come to the same identities, or it would ignore our entries.
    held = [each["name"] for each in http if each["name"] not in left]
    code = f"""
        local backends, ignored = require("cjson.endpointsync.pick.backends"), {{}}
        for name in ("{" ".join(held)}"):gmatch("%S+") do
          ignored[#ignored + 1] = not backends.get(name).view and name or nil
        end
        return table.concat(ignored, " ")
    """
    assert ingress.lua(code) == ["", ""]


@pytest.mark.skipif(
    not (REAL_CONTROLLER and os.environ.get("LAB_RECORD")),
    reason="LAB_RECORD=1 rewrites the sample",
)
def test_record_the_sample(lab, ingress, sidecar):
    http, stream = run_controller(lab, ingress, sidecar, 3, 120, topology=True)
    rows = [
        [kind, each] for kind in ("Service", "EndpointSlice") for each in lab.cluster.items(kind)
    ]
    for _, each in rows:
        for noise in ("managedFields", "uid", "creationTimestamp", "generation"):
            each["metadata"].pop(noise, None)
    for plane, backends in (("http", http), ("stream", stream)):
        kept = ("name", "service", "endpoints")
        rows += [[plane, {key: each[key] for key in kept if key in each}] for each in backends]
    SAMPLE.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    assert len(http) > 60 and len(stream) > 3
