"""The kubectl plugin, with the real `kubectl exec`."""

import json
import sys
from pathlib import Path

import pytest

from tests.node.checks import await_agreement, await_difference
from tests.node.node import wait
from tests.node.release import NAMESPACE, stock_values
from tests.node.traffic import colours
from tests.smoke.app import HOST


@pytest.fixture
def fleet(node):
    """Installs the plugin for the operator. Gives a function that runs it, and returns its JSON."""
    link = node.home / "bin/kubectl-endpointsync"
    link.unlink(missing_ok=True)
    link.symlink_to(Path(sys.executable).with_name(link.name))

    def fleet(*arguments, check=True):
        flags = ["-n", NAMESPACE, "--json", "--timeout", "120"]  # the emulated processor is slow
        return json.loads(node.kubectl("endpointsync", *arguments, *flags, check=check).stdout)

    return fleet


def test_it_asks_and_pauses_both_replicas(release, app, enforcing, fleet):
    names = sorted(pod.name for pod in enforcing)
    await_agreement(release, enforcing)
    for command in (["status"], ["doctor"], ["explain", HOST], ["report"]):
        assert list(fleet(*command)["replicas"]) == names

    with release.stuck_controller():
        old = app.colour
        new = app.switch()
        for pod in enforcing:
            await_difference(release, pod, app)
        assert all(each["differences"] for each in fleet("diff")["replicas"].values())
        changes = fleet("history", HOST)["changes"]
        assert {name for change in changes for name in change["replicas"]} == set(names)
        try:
            fleet("pause")
            assert colours(enforcing) == {old}
        finally:
            fleet("resume")
        wait(lambda: colours(enforcing) == {new})
    await_agreement(release, enforcing)


def test_it_names_the_replicas_that_lack_the_sidecar(release, fleet):
    pods = release.roll_out(stock_values())
    status = fleet("status", check=False)
    assert status["failures"] == {pod.name: "lacks the sidecar" for pod in pods}
    assert not status["ok"]
