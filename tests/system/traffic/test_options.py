"""What goes beyond stock. Each test shows the default first, then sets the variable."""

import pytest

from tests.lab.apps import DRAINING, UNREADY, A, B, C, D, endpoint
from tests.lab.process import until

TOPOLOGY = {"service.kubernetes.io/topology-mode": "Auto"}


def restart(sidecar, **settings):
    sidecar.stop()
    sidecar.start(**settings)


def test_terminating_pods_serve_when_none_is_ready(lab, ingress, sidecar, start):
    named = {"ports": [{"name": "http", "port": 80, "targetPort": "main"}]}
    app = lab.app("web", [endpoint(A, DRAINING), endpoint(B, UNREADY)], spec=named)
    start()
    assert ingress.served(app.host) == {503}
    restart(sidecar, use_terminating="true")
    assert ingress.served(app.host) == {A}
    app.set([D], [], name="web-job")  # a pod without the named port
    sidecar.sees(app.backend, D)
    assert ingress.served(app.host) == {A}
    app.set([endpoint(A, DRAINING), C])
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host) == {C}


@pytest.mark.parametrize("mode", ["balanced", "persistent"])
def test_sticky_sessions_stay_on_a_terminating_pod(lab, ingress, sidecar, start, mode):
    app = lab.app("web", [A, B], {"affinity": "cookie", "affinity-mode": mode})
    plain = lab.app("plain", [endpoint(A, DRAINING), B])
    start()
    first = next(each for each in ingress.responses(app.host, 30) if each.outcome == A)
    cookie = first.headers["Set-Cookie"].partition(";")[0]
    app.set([endpoint(A, DRAINING), B])
    sidecar.acknowledged(app.backend, B)
    assert ingress.served(app.host, Cookie=cookie) == {B}

    restart(sidecar, drain_sticky="true")
    assert ingress.served(app.host, Cookie=cookie) == {A}
    assert ingress.served(app.host, 50) == ingress.served(plain.host) == {B}

    app.set([endpoint(A, DRAINING)])
    sidecar.acknowledged(app.backend, A)
    assert ingress.served(app.host, Cookie=cookie) == {A}
    assert ingress.served(app.host) == {A}  # the last resort, until the controller drops it
    ingress.sync()
    sidecar.caught_up()
    assert ingress.served(app.host, Cookie=cookie) == {A}
    assert ingress.served(app.host) in ({500}, {503})

    app.set([endpoint(A, {"ready": False, "serving": False, "terminating": True}), C])
    sidecar.acknowledged(app.backend, C)
    assert ingress.served(app.host, Cookie=cookie) == {C}


def test_slices_are_found_by_their_label_alone(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    app.set([B], name="imported")
    start()
    assert ingress.served(app.host) == {A}
    restart(sidecar, slices_by_label="true")
    assert ingress.served(app.host) == {A, B}


def test_zone_hints_give_way_when_they_leave_no_ready_pod(lab, ingress, sidecar, start):
    app = lab.app("web", [endpoint(A, zone="a"), endpoint(B, zone="b")], notes=TOPOLOGY)
    start(topology_routing="true", zone="a")
    assert ingress.served(app.host) == {A}
    app.set([endpoint(A, UNREADY, "a"), endpoint(B, zone="b")])
    until(lambda: sidecar.explain(app.backend)["our_list"] == [])
    backends = ingress.backends()
    next(each for each in backends if each["name"] == app.backend).pop("endpoints")
    ingress.post(backends)  # as a controller that follows the hints would
    assert ingress.served(app.host) == {503}
    restart(sidecar, zone_fallback="true")
    assert ingress.served(app.host) == {B}
    app.set([endpoint(A, zone="a"), endpoint(B, zone="b")])
    sidecar.acknowledged(app.backend, A)
    assert ingress.served(app.host) == {A}
