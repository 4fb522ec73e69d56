"""How tests tell whose lists nginx is on."""

import time

from endpointsync.model.evidence import CATCH_UP_SECONDS
from tests.node.node import wait
from tests.node.traffic import PORTS, colours


def await_difference(release, pod, app):
    """Until the sidecar has the selected pod, and the controller has not, in each plane."""
    wanted = [[f"{app.pod().address}:8080"]] * len(PORTS)

    def only_ours():
        return [row["only_ours"] for row in release.document(pod, "diff").get("differences", ())]

    wait(lambda: only_ours() == wanted)


def await_agreement(release, pods):
    for pod in pods:
        wait(lambda: release.document(pod, "diff").get("differences") == [])  # noqa: B023


def end_pending_changes(release, pods, app):
    """A change of rules is pending until two later syncs have posted, at least 2 s apart.

    A quiet cluster may not have those, so this gives the controller two changes of pods.
    """
    for _ in range(2):
        time.sleep(CATCH_UP_SECONDS)
        colour = app.switch()
        wait(lambda: colours(pods) == {colour})  # noqa: B023
        await_agreement(release, pods)


def assert_sidecars_move_traffic(release, pods, app):
    """On every port of every pod, traffic follows a change that the controller has not posted."""
    with release.stuck_controller():
        colour = app.switch()
        wait(lambda: colours(pods) == {colour})
        for pod in pods:
            await_difference(release, pod, app)
    await_agreement(release, pods)


def assert_sidecars_only_watch(release, pods, app):
    """Each sidecar sees a change that the controller has not posted, and traffic stays put."""
    with release.stuck_controller():
        old = app.colour
        new = app.switch()
        for pod in pods:
            await_difference(release, pod, app)
        assert colours(pods) == {old}
    wait(lambda: colours(pods) == {new})


def assert_controllers_move_traffic(pods, app):
    wait(lambda: colours(pods) == {app.colour})
    colour = app.switch()
    wait(lambda: colours(pods) == {colour})
