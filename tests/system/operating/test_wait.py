"""/wait and its command, against real nginx. unit/test_wait.py has the deadlines and rare cases."""

import asyncio
import contextlib
import http.client
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from aiohttp import web as server

from endpointsync.api.wait import other_replicas
from endpointsync.config.local import Address
from tests.lab import CHART, ROOT, TOOLS, web
from tests.lab.apps import DRAINING, A, B, C, D, endpoint
from tests.lab.cluster import path
from tests.lab.kubelet import project
from tests.lab.process import until
from tests.lab.sidecar import NAMESPACE

FIRST, SECOND = "198.18.9.1", "198.18.9.2"  # the replicas' addresses
STRICT = "?dryRun=All&fieldValidation=Strict"


def manifest(name):
    return list(yaml.safe_load_all((ROOT / f"manifests/wait/{name}.yaml").read_text()))


def call(sidecar, caller, query=""):
    """As a pod with this address would."""
    connection = http.client.HTTPConnection(FIRST, sidecar.port, 60, (caller, 0))
    with contextlib.closing(connection):
        return web.exchange(connection, f"/wait?{query}")


def start_replica(lab, name, at, sidecar):
    """A ready Pod that the shipped Service selects."""
    (service,) = manifest("service")
    ports = [{"name": "endpointsync", "containerPort": sidecar.port}]
    spec = {
        "nodeName": "node",
        "containers": [{"name": "controller", "image": "c", "ports": ports}],
    }
    metadata = {"namespace": NAMESPACE, "name": name, "labels": service["spec"]["selector"]}
    lab.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
    status = {"phase": "Running", "podIP": at, "conditions": [{"type": "Ready", "status": "True"}]}
    lab.cluster.patch("Pod", NAMESPACE, f"{name}/status", {"status": status})
    sidecar.env |= {"POD_NAME": name, "POD_NAMESPACE": NAMESPACE}
    sidecar.install()
    sidecar.ingress.sync()
    sidecar.start(health_addr=f"{at}:{sidecar.port}")


def test_wait_returns_once_nginx_has_the_change(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start()
    late = sidecar.command("wait", app.backend, A, "out", "--timeout", "0.2")
    assert late.returncode == 1 and "is not out of" in late.stderr
    with ThreadPoolExecutor() as pool:
        target = f"/wait?backend={app.backend}&address={A}&state=out"
        hook = pool.submit(sidecar.get, target)
        with ingress.workers_frozen():
            app.set([B])
            assert sidecar.get(f"{target}&timeout=0.5").status == 504
        released = {"backend": app.backend, "address": A, "state": "out"}
        assert hook.result().json.items() >= released.items()
    assert ingress.served(app.host) == {B}
    assert sidecar.command("wait", app.backend, B, "IN").stdout == f"{B} is in {app.backend}\n"
    assert "did not have this address" in sidecar.command("wait", app.backend, D, "out").stdout
    typo = sidecar.command("wait", "shop-typo-80", A, "out", "--timeout", "0")
    assert typo.returncode == 1 and f"such as {app.backend}" in typo.stderr
    assert "must be an IP address" in sidecar.command("wait", app.backend, "pod", "in").stderr


def test_a_call_without_parameters_waits_until_the_caller_has_left_every_backend(
    lab, ingress, sidecar, start
):
    apps = [lab.app(name, [A, B]) for name in ("web", "admin")]
    direct = lab.app("direct", [C], {"service-upstream": "true"})
    start(health_addr=f":{sidecar.port}")
    with ThreadPoolExecutor() as pool:
        hook = pool.submit(call, sidecar, A)
        apps[0].set([endpoint(A, DRAINING), B])
        sidecar.acknowledged(apps[0].backend, B)
        early = call(sidecar, A, "timeout=0")
        assert early.status == 504 and "admin" not in early.text and not hook.done()
        apps[1].set([endpoint(A, DRAINING), B])
        assert hook.result().json == {
            "backend": None,
            "address": A,
            "state": "out",
            "known": True,
            "remaining_traffic": ["last-resort"],
        }
    assert [ingress.served(app.host) for app in apps] == [{B}, {B}]
    ingress.sync()
    until(lambda: call(sidecar, A).json["remaining_traffic"] == [])

    assert call(sidecar, D, "timeout=0").status == 404  # as from the kubelet, or through NAT
    assert sidecar.get("/wait").status == 400  # as through a mesh
    hidden = call(sidecar, C, "timeout=0")
    assert hidden.status == 504 and "service-upstream" in hidden.text
    assert direct.backend not in hidden.text
    assert "such as" not in call(sidecar, A, "backend=shop-wbe-80&timeout=0").text


def test_in_shadow_mode_the_wait_is_for_the_controller_and_off_ends_it(
    lab, ingress, sidecar, start, tmp_path
):
    app = lab.app("web", [A, B])
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow"})
    start(config_dir=tmp_path)
    with ThreadPoolExecutor() as pool:
        leaving, staying = (
            pool.submit(sidecar.get, f"/wait?address={p}&timeout=600") for p in (A, B)
        )
        app.set([endpoint(A, DRAINING), B])
        until(lambda: sidecar.metric("backends_differing") == 1)
        assert sidecar.get(f"/wait?address={A}&timeout=0").status == 504
        ingress.sync()
        assert leaving.result().json["remaining_traffic"] == []
        assert ingress.served(app.host) == {B}
        project(tmp_path, {"ENDPOINTSYNC_MODE": "off"})
        for answer in (staying.result(), sidecar.get(f"/wait?address={B}&timeout=600")):
            assert answer.status == 503 and "the mode is off" in answer.text


@pytest.mark.skipif(not shutil.which("curl"), reason="the hook needs curl")
def test_the_shipped_hook_waits_for_every_replica_of_the_shipped_service(lab):
    app = lab.app("web", [A, B])
    (service,) = manifest("service")
    service["metadata"]["namespace"] = NAMESPACE
    lab.cluster.create(service)
    lab.cluster.start_slice_controller()
    with lab.pod(0) as (near, first), lab.pod(1) as (far, second), ThreadPoolExecutor() as pool:
        start_replica(lab, "first", FIRST, first)
        start_replica(lab, "second", SECOND, second)
        until(lambda: call(first, B, "state=in&replicas=all").json.get("replicas") == 2)

        assert second.command("pause").returncode == 0
        app.set([endpoint(A, DRAINING), B])
        assert call(first, A).status == 200
        told = call(first, A, "replicas=all&timeout=0")
        assert (
            told.status == 504
            and "on 1 of 2 replicas: second has not" in told.text
            and SECOND not in told.text
        )
        assert A in far.served(app.host)

        hook = pool.submit(run_hook, first, A)
        assert second.command("resume").returncode == 0
        answer, sleeps = hook.result()
        assert (answer["replicas"], answer["remaining_traffic"]) == (2, ["last-resort"])
        assert sleeps == ["2"]
        assert first.command("wait", A, "out", "--replicas", "all").stdout.splitlines() == [
            f"{A} is out of every backend on all 2 replicas",
            "It may still get last-resort traffic.",
        ]
        assert near.served(app.host) == far.served(app.host) == {B}

        second.stop()
        local = first.get(f"/wait?address={A}&replicas=all&timeout=0")
        assert local.status == 504 and f"second does not answer ({SECOND}:" in local.text
        command = first.command("wait", A, "out", "--replicas", "all", "--timeout", "0")
        assert command.returncode == 1 and "second does not answer" in command.stderr
        assert run_hook(second, A) == (None, ["10", "2"])
        lab.cluster.delete("Pod", NAMESPACE, "second")
        assert call(first, A, "replicas=all").json["replicas"] == 1
        assert not [line for line in first.logs() + second.logs() if line["level"] == "error"]


def run_hook(sidecar, pod):
    """The example's command. Returns the answer that it prints, and how long it would sleep."""
    (container,) = manifest("example")[0]["spec"]["template"]["spec"]["containers"]
    *shell, script = container["lifecycle"]["preStop"]["exec"]["command"]
    url = f"http://{sidecar.env['ENDPOINTSYNC_HEALTH_ADDR']}/wait"
    output = subprocess.check_output(
        [*shell, f'sleep() {{ printf "\\n$1"; }}; {script}'],
        env={"PATH": os.environ["PATH"], "POD_IP": pod, "WAIT_URL": url},
        text=True,
        timeout=60,
    )
    answer, *sleeps = output.split("\n")
    return json.loads(answer or "null"), sleeps


def test_a_replicas_answer_is_cut_short_and_leads_nowhere_else(monkeypatch):
    targets = []

    async def redirect(request):
        targets.append(request.raw_path)
        return server.Response(status=302, headers={"Location": "/elsewhere"}, body=b"x" * 10**6)

    async def ask():
        loop = asyncio.get_running_loop()
        async with await loop.create_server(server.Server(redirect), "127.0.0.1", 0) as listener:
            replica = Address(*listener.sockets[0].getsockname())
            monkeypatch.setenv("http_proxy", f"http://{replica}")  # it would see a whole URL
            return await other_replicas._get(replica, {"backend": "a&b=c"})

    status, body = asyncio.run(ask())
    assert (status, len(body), targets) == (302, 16 * 1024, ["/wait?backend=a%26b%3Dc"])


def test_the_manifests_are_accepted_and_fit_together(lab):
    (service,), (policy,), example = map(manifest, ("service", "networkpolicy", "example"))
    for each in (service, policy, *example):
        lab.cluster.create(each | {"metadata": each["metadata"] | {"namespace": "shop"}}, STRICT)
    template = example[0]["spec"]["template"]
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    lab.cluster.patch(
        "Namespace", None, lab.cluster.namespace("strict"), {"metadata": {"labels": labels}}
    )
    pod = {"metadata": {"name": "pod"}, "spec": template["spec"]}
    assert lab.cluster.send(path("Pod", "strict") + STRICT, pod).status == 201

    values = yaml.safe_load((ROOT / "manifests/helm/metrics.yaml").read_text())
    (opened,) = values["controller"]["extraInitContainers"][1]["ports"]
    (port,), (rule,) = service["spec"]["ports"], policy["spec"]["ingress"]
    assert port["targetPort"] == opened["name"]
    assert rule["ports"][0]["port"] == opened["containerPort"]
    replicas, callers = (each["podSelector"]["matchLabels"] for each in rule["from"])
    assert replicas == policy["spec"]["podSelector"]["matchLabels"] == service["spec"]["selector"]
    assert callers.items() <= template["metadata"]["labels"].items()
    url = f"http://{service['metadata']['name']}.ingress-nginx:{port['port']}/wait"
    assert {"name": "WAIT_URL", "value": url} in template["spec"]["containers"][0]["env"]


@pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")
def test_the_service_selects_the_charts_pods():
    text = subprocess.check_output([TOOLS / "helm", "template", "ingress-nginx", CHART], text=True)
    (deployment,) = [
        each for each in yaml.safe_load_all(text) if each and each["kind"] == "Deployment"
    ]
    assert (
        deployment["spec"]["selector"]["matchLabels"] == manifest("service")[0]["spec"]["selector"]
    )
