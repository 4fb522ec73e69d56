"""Rolls a Service's pods under traffic behind a slow controller, without and with the sidecar."""

import argparse
import itertools
import statistics
import threading
import time

from tests import lab as lab_package
from tests.lab.apps import address
from tests.lab.load import Load
from tests.lab.process import until
from tests.lab.scripted import View
from tests.lab.session import Lab

_STOP_SECONDS = 1  # how long a pod goes on answering after it turns unready


def slow_controller(lab, ingress, lag, stopped):
    """Reads the cluster, spends `lag` seconds as if in a reload, and posts what it had read."""
    while True:
        backends = View(lab.cluster).http({})[0]
        if stopped.wait(lag):
            return
        ingress.post(backends, wait=False)


def roll(lab, with_sidecar, options):
    pods = [address(n + 100 * with_sidecar) for n in range(options.rolls + 1)]
    app = lab.app("web", None, spec={"selector": {"app": "web"}})
    app.start_pod(pods[0])
    until(lambda: any(each["endpoints"] for each in lab.cluster.items("EndpointSlice", "shop")))
    with lab.pod(real=False) as (ingress, sidecar):
        if with_sidecar:
            sidecar.install()
        ingress.sync()
        if with_sidecar:
            sidecar.start()
        stopped, started = threading.Event(), {}
        controller = threading.Thread(
            target=slow_controller, args=(lab, ingress, options.lag, stopped)
        )
        controller.start()
        try:
            with Load(ingress.port, [app.host], seconds=600) as load:
                for old, new in itertools.pairwise(pods):
                    started[new] = app.start_pod(new)
                    app.set_ready(old, False)
                    time.sleep(_STOP_SECONDS)
                    lab.pods.stop(old)
                    app.remove_pod(old)
                    until(lambda new=new: ingress.served(app.host, 1) == {new}, 120, 0.1)
                    time.sleep(0.5)
                    print(f"  {old} -> {new}", flush=True)
        finally:
            stopped.set()
            controller.join()
    lab.cluster.clear()
    first = {sample.outcome: sample.ended for sample in reversed(load.samples)}
    delays = [(first[pod] - at) * 1000 for pod, at in started.items()]
    failed = sum(isinstance(sample.outcome, int) for sample in load.samples)
    return {
        "ready to first request, median": f"{statistics.median(delays):,.0f} ms",
        "ready to first request, worst": f"{max(delays):,.0f} ms",
        "failed requests": f"{failed:,} of {len(load.samples):,}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rolls", type=int, choices=range(1, 21), default=4, metavar="1..20")
    parser.add_argument("--lag", type=int, choices=range(2, 11), default=3, metavar="2..10")
    options = parser.parse_args()
    lab_package.enter()
    ingress_lua = "and ingress-nginx's Lua" if lab_package.UPSTREAM else ""
    print(
        "Real:      etcd, kube-apiserver, the EndpointSlice controller, nginx, endpointsync",
        ingress_lua,
    )
    print(f"Stand-ins: a controller that posts lists {options.lag} s late, one server as every pod")
    if not ingress_lua:
        print("           and a small stand-in for ingress-nginx's Lua")
    with Lab() as lab:
        lab.cluster.start_slice_controller()
        results = []
        for with_sidecar in (False, True):
            print(f"\nRolling {'with' if with_sidecar else 'without'} endpointsync", flush=True)
            results.append(roll(lab, with_sidecar, options))
    print(f"\n{'':<32}{'without':>18}{'with endpointsync':>20}")
    for measure in results[0]:
        print(f"{measure:<32}{results[0][measure]:>18}{results[1][measure]:>20}")


if __name__ == "__main__":
    main()
