"""Helm values for the tests, and the command that merges ours into them."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import yaml

from endpointsync import cli
from release.version import RELEASE
from tests.lab import ROOT

MANIFESTS = ROOT / "manifests"
STORED = ROOT / "tests/commands/stored"  # before.yaml, and what each release made of it
LISTS_WARNING = "Helm does not merge lists, and ours are now in"
IMAGE = f"endpointsync:{RELEASE}"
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
FLUX = """\
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: edge
spec:
  chart:
    spec:
      chart: ingress-nginx
      sourceRef: {kind: HelmRepository, name: upstream}
      version: 4.15.1
"""
ARGO = """\
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: edge
spec:
  source:
    chart: ingress-nginx
"""


def helm_values(values, *arguments):
    """Runs the command in this process, with the values on standard input."""
    content = values.encode() if isinstance(values, str) else values
    output, errors = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["endpointsync", "helm-values", "-", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(content))),
        mock.patch("logging.basicConfig"),  # or later tests would log to our standard error
        redirect_stdout(output),
        redirect_stderr(errors),
    ):
        status = cli.main()
    return CompletedProcess(arguments, status, output.buffer.getvalue().decode(), errors.getvalue())


def other_warnings(result):
    """Those beside the one that every first installation gets."""
    return [line for line in result.stderr.splitlines() if LISTS_WARNING not in line]


def merged(values, *arguments):
    result = helm_values(values, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def installed(values, *arguments):
    return merged(values, "--image", IMAGE, *arguments)


def refusal(values, *arguments):
    result = helm_values(values, "--image", IMAGE, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def containers(values):
    """Our two, from the chart's values as data or text."""
    controller = (yaml.safe_load(values) if isinstance(values, str) else values)["controller"]
    found = controller["extraInitContainers"] + (controller.get("extraContainers") or [])
    by_name = {each["name"]: each for each in found}
    return by_name["endpointsync-install"], by_name["endpointsync"]


def only_adds_lines(before, after):
    remaining = iter(after.splitlines(keepends=True))
    return all(line in remaining for line in before.splitlines(keepends=True))
