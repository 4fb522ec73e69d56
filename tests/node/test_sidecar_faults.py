"""Whatever happens in the sidecar's container, it never restarts and the pod stays ready."""

from concurrent.futures import ThreadPoolExecutor

from tests.node.checks import assert_sidecars_move_traffic
from tests.node.node import wait
from tests.smoke.release import SIDECAR


def signal_children(node, release, pods, signal):
    """On all pods at once. Returns when each supervisor has a new child, and that is healthy.

    An Ingress that a test made any sooner would be an edit that no sidecar has seen, and that holds
    new pods back from every request.
    """
    supervisors = [node.first_process(pod, SIDECAR) for pod in pods]
    old = [child for each in supervisors for child in node.children(each)]
    assert len(old) == len(pods)
    node.guest.run(f"kill -{signal} {' '.join(map(str, old))}")

    def are_replaced():
        assert [node.first_process(pod, SIDECAR) for pod in pods] == supervisors
        children = [child for each in supervisors for child in node.children(each)]
        return len(children) == len(pods) and not set(children) & set(old)

    wait(are_replaced)
    for pod in pods:
        release.await_healthy(pod)


def test_five_kills_of_the_child_cost_nothing(node, release, app, enforcing, history, traffic):
    for _ in range(5):
        signal_children(node, release, enforcing, "KILL")
    assert_sidecars_move_traffic(release, enforcing, app)
    assert history.disturbances(enforcing) == []
    assert traffic.failures() == []


def test_a_frozen_child_is_replaced(node, release, app, enforcing, history, traffic):
    signal_children(node, release, enforcing, "STOP")
    assert_sidecars_move_traffic(release, enforcing, app)
    assert history.disturbances(enforcing) == []
    assert traffic.failures() == []


def test_seven_doctors_at_once_fit_in_the_container(node, release, enforcing, history, traffic):
    pod = enforcing[0]
    with ThreadPoolExecutor(7) as pool:
        reports = list(pool.map(lambda _: release.document(pod, "doctor"), range(7)))
    print("peak bytes:", node.cgroup_file(pod, SIDECAR, "memory.peak"), *reports, sep="\n")
    assert all(report.get("ok") for report in reports)
    assert "oom_kill 0" in node.cgroup_file(pod, SIDECAR, "memory.events").splitlines()
    release.await_healthy(pod)
    assert history.disturbances(enforcing) == []
    assert traffic.failures() == []
