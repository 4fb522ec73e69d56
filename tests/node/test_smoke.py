"""The smoke test, run as a user would run it on a cluster of their own."""

import json
import subprocess
import sys

import pytest

from tests.lab import CHART, ROOT, UPSTREAM
from tests.node.release import stock_values

pytestmark = pytest.mark.skipif(not UPSTREAM, reason="needs the real controller and its chart")


def all_objects(node):
    """The name of everything in the cluster but its Events, which come and go by themselves."""
    kinds = node.kubectl("api-resources", "--verbs=list", "-o", "name").stdout.split()
    kinds = [kind for kind in kinds if not kind.startswith("events")]
    listed = json.loads(node.kubectl("get", ",".join(kinds), "-A", "-o", "json").stdout)["items"]
    return {(o["kind"], o["metadata"].get("namespace"), o["metadata"]["name"]) for o in listed}


def test_it_passes_and_leaves_nothing_behind(node, image, tmp_path):
    values = tmp_path / "values.json"
    values.write_text(json.dumps({"controller": stock_values()["controller"]}))
    before = all_objects(node)
    command = [sys.executable, "-m", "tests.smoke", f"--kubeconfig={node.cluster.kubeconfig}"]
    command += [f"--image={image}", f"--chart={CHART}", f"--values={values}"]
    assert subprocess.run(command, cwd=ROOT, env=node.environment).returncode == 0
    assert all_objects(node) - before == set()
