"""What happened, across restarts, and what an answer does not cover."""

import json
import signal
import time
from datetime import UTC, datetime

import pytest

from tests.lab.apps import A, B, C
from tests.lab.process import send, until


def causes(document):
    return [each["cause"] for each in document["gaps"]]


def now():
    return datetime.now(UTC).isoformat()


@pytest.mark.parametrize("what", ["child", "container"])
def test_history_sums_and_lag_outlive_a_restart(lab, ingress, sidecar, start, what):
    app = lab.app("web", [A, B])
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    for _ in range(10):
        ingress.get(app.host)
    until(lambda: sidecar.get("/report").json["estimated_requests_spared"] == 5)
    until(lambda: b'"spared":5' in (ingress.mount / "state/history").read_bytes())
    (change,) = sidecar.get("/history?what=shop/web").json["changes"]
    began = time.monotonic()
    if what == "child":
        victim = sidecar.child
        send(victim, signal.SIGKILL)
        until(lambda: sidecar.child != victim and sidecar.health() == "ok", 90)
    else:
        sidecar.stop()
        sidecar.start()
    since_the_kill = time.monotonic() - began
    assert sidecar.plane()["controller_behind_seconds"] > since_the_kill
    history, report = sidecar.get("/history?what=shop/web").json, sidecar.get("/report").json
    assert [(each["went"], each["awaited"]) for each in history["changes"]] == [
        (change["went"], True)
    ]
    assert (report["changes"], report["estimated_requests_spared"]) == (1, 5)
    assert report["lag"]["worst_seconds"] > since_the_kill
    assert causes(history) == causes(report) == ["not-started", "restarted"]
    assert "the sidecar restarted" in sidecar.command("history").stdout
    ingress.sync()
    until(lambda: sidecar.get("/history?what=shop/web").json["changes"][0]["caught_up"])


def test_a_damaged_file_is_dropped_with_a_log_line(lab, ingress, sidecar, start):
    lab.app("web", [A])
    (ingress.mount / "state").mkdir()
    (ingress.mount / "state/history").write_bytes(b"\xff\x00 half a file")
    start()
    assert "the saved history is dropped" in [each["message"] for each in sidecar.logs()]
    until(lambda: b"journal" in (ingress.mount / "state/history").read_bytes())


def test_an_answer_says_when_it_was_blind_or_paused(lab, ingress, sidecar, start, relay):
    app = lab.app("web", [A])
    start()
    with relay.outage():
        until(lambda: sidecar.health() != "ok")
        app.set([B])
        changed_at = now()
        ingress.sync()
    sidecar.acknowledged(app.backend, B)
    until(lambda: sidecar.health() == "ok")
    sidecar.command("pause")
    until(lambda: causes(sidecar.get("/report").json)[-1] == "paused")
    sidecar.command("resume")
    report = sidecar.get("/report").json
    assert list(dict.fromkeys(causes(report))) == ["not-started", "blind", "paused"]
    assert report["covered_seconds"] < report["seconds"] and not report["lag"]["samples"]
    (change,) = (e for e in sidecar.get("/history?what=shop/web").json["changes"] if e["came"])
    assert change["earliest"] < changed_at < change["time"]
    assert "seen while blind" in sidecar.command("history").stdout
    assert "Not covered: " in sidecar.command("report").stdout


def test_since_and_until_take_clock_times(lab, sidecar, start):
    app = lab.app("web", [A])
    start()
    times = []
    for pod in (B, C, A):
        times.append(now())
        app.set([pod])
        sidecar.acknowledged(app.backend, pod)

    def came(*flags):
        changes = json.loads(sidecar.command("history", "shop/web", "--json", *flags).stdout)[
            "changes"
        ]
        return [each["came"][0]["peer"].partition(":")[0] for each in changes]

    assert came("--since", times[1], "--until", times[2]) == [C]
    assert came("--until", times[1]) == [B]
    assert came("--since", times[0][11:16]) == [B, C, A]
    refused = sidecar.command("report", "--since", times[2], "--until", times[1])
    assert refused.returncode == 1 and "after until" in refused.stderr
