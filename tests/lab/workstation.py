"""An operator's machine: the kubectl plugin, and a kubectl whose `exec` reaches the lab's sidecars.

No kubelet runs in the lab, so that one verb is ours. All else goes to the real kubectl.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.lab import ROOT, TOOLS
from tests.lab.sidecar import NAMESPACE

ALIASED = {"app.kubernetes.io/name": "edge", "app.kubernetes.io/component": "controller"}
_KUBECTL = """#!/bin/bash
[ "$1" = exec ] || exec %(real)s "$@"
shift
flags=()
while [ "$1" != -- ]; do
  case $1 in
    -c) container=$2; shift ;;
    -*) flags+=("$1" "$2"); shift ;;
    *) pod=$1 ;;
  esac
  shift
done
# The flags must lead to the pod, as they must for a real exec.
%(real)s get pod "$pod" "${flags[@]}" -o name >/dev/null || exit
[ "$container $2" = "endpointsync endpointsync" ] || exit 126
exec %(directory)s/"$pod" "${@:3}"
"""


def _write_program(file, text):
    file.write_text(text)
    file.chmod(0o755)


class Workstation:
    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory
        script = _KUBECTL % {"real": TOOLS / "kubectl", "directory": directory}
        _write_program(directory / "kubectl", script)

    def add_pod(self, name, sidecar="native", state=None, labels=ALIASED, image="endpointsync:1"):
        """A controller's pod as the kubelet would report it. `sidecar` may be plain or None."""
        controller = {"name": "proxy", "image": "proxy", "args": ["/nginx-ingress-controller"]}
        ours = {"name": "endpointsync", "image": image}
        reported = [ours | {"state": state or {"running": {}}}]
        spec, status = {"containers": [controller]}, {"phase": "Running"}
        if sidecar == "native":
            spec["initContainers"] = [ours | {"restartPolicy": "Always"}]
            status["initContainerStatuses"] = reported
        elif sidecar == "plain":
            spec["containers"].append(ours)
            status["containerStatuses"] = reported
        metadata = {"namespace": NAMESPACE, "name": name, "labels": labels}
        self.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
        self.cluster.patch("Pod", NAMESPACE, f"{name}/status", {"status": status})

    def answer_with(self, name, script):
        """What `endpointsync` is in that pod."""
        _write_program(self.directory / name, f"#!/bin/bash\n{script}\n")

    def connect(self, name, sidecar):
        variables = [f"{key}={value}" for key, value in sidecar.env.items()]
        command = shlex.join(["/usr/bin/env", *variables, *sidecar.program])
        self.answer_with(name, f'cd {sidecar.directory} && exec {command} "$@"')

    def run(self, *arguments):
        """`kubectl endpointsync ...`, with none of the sidecar's variables."""
        environment = {
            "PATH": f"{self.directory}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.directory),
            "PYTHONPATH": str(ROOT),
            "KUBECONFIG": str(self.cluster.kubeconfig),
        }
        return subprocess.run(
            ["kubectl", "endpointsync", *arguments],
            executable=self.directory / "kubectl",
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def shell(self, script):
        """Runs it on a machine that has kubectl and no other program, not even the plugin."""
        programs = self.directory / "only-kubectl"
        programs.mkdir()
        (programs / "kubectl").symlink_to(self.directory / "kubectl")
        environment = {"PATH": str(programs), "HOME": str(self.directory)}
        environment["KUBECONFIG"] = str(self.cluster.kubeconfig)
        return subprocess.run(
            ["/bin/sh", "-c", script], env=environment, capture_output=True, text=True, timeout=120
        )

    def text(self, *arguments, status=0):
        done = self.run(*arguments, "-n", NAMESPACE)
        assert (done.returncode, done.stderr) == (status, ""), done.stdout + done.stderr
        return done.stdout

    def document(self, *arguments, status=0):
        return json.loads(self.text(*arguments, "--json", status=status))
