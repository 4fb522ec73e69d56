"""No public JSON field is renamed, dropped or added by accident. public_fields.txt lists them all.

One sidecar is brought into a state in which its answers have every optional part. The fields
inside a list or an object are only seen while that has content, so a new one needs a step here.
"""

import asyncio
import contextlib
import io
import json
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from endpointsync import cli
from endpointsync.api.routes import Routes
from endpointsync.api.wait import other_replicas
from endpointsync.cluster import own_pod
from endpointsync.cluster.api import ApiError
from endpointsync.commands import doctor
from endpointsync.commands.arguments import make_parser
from endpointsync.config.settings import Settings
from endpointsync.model.ejection import ConnectResult
from endpointsync.model.objects import Kind
from endpointsync.model.rules import ClassFlags
from endpointsync.observe.failures import Failed
from endpointsync.runtime.engine import Engine
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.support import logs, loopback
from endpointsync.tools import fleet
from endpointsync.tools.fleet.exec_all import Reply
from endpointsync.tools.fleet.kubectl import Kubectl
from endpointsync.tools.fleet.output import summarise, understands
from endpointsync.tools.fleet.replicas import Replica
from tests.lab.apps import (
    DRAINING,
    UNREADY,
    A,
    B,
    C,
    D,
    address,
    endpoint,
    ingress_body,
    slice_body,
)
from tests.unit import clock
from tests.unit.rig import WEB, Rig
from tests.unit.world import SLICE_PORTS, SPEC

FIELDS = Path(__file__).with_name("public_fields.txt")
OLDEST_FIELDS = set(FIELDS.with_name("fields_of_0.3.0.txt").read_text().split())
CANARY, OUR_ADDRESS, OTHER_REPLICA = "a-next-53", "198.18.9.1", "198.18.9.2"
WAIT = f"/wait?backend={WEB}&address=198.18.0.99&timeout=1&replicas=all"
REQUESTS = {
    "status": "/status",
    "diff": "/diff",
    "backends": "/backends",
    "explain": f"/explain?what={WEB}",
    "history": "/history",
    "report": "/report",
    "cluster-checks": "/cluster-checks",
    "wait": WAIT,
    "error": "/explain?what=nothing",
}
ROUTES_WITHOUT_JSON = {"/livez", "/healthz", "/metrics"}
# The keys of these objects are the names of backends, pods and the like. The list has * for them.
KEYED_BY_NAME = (
    ".bad_objects",
    ".planes",
    ".left_to_controller",
    ".last_list_kept",
    ".waiting_for",
    ".pods",
    ".slices[].left_out",
    ".forgotten_until",
    ".failures",
    ".disagreements",
    ".disagreements.*",
    ".replicas",
)


def fields(value, path):
    """The path of each field in a document, such as diff.differences[].backend."""
    if isinstance(value, list):
        children = [(item, f"{path}[]") for item in value]
    elif isinstance(value, dict):
        has_names = path.endswith(KEYED_BY_NAME)
        children = [(item, f"{path}.{'*' if has_names else key}") for key, item in value.items()]
    else:
        children = []
    own = set() if path.endswith(("[]", "*")) or "." not in path else {path}
    return own.union(*(fields(*child) for child in children))


def as_oldest_release(value, path):
    """The document without the fields that have been added since."""
    if isinstance(value, list):
        return [as_oldest_release(item, f"{path}[]") for item in value]
    if not isinstance(value, dict):
        return value
    if path.endswith(KEYED_BY_NAME):
        return {key: as_oldest_release(item, f"{path}.*") for key, item in value.items()}
    kept = (key for key in value if f"{path}.{key}" in OLDEST_FIELDS)
    return {key: as_oldest_release(value[key], f"{path}.{key}") for key in kept}


def write_service(rig, namespace, name, pods, ports=SLICE_PORTS):
    spec = SPEC | {"clusterIP": f"198.19.0.{len(rig.server.objects[Kind.SERVICE]) + 1}"}
    rig.server.write(
        Kind.SERVICE, {"metadata": {"namespace": namespace, "name": name}, "spec": spec}
    )
    rig.server.write(Kind.SLICE, slice_body(namespace, name, f"{name}-1", pods, ports))
    return spec


def prepare_cluster(rig):
    """Adds a canary to the rig's backend, and a Service for us and one more replica."""
    write_service(rig, "ingress", "ours", [OUR_ADDRESS, OTHER_REPLICA], [{"port": 10271}])
    spec = write_service(rig, "a", "next", [])
    rig.server.write(Kind.INGRESS, ingress_body("a", "next", "h", "next", 53, {"canary": "true"}))
    primary = {"name": WEB, "service": {"spec": SPEC}, "alternativeBackends": [CANARY]}
    primary["endpoints"] = [{"address": pod, "port": "1053"} for pod in (A, D)]
    rig.nginx.post([primary, {"name": CANARY, "service": {"spec": spec}, "noServer": True}])


def replace_pods(rig, *pods):
    named = {"targetRef": {"kind": "Pod", "name": "web-x", "uid": "x"}, "nodeName": "node"}
    listed = [*map(endpoint, pods), endpoint(A, DRAINING), endpoint(D, UNREADY)]
    listed[0] |= named
    rig.server.write(Kind.SLICE, slice_body("a", "web", "web-1", listed, SLICE_PORTS))


async def give_every_answer_content(rig, sidecar):
    """Pods change in both modes, one fails and is ejected, and an unloaded edit holds one back."""
    for mode, pods in (("shadow", [B]), ("enforce", [B, C])):
        sidecar.settings = sidecar.settings.model_copy(update={"mode": mode})
        sidecar.engine.configure(sidecar.settings)
        await asyncio.sleep(5)
        replace_pods(rig, *pods)
        await asyncio.sleep(1)
    rig.annotate({"whitelist-source-range": "192.0.2.0/24"})
    await asyncio.sleep(1)
    replace_pods(rig, B, C, address(1))
    await asyncio.sleep(1)
    sidecar.timeline.failures.add(WEB, [Failed(f"{B}:1053", "refused", 1, time.monotonic())], 0)
    sidecar.planes[0].snapshot.allow_ejections(True, time.monotonic())
    sidecar.planes[0].snapshot.eject(f"{B}:1053", ConnectResult.REFUSED, time.monotonic())
    await asyncio.sleep(5)


class Recording:
    """What the routes of one sidecar have answered."""

    def __init__(self, monkeypatch, directory):
        self.rig, self.answers = Rig(monkeypatch, directory), {}
        self._other_replica_status = 200
        monkeypatch.setattr(other_replicas, "_get", self._ask_other_replica)
        monkeypatch.setattr(own_pod, "discover", self._refuse)
        clock.run(self._record(Settings(lua_dir=directory, mode="shadow")))

    async def _ask_other_replica(self, _, parameters):
        return self._other_replica_status, json.dumps(parameters | {"error": "late"}).encode()

    async def _refuse(self, *_):
        raise ApiError("no permission", 403)

    async def _get(self, url):
        path, _, query = url.partition("?")
        request = SimpleNamespace(query=dict(parse_qsl(query)), remote="127.0.0.1")
        return json.loads((await self.handlers[path](request)).body)

    async def _record(self, settings):
        prepare_cluster(self.rig)
        pod = own_pod.Pod("ingress", "our-uid", (OUR_ADDRESS,))
        classes = ClassFlags(without_class=True)
        controller = own_pod.Controller(
            None, "", "", (1, 15, 1), None, "", pod=pod, classes=classes
        )
        sidecar = Sidecar(settings)
        sidecar.engine = Engine(self.rig.server, controller, settings, sidecar.timeline)
        routes = Routes(sidecar).application().router.routes()
        self.handlers = {route.resource.canonical: route.handler for route in routes}
        async with clock.running(sidecar.engine.run()):
            await give_every_answer_content(self.rig, sidecar)
            await sidecar.timeline.catch_up()
            for name, url in REQUESTS.items():
                self.answers[name] = await self._get(url)
            self._other_replica_status = 504
            self.answers["wait-unconfirmed"] = await self._get(WAIT)
            await asyncio.sleep(0.1)  # The task that serves /wait ends after its last caller.


def printed_by(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


@pytest.fixture
def recording(monkeypatch, tmp_path):
    return Recording(monkeypatch, tmp_path)


@pytest.fixture
def run_in_pod(recording, monkeypatch, tmp_path):
    """Runs a command beside the recorded sidecar, and returns what it prints."""

    async def exchange(_host, _port, request, _seconds):
        route = urlsplit(request.split()[1].decode()).path
        return 200, json.dumps(recording.answers[route.removeprefix("/")])

    def run(*words):
        monkeypatch.setattr("sys.argv", ["endpointsync", *words])
        return printed_by(cli.main)

    monkeypatch.setenv("ENDPOINTSYNC_LUA_DIR", str(tmp_path))
    monkeypatch.setattr(loopback, "exchange", exchange)
    monkeypatch.setattr(doctor, "Channel", lambda *_: recording.rig.nginx)
    monkeypatch.setattr(logs, "configure", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


def run_on_fleet(monkeypatch, words, answer):
    """Runs `fleet` on one replica that gives this answer, and returns the JSON."""
    pod = {"metadata": {"namespace": "ingress", "name": "one"}, "status": {"phase": "Running"}}
    pod["spec"] = {"containers": [{"name": "endpointsync"}]}

    def kubectl(_self, arguments, _seconds):
        output = json.dumps({"items": [pod]}) if arguments[0] == "get" else answer
        return subprocess.CompletedProcess(arguments, 0, output, "")

    monkeypatch.setattr(Kubectl, "run", kubectl)
    return json.loads(printed_by(fleet.main, [*words, "--json"]))


def commands_with_json():
    (commands,) = (each.choices for each in make_parser()._actions if each.dest == "command")
    names = [name for name, parser in commands.items() if "--json" in parser.format_usage()]
    return [[name, WEB] if name == "explain" else [name] for name in names]


def test_every_route_that_answers_with_json_is_recorded(recording):
    asked = {urlsplit(url).path for url in REQUESTS.values()}
    assert recording.handlers.keys() == asked | ROUTES_WITHOUT_JSON


def test_fleet_reads_a_replica_that_lacks_the_newer_fields(run_in_pod):
    for name, *words in commands_with_json():
        new = json.loads(run_in_pod(name, *words, "--json"))
        old = as_oldest_release(new, name)
        assert old != new or name not in ("status", "diff", "explain", "report")
        assert understands(name, old), name
        for answers in ((old, new), (new, old)):
            replies = [Reply(Replica("ns", f"pod{n}", "", ""), e) for n, e in enumerate(answers)]
            assert not summarise(name, replies)[0]["disagreements"], name


def test_the_public_fields_are_those_in_the_list(recording, run_in_pod, monkeypatch):
    documents = dict(recording.answers)
    outputs = [(words, run_in_pod(*words, "--json")) for words in commands_with_json()]
    for (name, *_), output in outputs:
        # A command prints the answer of its route. Only `doctor` makes a document of its own.
        assert json.loads(output) == documents.setdefault(name, json.loads(output))
    for words, output in [*outputs, (["pause"], "Paused."), (["resume"], "Resumed.")]:
        merged = run_on_fleet(monkeypatch, words, output)
        assert merged["replicas"] == {"one": documents.get(words[0], output)}
        documents[f"fleet-{words[0]}"] = merged | {"replicas": {}}

    found = set().union(*(fields(document, name) for name, document in documents.items()))
    listed = set(FIELDS.read_text().split())
    if os.environ.get("LAB_RECORD"):
        listed |= found
        FIELDS.write_text("".join(f"{path}\n" for path in sorted(listed)))
    assert not listed - found, "these fields are gone, and a user's script may read them"
    assert not found - listed, "these fields are new; LAB_RECORD=1 adds them to the list"
