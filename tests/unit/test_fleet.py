"""How `fleet` merges answers, and what it refuses."""

import asyncio
from datetime import UTC, datetime

import pytest

from endpointsync.api.wait import query as wait_query
from endpointsync.commands.arguments import make_parser
from endpointsync.support import version
from endpointsync.tools import fleet
from endpointsync.tools.fleet.exec_all import Reply
from endpointsync.tools.fleet.output import summarise, understands
from endpointsync.tools.fleet.replicas import Replica
from tests.lab.apps import B
from tests.unit.console import ALLOW
from tests.unit.rig import WEB

COMMANDS = [
    "status",
    "doctor",
    "diff",
    "backends",
    "explain",
    "history",
    "report",
    "pause",
    "resume",
]
RULES_FIRST_OFF = {"name": "ENDPOINTSYNC_RULES_FIRST", "value": "false", "source": "pod spec"}


def merged(command, **answers):
    replies = [Reply(Replica("ns", name, "image", ""), each) for name, each in answers.items()]
    document, lines = summarise(command, replies)
    return document, "\n".join(lines)


def clock(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def history(*times, lag=3, peer="10.0.0.1:80"):
    went = [{"peer": peer, "pod": "web-1", "node": "node", "reason": "not ready"}]
    change = {"backend": "shop-web-80", "came": [], "went": went, "unnamed": 0, "ready": 1}
    change |= {"empty_seconds": None, "note": "", "awaited": False, "lag_seconds": lag}
    change["earliest"] = None
    changes = [change | {"time": clock(at), "caught_up": clock(at + lag)} for at in times]
    rest = {"since": clock(0), "problem": "", "left_out": 0, "forgotten_until": {}}
    return rest | {"changes": changes, "until": None, "gaps": [], "shorter_gaps": 0}


def report(changes=30, lag=5, sent=100, failed=10, mode="shadow", cold=0):
    """As release 0.3.0 gives it."""
    requests = {"requests_to_removed_pods": sent, "failed_on_removed_pods": failed}
    requests |= {"estimated_requests_spared": None, "failed_on_other_pods": failed and 0}
    requests |= {"changes": changes, "cold_pods": cold, "waits": 0}
    figures = {f"{name}_seconds": lag for name in ("median", "p99", "worst")}
    service = {"service": "shop/web", "changes": changes, "worst_lag_seconds": lag}
    part = requests | {"services": [service | requests]}
    idle = {name: 0 if name in ("changes", "cold_pods", "waits") else None for name in requests}
    return {
        "version": "1",
        "mode": mode,
        "problem": "",
        "since": clock(0),
        "until": clock(60),
        "seconds": 60,
        "shadow_seconds": 60,
        "enforce_seconds": 0,
        "covered_seconds": 60,
        "gaps": [],
        "shorter_gaps": 0,
        "unposted_changes": 0,
        "controller_behind_seconds": 0,
        **part,
        "lag": {"samples": changes, **figures},
        "shadow": part | {"cold_pod_names": [], "waiting_services": []},
        "enforce": idle | {"services": []},
    }


def status(ejected=(), **fields):
    plane = {"backends": {"held": 1, "observed": 0, "controller": 0}, "differing": 0, "error": ""}
    plane |= {"comparable": True, "controller_behind_on": 0}
    ejection = {"backends": ["shop-web-80"], "in_effect": True, "meaning": "it refuses"}
    plane["ejected"] = [ejection | {"peer": peer} for peer in ejected]
    health = {"healthy": True, "problem": "", "setting_problems": [], "paused": False}
    health |= {"ignored_variables": [], "idle_namespaces": [], "eject": False}
    health |= {"settings": [], "unloaded_rule": None}
    return {"version": "1", "mode": "enforce", "planes": {"http": plane}, **health, **fields}


def seen_by(document):
    return [list(change["replicas"]) for change in document["changes"]]


def test_a_change_is_one_row_with_each_catch_up_only_where_they_differ():
    document, text = merged("history", a=history(10), b=history(10.2, lag=3.5))
    assert seen_by(document) == [["a", "b"]]
    assert text.count("caught up") == 1 and "after 3.5 s" in text
    _, text = merged("history", a=history(10), b=history(10.2, lag=9))
    assert "a: controller caught up at 00:00:13" in text
    assert "b: controller caught up at 00:00:19" in text


def test_each_flap_of_a_pod_is_paired_with_the_nearest():
    document, text = merged("history", a=history(12, 14), b=history(10.1, 12.1, 14.1))
    assert seen_by(document) == [["b"], ["a", "b"], ["a", "b"]]
    assert text.count("seen only by b") == 1


@pytest.mark.parametrize("other", [history(70), history(10, peer="10.0.0.2:80")])
def test_another_time_or_another_pod_is_another_change(other):
    assert seen_by(merged("history", a=history(10), b=other)[0]) == [["a"], ["b"]]


def test_requests_add_up_and_changes_and_lags_are_the_worst_replicas():
    document, _ = merged("report", a=report(), b=report(changes=28, lag=9, sent=50, failed=5))
    for each in (document, *document["services"]):
        assert each["changes"] == 30
        assert (each["requests_to_removed_pods"], each["failed_on_removed_pods"]) == (150, 15)
        assert each["estimated_requests_spared"] is None
    assert document["lag"] == report(changes=28, lag=9)["lag"] | {"replica": "b"}
    assert document["ok"]


def test_the_verdict_is_the_one_that_each_replica_would_reach():
    each = report(failed=2, cold=5)
    assert merged("report", a=each)[0]["verdict"].startswith("Not yet.")
    assert merged("report", **dict.fromkeys("abcdefghij", each))[0]["verdict"].startswith("Not yet")


def test_the_forecast_is_summed_and_is_unknown_while_an_older_replica_gives_none():
    new = report()
    new["shadow"] |= {"failed_while_held_back": 3, "failed_while_empty": 1}
    new["shadow"] |= {"deploys": 4, "deploys_held_back": 1}
    verdict = merged("report", a=new, b=new)[0]["verdict"]
    assert "prevented about 12 of them. About 8 would remain: 6 while" in verdict
    assert "(1 of 4 deploys)" in verdict
    verdict = merged("report", a=new, b=report())[0]["verdict"]
    assert "20 requests failed" in verdict and "older version cannot say" in verdict


async def test_any_fact_in_explain_is_compared_and_times_are_not(console):
    async with console.running():
        await console.after(console.annotate, ALLOW)
        await console.after(console.move, B)
        one = await console.get("explain", what=WEB)
        await asyncio.sleep(5)
        two = await console.get("explain", what=WEB)
    document, text = merged("explain", a=one, b=two)
    assert one != two and document["ok"] and "On all 2 that answered" in text
    other_change = {"withheld": one["withheld"] | {"change": "ingress a/other"}}
    for fields in ({"a_new_fact": 2}, {"diagnosis": "it fails"}, other_change):
        document, text = merged("explain", a=one | {"a_new_fact": 1}, b=two | fields, c=two)
        assert list(document["disagreements"]) == [
            f"{WEB}: {name.replace('_', ' ')}" for name in fields
        ]
        assert "On all" not in text


async def test_diff_shows_on_which_replicas_pods_are_withheld(console):
    async with console.running():
        await console.after(console.annotate, ALLOW)
        await console.after(console.move, B)
        held = await console.get("diff")
    free = held | {"differences": [held["differences"][0] | {"withheld": None}]}
    document, text = merged("diff", a=held, b=free)
    assert list(document["disagreements"]) == [f"withheld in {WEB}"]
    assert text.count(f"  withheld: {B}:1053") == 1 and "on all" not in text


def test_what_no_replica_has_counted_is_not_zero():
    idle = report(sent=None, failed=None, mode="off")
    assert merged("report", a=idle, b=idle)[0]["requests_to_removed_pods"] is None
    document, _ = merged("report", a=idle, b=report())
    assert document["requests_to_removed_pods"] == 100 and not document["ok"]


@pytest.mark.parametrize(
    ("other", "topic"),
    [
        (status(mode="shadow"), "mode"),
        (status(version="2"), "version"),
        (status(eject=True), "ejection"),
        (
            status(unloaded_rule={"object": "ingress shop/new", "age_seconds": 42}),
            "oldest edit since the last reload",
        ),
        (status(settings=[RULES_FIRST_OFF]), "ENDPOINTSYNC_RULES_FIRST"),
        (status(ejected=["10.0.0.1:80"]), "ejection of 10.0.0.1:80"),
    ],
)
def test_healthy_replicas_that_disagree_are_not_ok(other, topic):
    document, text = merged("status", a=status(), b=other)
    assert list(document["disagreements"]) == [topic] and not document["ok"]
    assert f"The replicas disagree:\n  {topic}\n" in text


def test_two_images_of_one_version_disagree():
    replies = [Reply(Replica("ns", name, f"image:{name}", ""), status()) for name in "ab"]
    assert list(summarise("status", replies)[0]["disagreements"]) == ["image"]


def test_a_check_that_passes_does_not_hide_a_failed_one_of_the_same_name():
    fine = {"name": "permissions", "result": "ok", "detail": "may list slices", "fix": ""}
    failed = fine | {"result": "failed", "detail": "may not list services", "fix": "allow it"}
    a, b = {"ok": False, "checks": [failed, fine]}, {"ok": True, "checks": [fine]}
    document, text = merged("doctor", a=a, b=b)
    assert "may not list services" in text and text.count("may list slices") == 1
    assert document["disagreements"] == {"check permissions": {"failed": ["a"], "ok": ["b"]}}


def test_a_replica_that_cannot_compare_is_not_said_to_agree():
    stale = {"problem": "stale", "differences": [], "complete": False, "compared": 0}
    _, text = merged("diff", a=stale, b=stale | {"problem": "", "complete": True, "compared": 1})
    assert "is not known on a." in text and "No list differs from the controller's on b." in text


@pytest.mark.parametrize("answer", [{}, [], None, 7])
def test_an_answer_of_another_shape_is_not_understood(answer):
    assert understands("status", status()) and not understands("status", answer)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        fleet.main([command, "--help"])
    assert f"example:\n  endpointsync fleet {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "argv",
    [
        [],
        ["explain"],
        ["pause", "--context", ""],
        ["status", "--timeout", "nan"],
        ["status", "--timeout", "2h"],
    ],
)
def test_bad_arguments_are_refused(argv, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        fleet.main(argv)


@pytest.mark.parametrize(("text", "seconds"), [("30", 30), ("30s", 30), ("1m30s", 90), (".5", 0.5)])
def test_a_timeout_is_a_number_or_a_duration_here_and_for_wait(text, seconds):
    assert fleet.arguments.parse(["status", "--timeout", text], "fleet").timeout == seconds
    assert (
        make_parser().parse_args(["wait", "192.0.2.7", "out", "--timeout", text]).timeout == seconds
    )
    assert wait_query.parse({"address": "192.0.2.7", "timeout": text}, "").seconds == seconds


@pytest.mark.parametrize(
    ("in_fleet", "in_pod"),
    [
        ("-n ingress status --timeout 5", "status --json"),
        (
            "backends web -n ingress --of shop --state HELD --empty --failing --differing",
            "backends web -n shop --state held --empty --failing --differing --json",
        ),
        ("explain shop/web", "explain shop/web --json"),
        ("history --since 2h --until=1h", "history --since 2h --until 1h --json"),
        ("pause --dry-run --json", "pause --dry-run"),
    ],
)
def test_a_replica_gets_the_commands_arguments_and_none_of_fleets_own(in_fleet, in_pod):
    words = fleet.arguments.for_replica(fleet.arguments.parse(in_fleet.split(), "fleet"))
    assert make_parser().parse_args(words) == make_parser().parse_args(in_pod.split())


def test_the_plugin_tells_its_version(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["kubectl-endpointsync", "--version"])
    with pytest.raises(SystemExit, match="0"):
        fleet.plugin()
    assert capsys.readouterr().out == f"{version.full()}\n"


def test_a_missing_kubectl_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert fleet.main(["status"]) == 1
    assert "kubectl cannot be run" in capsys.readouterr().err
