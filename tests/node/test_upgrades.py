"""Upgrades, good and bad, under traffic."""

import copy

import pytest

from tests.lab.released import RELEASED
from tests.node import CACHE, COMMIT, REGISTRY
from tests.node.checks import assert_controllers_move_traffic, assert_sidecars_move_traffic
from tests.node.node import wait
from tests.node.release import (
    REPLICAS,
    container,
    set_image,
    set_variable,
    stock_values,
)
from tests.smoke import recipes
from tests.smoke.release import SIDECAR

_PACKAGES = "/opt/endpointsync/lib/python*/site-packages"


def mistype_the_mode(node, image, values):
    sidecar = container(values["controller"]["extraInitContainers"], SIDECAR)
    set_variable(sidecar, "ENDPOINTSYNC_MODE", "enforced")


def lose_a_library(node, image, values):
    """`install` and the supervisor do without it, so only its child fails."""
    broken = f"{REGISTRY}/endpointsync:broken"
    node.images.derive(broken, image, f"rm -r {_PACKAGES}/prometheus_client")
    node.images.push(broken, node.guest)
    set_image(values, broken)


@pytest.mark.parametrize("mistake", [mistype_the_mode, lose_a_library])
def test_a_bad_upgrade_halts_with_the_old_pods_serving(
    node, release, image, enforcing, enforcing_values, history, traffic, mistake
):
    values = copy.deepcopy(enforcing_values)
    mistake(node, image, values)
    release.upgrade(values)
    old = {pod.name for pod in enforcing}
    (name,) = wait(lambda: {pod.name for pod in release.pods()} - old)
    try:
        # The kubelet has given the sidecar up and tried again, or the mistake has gone unnoticed.
        wait(lambda: any(pod.restarts or pod.ready for pod in history.of(name)))
    finally:
        release.helm("rollback", release.name)
    release.await_rollout()
    states = history.of(name)
    assert any(pod.status(SIDECAR).get("restartCount") for pod in states)
    assert not any(pod.ready or pod.state(SIDECAR) == "started" for pod in states)
    assert history.disturbances(enforcing) == []
    assert traffic.failures() == []


def test_the_uninstall_recipe_leaves_a_stock_release(
    release, app, image, enforcing, history, traffic
):
    recipes.uninstall(release, image)
    pods = release.await_rollout()
    assert release.values() == stock_values()
    assert [list(pod.images) for pod in pods] == [["controller"]] * REPLICAS
    assert_controllers_move_traffic(pods, app)
    assert history.fewest_serving() == REPLICAS
    assert traffic.failures() == []


def assert_commit(release, pods, commit):
    for pod in pods:
        assert release.command(pod, "--version").stdout.strip().endswith(f"+g{commit[:7]}")


@pytest.fixture
def released(node, release):
    """The pods of the last release, with the values that it wrote."""
    image = node.provide(f"{REGISTRY}/endpointsync:{RELEASED}", CACHE / "released", RELEASED)
    pods = release.roll_out(release.with_sidecar(image, "--mode", "enforce"))
    for pod in pods:
        release.await_healthy(pod)
    return pods


def test_the_last_release_upgrades_with_only_the_image_changed(
    release, app, image, released, history, traffic
):
    assert_commit(release, released, RELEASED)
    assert_sidecars_move_traffic(release, released, app)
    values = release.values()
    set_image(values, image)
    pods = release.roll_out(values)
    assert [(pod.images[SIDECAR], pod.restarts) for pod in pods] == [(image, 0)] * REPLICAS
    assert_commit(release, pods, COMMIT)
    assert_sidecars_move_traffic(release, pods, app)
    assert history.fewest_serving() == REPLICAS
    assert traffic.failures() == []
