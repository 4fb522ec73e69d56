"""Builds our Kustomize components on a base."""

import json
import os
import subprocess

import yaml

from tests.commands.values import MANIFESTS
from tests.lab import TOOLS

# As much of the static manifests as the components of the first release depended on.
SKELETON = """
{apiVersion: v1, kind: ConfigMap, metadata: {name: ingress-nginx-controller}, data: null}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ingress-nginx-controller}
spec:
  template:
    spec:
      containers:
        - name: controller
          image: controller
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
"""


def documents(command, text=None):
    output = subprocess.run(command, input=text, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    return list(filter(None, yaml.load_all(output.stdout, yaml.CSafeLoader)))


def kustomize(directory, base, variant="", **fields):
    (directory / "base.yaml").write_text(base)
    names = ["endpointsync", *variant.replace("values", "").split()]
    components = [os.path.relpath(MANIFESTS / "kustomize" / name, directory) for name in names]
    layout = {"resources": ["base.yaml"], "components": components, **fields}
    (directory / "kustomization.yaml").write_text(json.dumps(layout))
    return documents([TOOLS / "kubectl", "kustomize", directory])


def only(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found
