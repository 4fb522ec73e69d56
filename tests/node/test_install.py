"""From a stock release to an enforcing one, as the documentation tells it, under traffic."""

import shutil

import pytest

from tests.lab import ROOT
from tests.node import IMAGE, REGISTRY
from tests.node.checks import assert_sidecars_move_traffic, assert_sidecars_only_watch
from tests.node.release import NAMESPACE, REPLICAS, stock_values
from tests.node.traffic import PORTS
from tests.smoke import recipes
from tests.smoke.release import INSTALLER, SIDECAR
from tests.smoke.traffic import ask


@pytest.fixture
def stock(release):
    return release.roll_out(stock_values())


@pytest.fixture
def shadowing(release, image):
    return release.roll_out(release.with_sidecar(image, "--mode", "shadow"))


def assert_started_in_order(states):
    """The Lua is installed, the sidecar passes its probe, nginx starts, and the pod is ready."""
    assert any(pod.state(SIDECAR) == "running" for pod in states), "no probe held the sidecar back"
    for pod in states:
        if pod.container_id(SIDECAR):
            assert pod.exit_code(INSTALLER) == 0
        if pod.container_id("controller"):
            assert pod.state(SIDECAR) == "started"
    assert states[-1].ready and not states[-1].restarts


def test_the_readme_installs_it_in_shadow_mode(node, release, app, stock, history, traffic):
    unwanted = shutil.ignore_patterns(".lab", ".venv", ".*_cache")
    shutil.copytree(ROOT, node.home, ignore=unwanted, dirs_exist_ok=True)
    recipes.run(recipes.readme().replace("registry.example.com", REGISTRY), release)
    pods = release.await_rollout()
    for pod in pods:
        assert pod.images[SIDECAR] == IMAGE
        assert_started_in_order(history.of(pod.name))
        release.await_healthy(pod, "shadow")
    recipes.check(release)
    assert_sidecars_only_watch(release, pods, app)
    assert history.fewest_serving() == REPLICAS
    assert traffic.failures() == []


def test_the_live_settings_enforce_until_they_are_deleted(
    node, release, app, shadowing, history, traffic
):
    def await_mode(mode):
        for pod in shadowing:
            release.await_healthy(pod, mode)

    try:
        setting = "--from-literal=ENDPOINTSYNC_MODE=enforce"
        node.kubectl("create", "-n", NAMESPACE, "configmap", "endpointsync", setting)
        await_mode("enforce")
        assert_sidecars_move_traffic(release, shadowing, app)
    finally:
        node.kubectl("delete", "-n", NAMESPACE, "configmap", "endpointsync", check=False)
    await_mode("shadow")
    assert history.disturbances(shadowing) == []
    assert traffic.failures() == []


def test_the_readme_goes_from_shadow_to_enforce(release, app, shadowing, history, traffic):
    recipes.add(release, IMAGE, "enforce")
    assert_sidecars_move_traffic(release, release.await_rollout(), app)
    assert history.fewest_serving() == REPLICAS
    assert traffic.failures() == []


def test_an_application_rolls_while_the_controller_is_stuck(release, app, enforcing, traffic):
    old = app.pod()
    with release.stuck_controller():
        app.roll()
        answers = {ask(pod.address, port) for pod in enforcing for port in PORTS}
        assert answers == {app.pod().name} != {old.name}
        assert traffic.failures() == []
