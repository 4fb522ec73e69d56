"""Helm values for the tests, and the command that merges ours into them."""

import tomllib

from tests.commands.invoke import run
from tests.lab import ROOT

MANIFESTS = ROOT / "manifests"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
IMAGE = f"endpointsync:{VERSION}"
VARIANTS = {
    "values": ("{}", []),
    "plain-sidecar": ("{}", ["--sidecar", "plain"]),
    "stream": ("{}", ["--stream"]),
    "metrics": ("{}", ["--metrics"]),
    "chroot": ("controller: {image: {chroot: true}}", []),
    "host-network": ("controller: {hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}", []),
}
OWN_VALUES = """
tcp: {5432: "shop/db:5432"}
controller:
  podAnnotations: &notes {short: "y", window: 22:22, large: "1e3", mode: 0755, day: 2020-01-01}
  podLabels: {team: edge}
  config:
    http-snippet: |
      map $a $b { default 1; } # mine
  extraVolumes: [{name: mine, emptyDir: {}}]
  extraVolumeMounts: [{name: mine, mountPath: /mine}]
  extraInitContainers: [{name: mine, image: mine}]
"""


def helm_values(values, *arguments):
    return run("helm-values", "-", *arguments, text=values)


def merged(values, *arguments):
    result = helm_values(values, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout
