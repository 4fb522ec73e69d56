import time

import pytest

from tests.lab.apps import address
from tests.lab.chaos import Chaos
from tests.lab.load import Sample


@pytest.mark.timeout(400)
def test_the_promises_hold_through_every_kind_of_fault(lab, ingress, sidecar):
    ingress.expect_complaints = True  # about the killed workers
    chaos = Chaos(lab, ingress, sidecar, seed=1)
    tally = chaos.run(len(chaos.faults), 240)
    assert len(chaos.convergence) == len(chaos.faults)
    assert chaos.passed(tally), (tally, chaos.convergence)

    now = time.monotonic()
    for app, outcome in ((chaos.apps[0], address(0)), (chaos.bystanders[0], 502)):
        assert not chaos.passed(tally + chaos.judge([Sample(app.host, now, now, outcome, 1)]))
