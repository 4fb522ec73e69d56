"""The recipes that install and uninstall, as written, with Helm and a real API server."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.commands.values import IMAGE
from tests.lab import CHART, ROOT, TOOLS
from tests.lab.cluster import path

# A chart that treats the values as ingress-nginx's does, and puts the result in one ConfigMap.
STAND_IN = {
    "Chart.yaml": "{apiVersion: v2, name: ingress-nginx, version: 4.0.0}",
    "values.yaml": "controller: {electionID: '', image: {tag: v1.15.1}, config: {}}",
    "templates/all.yaml": """
apiVersion: v1
kind: ConfigMap
metadata: {name: controller}
data:
  rest: {{ omit .Values.controller "config" | toYaml | quote }}
{{- range $name, $text := .Values.controller.config }}
  {{ $name }}: {{ toString $text | quote }}
{{- end }}
""",
}
UMBRELLA = {
    "Chart.yaml": """
{apiVersion: v2, name: platform, version: 1.0.0,
 dependencies: [{name: ingress-nginx, alias: edge, version: "*"}]}""",
    "values.yaml": """
edge:
  controller:
    config: {http-snippet: "gzip_vary on;"}
    extraVolumes: [{name: from-the-umbrella, emptyDir: {}}]
""",
}
# The image's entry point is the command, so the checkout can stand in for it.
PRELUDE = f'IMAGE={IMAGE}; docker() {{ shift 4; {sys.executable} -m endpointsync "$@"; }}\n'


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def recipe(page, word):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    block = next(each for each in blocks if word in each and "helm -n" in each)
    return block[block.index("helm -n") :].replace(
        "ingress-nginx/ingress-nginx --version YOUR_VERSION", "./chart"
    )


@pytest.mark.parametrize("umbrella", [False, True], ids=["no values", "aliased umbrella"])
def test_the_recipes_install_in_shadow_mode_and_then_leave_nothing(lab, tmp_path, umbrella):
    namespace = lab.cluster.namespace(f"recipe-{int(umbrella)}")
    chart = tmp_path / ("chart/charts/ingress-nginx" if umbrella else "chart")
    if CHART:
        shutil.copytree(CHART, chart, ignore=shutil.ignore_patterns("admission-webhooks"))
    else:
        write(chart, STAND_IN)
    write(tmp_path / "chart", UMBRELLA if umbrella else {})
    environ = os.environ | {
        "PATH": f"{TOOLS}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "KUBECONFIG": str(lab.cluster.kubeconfig),
    }

    def run(script):
        script = PRELUDE + script.replace("-n ingress-nginx", f"-n {namespace}")
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environ, check=True)

    def deployed():
        found = json.loads(lab.cluster.send(path("ConfigMap", namespace)).text)["items"]
        workloads = lab.cluster.send(path("Deployment", namespace, group="apps/v1"))
        pods = [each["spec"]["template"] for each in json.loads(workloads.text)["items"]]
        return json.dumps([each.get("data") for each in found] + pods)

    option = "--set edge.controller.config.max-worker-open-files=1048576" if umbrella else ""
    run(f"helm -n ingress-nginx install ingress-nginx ./chart {option}")
    before = deployed()
    run(recipe("README.md", "--mode shadow"))
    after = deployed()
    assert all(word in after for word in ("http*.conf", "endpointsync-install", "shadow"))
    for own in ("gzip_vary on;", "from-the-umbrella", '"1048576"'):
        assert (own in after) == umbrella
    run(recipe("docs/install.md", "--remove"))
    assert deployed() == before

    own = "helm -n ingress-nginx get values ingress-nginx -o yaml > own.yaml"
    upgrade = "helm -n ingress-nginx upgrade ingress-nginx ./chart --reset-values -f own.yaml"
    second_file = recipe("docs/install-cases.md", "endpointsync.yaml")
    run(f"{own}\n{second_file}{upgrade} -f endpointsync.yaml")
    assert deployed() == after
    run("helm -n ingress-nginx uninstall ingress-nginx")
