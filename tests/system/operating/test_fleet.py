"""The kubectl plugin, against the real API server and real sidecars."""

import contextlib
import json

import pytest

from endpointsync.support.version import full
from tests.lab import ROOT
from tests.lab.apps import A, B
from tests.lab.process import until
from tests.lab.sidecar import NAMESPACE
from tests.lab.workstation import ALIASED, Workstation


@pytest.fixture
def operator(lab, tmp_path):
    return Workstation(lab.cluster, tmp_path)


@pytest.fixture
def app(lab):
    """By the flags in the replicas' pods, an Ingress without a class is not theirs."""
    app = lab.app("web", [A])
    app.patch("Ingress", {"spec": {"ingressClassName": "nginx"}})
    return app


@pytest.fixture
def replicas(lab, operator, app):
    """`one` has a native sidecar and `two` a plain one. Gives each one's nginx and sidecar."""
    with contextlib.ExitStack() as stack:
        pods = []
        for slot, (name, kind) in enumerate({"one": "native", "two": "plain"}.items()):
            ingress, sidecar = stack.enter_context(lab.pod(slot, real=False))
            sidecar.env |= {"POD_NAME": name, "POD_NAMESPACE": NAMESPACE}
            operator.add_pod(name, kind, labels=ALIASED | {"replica": name})
            sidecar.install()
            ingress.sync()
            sidecar.launch()
            operator.connect(name, sidecar)
            pods.append((ingress, sidecar))
        for _, sidecar in pods:
            until(lambda: sidecar.health() == "ok", sidecar.patience)  # noqa: B023
        yield pods


def test_it_shows_and_pauses_every_replica(operator, app, replicas):
    rows = [line.split() for line in operator.text("status").splitlines()[1:]]
    assert [(row[0], row[2], row[6]) for row in rows] == [
        ("one", "enforce", "ok"),
        ("two", "enforce", "ok"),
    ]
    assert operator.text("doctor").count("healthy in mode enforce") == 1

    app.set([B])
    for _, sidecar in replicas:
        sidecar.acknowledged(app.backend, B)
    diff = operator.text("diff")
    assert "on all 2 that answered" in diff and diff.count(f"- {A}:8080") == 1

    def served():
        return [ingress.served(app.host) for ingress, _ in replicas]

    assert "1 backend would fall back" in operator.text("pause", "--dry-run")
    operator.text("pause", "-l", "replica=two")
    assert served() == [{B}, {A}]
    status = operator.document("status", status=1)
    assert status["disagreements"] == {"paused": {"no": ["one"], "yes": ["two"]}}
    doctor = operator.text("doctor", status=1)
    assert "on: two" in doctor and "check sidecar\n    ok: one\n    failed: two" in doctor

    operator.text("pause")
    assert served() == [{A}, {A}]
    operator.text("resume")
    until(lambda: served() == [{B}, {B}])


def test_the_emergency_stop_in_the_install_guide_needs_only_kubectl(operator, app, replicas):
    app.set([B])
    for _, sidecar in replicas:
        sidecar.acknowledged(app.backend, B)
    operator.add_pod("broken")  # It is the first in the list, and must not end the loop.
    operator.answer_with("broken", "exit 1")
    section = (ROOT / "docs/install.md").read_text().partition("## Emergency stop")[2]
    script = section.partition("```sh\n")[2].partition("```")[0]
    done = operator.shell(script.replace("-n ingress-nginx", f"-n {NAMESPACE}"))
    assert done.stdout.count("Paused.") == 2, done.stdout + done.stderr
    assert "NOT PAUSED: broken" in done.stdout and done.stdout.count("NOT PAUSED") == 1
    assert [ingress.served(app.host) for ingress, _ in replicas] == [{A}, {A}]


def test_it_merges_the_history_of_replicas_whose_controllers_differ(operator, app, replicas):
    app.set([B])
    for _, sidecar in replicas:
        sidecar.acknowledged(app.backend, B)
    ingress, sidecar = replicas[0]
    ingress.sync()
    until(lambda: not sidecar.plane()["differing"])

    assert operator.document("explain", app.host, status=1)["disagreements"] == {
        f"{app.backend}: controller's list": {f"{B}:8080": ["one"], f"{A}:8080": ["two"]}
    }
    history = operator.text("history", "shop/web", "--since", "5m")
    assert history.count(f"- {A}:8080") == 1
    assert "one: controller caught up at" in history
    assert "two: controller has not caught up" in history
    report = operator.document("report")
    assert (report["changes"], report["unposted_changes"]) == (1, 1)
    assert report["lag"]["replica"] == "two"  # it is still behind, and has been for longer
    assert report["lag"]["worst_seconds"] == report["controller_behind_seconds"]
    assert " - " not in operator.text("report").partition("REPLICA")[2]


def test_it_names_the_replica_that_lacks_a_host_and_finds_failing_backends(lab, operator, replicas):
    new = lab.app("new", [])
    new.patch("Ingress", {"spec": {"ingressClassName": "nginx"}})
    (ingress, ahead), (_, behind) = replicas
    until(lambda: ahead.status()["unloaded_rule"] and behind.status()["unloaded_rule"])
    ingress.sync()
    until(lambda: ahead.explain(new.backend) and not ahead.status()["unloaded_rule"])
    one, two = operator.text("status").splitlines()[1:3]
    assert "agrees with us" in one and "may not have loaded ingress shop/new" in two
    _, row = operator.text("backends", "--failing", "--of", "shop").splitlines()
    assert row.split()[:2] == [new.backend, "one"] and "has no selector" in row


def test_it_names_each_replica_that_it_could_not_pause_and_pauses_the_rest(lab, operator):
    operator.add_pod("stock", sidecar=None, labels={})
    operator.add_pod("crashing", state={"waiting": {"reason": "CrashLoopBackOff"}})
    scripts = {
        "fine": "echo Paused.",
        "mute": "true",
        "broken": r"printf 'endpointsync: no \033[2J room\n' >&2; exit 1",
    }
    for name, script in scripts.items():
        operator.add_pod(name)
        operator.answer_with(name, script)
    for name, container in {"unscheduled": "endpointsync", "another-project": "manager"}.items():
        metadata = {"namespace": NAMESPACE, "name": name, "labels": ALIASED}
        spec = {"containers": [{"name": container, "image": "any"}]}
        lab.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})

    assert operator.text("pause", status=1).splitlines() == [
        "fine:",
        "  Paused.",
        "",
        "Failed on 5 of 6 replicas:",
        r"  broken: no \x1b[2J room",
        "  crashing: its sidecar is not running: CrashLoopBackOff",
        "  mute: its answer cannot be read",
        "  stock: lacks the sidecar",
        "  unscheduled: is not running: Pending",
    ]


def test_it_asks_all_replicas_at_once(operator, tmp_path):
    for name, other in (("one", "two"), ("two", "one")):
        operator.add_pod(name)
        meet = f"touch {name}.asked; until [ -e {other}.asked ]; do sleep 0.05; done"
        operator.answer_with(name, f"cd {tmp_path}; {meet}; echo Paused.")
    assert operator.text("pause") == "one, two:\n  Paused.\n"


def test_it_gives_up_on_a_replica_that_hangs(operator):
    operator.add_pod("hung")
    operator.answer_with("hung", "exec sleep 600")
    failures = operator.document("status", "--timeout", "0.5", status=1)["failures"]
    assert failures == {"hung": "did not answer within 0.5 s"}


def test_it_names_a_replica_of_another_version_and_still_pauses_it(operator):
    for name, version in (("other", "0.0.9"), ("same", full())):
        operator.add_pod(name)
        script = f"""
        case $1 in
          --version) echo {version} ;;
          pause) echo Paused. ;;
          status) echo '{{"planes": 1}}'; exit 1 ;;
          *) echo "endpointsync: no $1" >&2; exit 2 ;;
        esac
        """
        operator.answer_with(name, script)
    versions = f" (it runs version 0.0.9, and this `fleet` is {full()}; use the same)"
    for command, why in (("status", "its answer cannot be read"), ("history", "no history")):
        failures = operator.document(command, status=1)["failures"]
        assert failures == {"other": why + versions, "same": why}
    assert operator.text("pause") == "other, same:\n  Paused.\n"


def test_it_goes_where_the_flags_say_and_finding_no_pod_is_an_error(lab, operator, tmp_path):
    operator.add_pod("one")
    operator.answer_with("one", "echo Resumed.")
    config = json.loads(lab.cluster.kubeconfig.read_text())
    context = {"cluster": "lab", "user": "lab", "namespace": NAMESPACE}
    config["contexts"].append({"name": "edge", "context": context})
    (tmp_path / "other").write_text(json.dumps(config))

    done = operator.run("--kubeconfig", tmp_path / "other", "resume", "--context", "edge")
    assert (done.returncode, done.stdout) == (0, "one:\n  Resumed.\n"), done.stderr
    for flags, complaint in (
        ([], "no ingress-nginx controller pod is in the context's namespace"),
        (["-n", NAMESPACE, "-l", "a=b"], "no ingress-nginx controller pod with the labels a=b"),
        (["--context", "edge"], "cannot list the pods: "),
    ):
        done = operator.run("resume", *flags)
        assert (done.returncode, done.stdout) == (1, "") and complaint in done.stderr
