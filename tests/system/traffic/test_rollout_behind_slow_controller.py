"""The main job: behind a slow and busy controller, a rollout fails no request. In stock it does."""

import itertools
import time

from tests.lab.apps import address
from tests.lab.churn import slow_and_busy
from tests.lab.load import Load
from tests.lab.process import until
from tests.lab.sidecar import own_pod

REPLICAS = 3
PRE_STOP_SECONDS = 1.5
SEED = 31  # the first syncs take 5, 9 and 19 s


def test_a_rollout_behind_a_slow_controller_fails_requests_only_in_stock(lab, ingress, sidecar):
    lab.cluster.start_slice_controller()
    app = lab.app("web", None, spec={"selector": {"app": "web"}})
    addresses = map(address, itertools.count())
    running = list(itertools.islice(addresses, REPLICAS))

    def await_ready():
        def ready():
            slices = lab.cluster.items("EndpointSlice", app.namespace)
            endpoints = [each for piece in slices for each in piece["endpoints"] or ()]
            return {each["addresses"][0] for each in endpoints if each["conditions"]["ready"]}

        until(lambda: ready() == set(running))

    def roll_out():
        """As a Deployment with a surge of one pod does it."""
        for old in list(running):
            running.append(next(addresses))
            app.start_pod(running[-1])
            await_ready()
            running.remove(old)
            app.terminate_pod(old)
            await_ready()
            time.sleep(PRE_STOP_SECONDS)
            lab.pods.crash(old)
            app.remove_pod(old)

    for each in running:
        app.start_pod(each)
    await_ready()
    with lab.pod(1) as (stock, _):
        lab.cluster.each(lambda each: each.sync(), (ingress, stock))
        ingress.configure_streams()
        own_pod(lab, sidecar, *ingress.watched_objects(), "--watch-ingress-without-class")
        sidecar.start()
        first = {each: each.pace.test.arrivals for each in (ingress, stock)}
        with (
            slow_and_busy(lab, ingress, stock, seed=SEED),
            Load(ingress.port, [app.host], pause=0.01) as ours,
            Load(stock.port, [app.host], pause=0.01) as theirs,
        ):
            # Meanwhile each controller reloads twice, and posts pods that have exited since.
            while any(each.pace.test.arrivals < first[each] + 3 for each in first):
                assert len(ours.samples) < 10_000, "the controllers do not sync"
                roll_out()
            roll_out()

    failed = [[s for s in load.samples if type(s.outcome) is int] for load in (ours, theirs)]
    print(f"failed: ours {len(failed[0])} of {len(ours.samples)}")
    print(f"failed: stock {len(failed[1])} of {len(theirs.samples)}")
    assert not failed[0]
    assert failed[1]
    assert ours.outcomes() >= set(running)
