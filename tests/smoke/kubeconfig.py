"""Ties kubectl and helm to the one cluster that the user has named."""

import json
import os
import subprocess
import sys

from tests.smoke.terminal import Terminal

# Each variable that starts like this can override a kubeconfig, or stand in for one.
_OVERRIDES = ("KUBECONFIG", "KUBERNETES_", "HELM_KUBE", "HELM_NAMESPACE", "HELM_DRIVER")


def terminal_for(kubeconfig, home):
    """Returns a terminal for the file's current context, and the address of its API server.

    The terminal has a copy of that context, so a `kubectl config use-context` during the test
    cannot move it to another cluster. With no file or no server, kubectl would fall back on a
    cluster of its own choice, so both are refused.
    """
    if not kubeconfig.is_file():
        sys.exit(f"--kubeconfig: {kubeconfig} is not a file")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_OVERRIDES)}
    view = ["kubectl", f"--kubeconfig={kubeconfig}", "config", "view", "--minify", "--flatten"]
    done = subprocess.run([*view, "-o", "json"], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"--kubeconfig: {done.stderr.strip()}")
    clusters = json.loads(done.stdout)["clusters"]
    if not (server := clusters and clusters[0]["cluster"].get("server")):
        sys.exit(f"--kubeconfig: the current context of {kubeconfig} has no server")
    copy = home / "kubeconfig"
    copy.touch(0o600)
    copy.write_text(done.stdout)
    return Terminal(home, environment | {"KUBECONFIG": str(copy)}), server
