"""No pod is reachable that stock would have kept from the client."""

from tests.lab.apps import A, B, C, D
from tests.lab.process import until
from tests.lab.writer import Writer


def test_a_retry_never_uses_an_entry_of_an_earlier_lease(lab, ingress, sidecar):
    app = lab.app("web", [A, B])
    ingress.sync()
    writer = Writer(sidecar, app).claim()
    assert writer.push(writer.draft(A, B)) == 200
    assert ingress.served(app.host) == {A, B}
    assert sidecar.control("release", {}).status == 200
    ingress.await_poll()
    backends = ingress.backends()
    (backend,) = [each for each in backends if each["name"] == app.backend]
    backend["endpoints"] = [{"address": pod, "port": "8080"} for pod in (C, D)]
    ingress.post(backends)  # and A and B go to another tenant
    until(lambda: ingress.served(app.host) == {C, D})
    assert writer.claim().push(writer.draft()) == 200
    lab.pods.crash(C)
    assert {pod for each in ingress.responses(app.host, 20) for pod in each.tried} == {C, D}
