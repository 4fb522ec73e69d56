"""One node serves a whole run. Each test asks for the state of the release that it starts from."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.lab import CHART, ROOT, UPSTREAM
from tests.node import IMAGE
from tests.node.app import App
from tests.node.history import History
from tests.node.node import Node, wait
from tests.node.release import NAMESPACE, stock_release
from tests.node.traffic import PORTS, colours
from tests.smoke.traffic import Traffic


def pytest_configure():
    if not os.environ.get("LAB_NODE_INSIDE"):
        raise pytest.UsageError("run these tests with tests/node/run")
    if bool(UPSTREAM) != bool(CHART):
        raise pytest.UsageError("set both LAB_UPSTREAM and LAB_CHART, or neither")


def pytest_terminal_summary(terminalreporter):
    kind = "real" if UPSTREAM else "stand-in"
    terminalreporter.write_line(f"real: the kubelet; {kind}: ingress-nginx and its chart")


@pytest.fixture(scope="session")
def node():
    with tempfile.TemporaryDirectory(prefix="node-") as directory, Node(Path(directory)) as node:
        yield node


@pytest.fixture(scope="session")
def image(node):
    """Ours, from the checkout."""
    return node.provide(IMAGE, ROOT)


@pytest.fixture(scope="session")
def app(node):
    app = App(node)
    app.create()
    return app


@pytest.fixture(scope="session")
def release(node, app):
    with stock_release(node) as release:
        yield release


@pytest.fixture(scope="session")
def enforcing_values(release, image):
    return release.with_sidecar(image, "--mode", "enforce")


@pytest.fixture
def enforcing(release, app, enforcing_values):
    """The two ingress pods, each with a healthy sidecar that enforces."""
    pods = release.roll_out(enforcing_values)
    for pod in pods:
        release.await_healthy(pod)
    wait(lambda: colours(pods) == {app.colour})
    return pods


@pytest.fixture
def history(node, release):
    with History(node, NAMESPACE) as history:
        yield history


@pytest.fixture
def traffic(release):
    """Requests through the Service for the whole test. Each test asserts that none has failed."""
    with Traffic(release.address, PORTS) as traffic:
        yield traffic
