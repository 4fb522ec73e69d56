"""Installs ingress-nginx with endpointsync in a new namespace, rolls a Deployment under traffic
while the controller is stuck, and removes all of it again. Exits 0 if every check has passed."""

import argparse
import contextlib
import json
import secrets
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.smoke import app, recipes, wait
from tests.smoke.kubeconfig import terminal_for
from tests.smoke.release import Release
from tests.smoke.traffic import Traffic, ask, port_forward


def _parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python3 -m tests.smoke", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--kubeconfig", required=True, type=Path, help="its current context is the cluster to use")
    add("--image", required=True, help="endpointsync's, which both docker and the nodes can get")
    add("--chart", default=recipes.CHART, help="a name or a directory (default: %(default)s)")
    add("--chart-version", default="4.15.1", help="(default: %(default)s)")
    add("--values", type=Path, help="more values for the chart, such as a mirror of its image")
    return parser.parse_args()


def _say(text):
    print(time.strftime("%T"), text, flush=True)


def _isolating_values(name):
    """These keep the release from touching anything else in the cluster."""
    controller = {
        "replicaCount": 1,
        "terminationGracePeriodSeconds": 60,  # a namespace's deletion can take half of this
        "scope": {"enabled": True},
        "ingressClass": name,
        "ingressClassResource": {"name": name, "controllerValue": f"example.com/{name}"},
        "service": {"type": "ClusterIP"},
        # The API server would call the webhook for every Ingress in the cluster.
        "admissionWebhooks": {"enabled": False},
    }
    return {"fullnameOverride": name, "controller": controller}


@contextlib.contextmanager
def _stock_release(release, more_values):
    """Installs the chart in a new namespace for a block, and removes both however that ends."""
    terminal, name = release.terminal, release.name
    own_values = terminal.home / "isolation.json"
    own_values.write_text(json.dumps(_isolating_values(name)))
    files = [more_values.absolute(), own_values] if more_values else [own_values]
    with contextlib.ExitStack() as cleanup:
        terminal.kubectl("create", "namespace", name)
        cleanup.callback(terminal.kubectl, "delete", "namespace", name)
        cleanup.callback(release.helm, "uninstall", name, "--ignore-not-found")
        cleanup.callback(_say, "Removing the release and the namespace")
        try:
            release.install(*files)
            yield
        except Exception:
            _show_state(terminal, name)
            raise


def _show_state(terminal, namespace):
    logs = ["logs", "--all-containers", "--prefix", "--ignore-errors", "--tail=40"]
    selectors = ("app.kubernetes.io/component=controller", "colour")
    for command in (["get", "pods,events"], *([*logs, "-l", each] for each in selectors)):
        print(terminal.kubectl("-n", namespace, *command, check=False).stdout, flush=True)


def _roll_under_traffic(release, ingress_pod):
    """Stock would fail this: its nginx keeps the addresses of the old pods, which are gone."""
    terminal, name = release.terminal, release.name
    old = {pod.name for pod in app.await_pods(terminal, name, "blue")}
    with port_forward(terminal, ingress_pod) as (address, port):
        wait(lambda: ask(address, port) in old)
        with release.stuck_controller(), Traffic(address, [port]) as traffic:
            new = app.roll(terminal, name, "blue")
            failures = traffic.failures()
            assert not failures, f"requests have failed: {failures}"
            unused = {pod.name for pod in new} - {who for _, _, who in traffic.answers}
            assert not unused, f"these new pods got no request: {unused}"
            differences = release.document(ingress_pod, "diff")["differences"]
    only_ours = {
        peer.rpartition(":")[0].strip("[]") for d in differences for peer in d["only_ours"]
    }
    assert only_ours == {pod.address for pod in new}, f"the controller kept up: {differences}"


def _test(release, image):
    terminal, name = release.terminal, release.name
    (pod,) = release.await_rollout()
    stock_values = release.values()
    deployment = app.deployment(name, "blue", pod.images["controller"], replicas=2)
    terminal.create(deployment, app.service(name, "blue"), app.ingress(name, name))
    app.await_pods(terminal, name, "blue")

    for mode in ("shadow", "enforce"):
        _say(f"Adding endpointsync in {mode} mode, with the README's commands")
        recipes.add(release, image, mode)
        (pod,) = release.await_rollout()
        release.await_healthy(pod, mode)
        recipes.check(release)

    _say("Rolling a Deployment under traffic, while the controller cannot reload")
    _roll_under_traffic(release, pod)

    _say("Uninstalling endpointsync, with the install guide's commands")
    recipes.uninstall(release, image)
    (pod,) = release.await_rollout()
    assert release.values() == stock_values, release.values()
    assert image not in pod.images.values(), pod.images


def main():
    given = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    name = f"endpointsync-smoke-{secrets.token_hex(3)}"
    chart = str(Path(given.chart).absolute()) if Path(given.chart).exists() else given.chart
    with tempfile.TemporaryDirectory(prefix="smoke-") as home:
        terminal, server = terminal_for(given.kubeconfig, Path(home))
        release = Release(terminal, name, chart, given.chart_version, ingress_class=name)
        _say(f"Installing ingress-nginx as {name}, on {server}")
        with _stock_release(release, given.values):
            _test(release, given.image)
        kinds = "namespaces,ingressclasses,clusterroles,clusterrolebindings"
        names = terminal.kubectl("get", kinds, "-o", "name").stdout.split()
    if left := [each for each in names if name in each]:
        sys.exit(f"These are left behind: {left}")
    _say("Passed")


if __name__ == "__main__":
    main()
