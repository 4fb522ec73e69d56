import pytest

from tests import lab as lab_package
from tests.lab.apps import A, B
from tests.lab.relay import Relay
from tests.lab.scene import Scene
from tests.lab.session import Lab
from tests.lab.tamper import Tamper, make_certificate
from tests.lab.writer import Writer


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # With --tx, each worker is started in a lab of its own.
    if not (lab_package.INSIDE or config.getoption("tx", None)):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        lab_package.enter()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"real: kube-apiserver and nginx; {lab_package.describe()}")


@pytest.fixture(scope="session")
def session_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(session_lab):
    yield session_lab
    session_lab.cluster.stop_slice_controller()
    session_lab.cluster.clear()
    session_lab.pods.reset()


@pytest.fixture
def pod(lab):
    """Neither part is running yet. A test fails if either reports an error it did not expect."""
    with lab.pod() as (ingress, sidecar):
        ingress.expect_complaints = False
        sidecar.install()
        yield ingress, sidecar
        print(*sidecar.logs()[-40:], sep="\n")
        errors = [str(line) for line in sidecar.logs() if line["level"] == "error"]
        assert bool(errors) == bool(sidecar.expected_error), errors
        assert all(sidecar.expected_error in each for each in errors), errors
        if ingress.process:
            print(ingress.log()[-3000:])
            assert ingress.expect_complaints or not ingress.complaints()


@pytest.fixture
def ingress(pod):
    return pod[0]


@pytest.fixture
def sidecar(pod):
    return pod[1]


@pytest.fixture
def start(ingress, sidecar):
    """Lets the controller post what exists now, and starts the sidecar."""

    def start(**settings):
        ingress.sync()
        sidecar.start(**settings)

    return start


@pytest.fixture
def writer(lab, ingress, sidecar):
    """It holds a backend on B, for which the controller has A."""
    app = lab.app("web", [A])
    ingress.sync()
    writer = Writer(sidecar, app).claim()
    assert writer.push(writer.draft(B)) == 200
    return writer


@pytest.fixture
def relay(lab, sidecar):
    with Relay() as relay:
        sidecar.use(relay.url, lab.cluster.ca)
        yield relay


@pytest.fixture
def tamper(lab, sidecar, tmp_path):
    ca, certificate = make_certificate(tmp_path, "tamper")
    with Tamper(lab.cluster, certificate) as tamper:
        tamper.ca = ca
        sidecar.use(tamper.url, ca)
        yield tamper


@pytest.fixture
def scene(lab, ingress, sidecar):
    return Scene(lab, ingress, sidecar)
