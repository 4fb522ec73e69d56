"""Periods, gaps, failed tries, and the file that keeps the history."""

import asyncio
import calendar
import logging
import math
import os
import time
from datetime import timedelta

import pytest

from endpointsync.api import diagnosis, period
from endpointsync.config.settings import Settings
from endpointsync.model.steps import BackendSummary, Step
from endpointsync.observe import failures, lag, ledger
from endpointsync.observe.failures import Failed, Failures
from endpointsync.observe.ledger import Sums
from endpointsync.observe.spans import Coverage, Gap, Spans
from endpointsync.runtime import history_file
from endpointsync.support import version
from tests.lab.apps import address
from tests.unit.clock import running
from tests.unit.rig import Rig

NOW = calendar.timegm((2026, 3, 5, 14, 10, 0))


@pytest.mark.parametrize(
    ("since", "until", "minutes_ago"),
    [
        ("", "", (15, 0)),
        ("1h30m", "", (90, 0)),
        (' "14:02" ', "", (8, 0)),
        ("9:10:00 utc", "14:00z", (300, 10)),
        ("23:10", "0:10", (900, 840)),
        ("14:00", "14:30", (10, 0)),
        ("", "14:00", (25, 10)),
        ("2d", "15:10", (2880, 1380)),
        ("2026-03-05T15:02:00+01:00", "2026-03-05 14:05:00.000", (8, 5)),
        ("2026-03-05t14:02:00z", "2030-01-01", (8, 0)),
    ],
)
def test_a_period_is_read_as_people_type_it(monkeypatch, since, until, minutes_ago):
    monkeypatch.setattr(time, "time", lambda: NOW)
    found, now = period.parse(since, until, timedelta(minutes=15)), time.monotonic()
    assert (round((now - found.start) / 60), round((now - found.end) / 60)) == minutes_ago
    assert found.is_open == (minutes_ago[1] == 0)


@pytest.mark.parametrize(
    ("since", "until"),
    [
        ("15", ""),
        ("25:00", ""),
        ("", "noon"),
        ("2026-13-01", ""),
        ("2030-01-01", ""),
        ("14:05", "14:02"),
    ],
)
def test_any_other_is_refused(monkeypatch, since, until):
    monkeypatch.setattr(time, "time", lambda: NOW)
    with pytest.raises(ValueError, match=r"must be a time such as|after until"):
        period.parse(since, until, timedelta(hours=1))


def test_gaps_are_joined_and_cut_to_the_period():
    spans = Spans()
    for at, coverage in ((10, Coverage(None)), (20, Coverage(Gap.BLIND, enforce=True))):
        spans.enter(coverage, at)
    spans.enter(Coverage(Gap.BLIND), 25)
    spans.enter(Coverage(None), 30)
    assert spans.gaps(5, 28, 0) == [(5, 10, Gap.NOT_STARTED), (20, 28, Gap.BLIND)]
    assert spans.gaps(12, 40, 15) == [(12, 15, Gap.FORGOTTEN), (20, 30, Gap.BLIND)]


def test_failed_tries_expire_and_are_bounded():
    known = Failures()
    for at in (0, 200, 700):
        known.add("web", [Failed("a:80", "reset", 2, at)], -math.inf)
        assert [each.tries for each in known.recent("web", at)] == [{200: 4}.get(at, 2)]
    assert not known.recent("web", 700 + failures.RECENT_SECONDS)
    for number in range(30):
        known.add(f"b{number}", [Failed(f"{n}:80", "5xx", 1, 800) for n in range(1000)], 0)
    kept = [len(known.recent(f"b{number}", 800)) for number in range(30)]
    assert sum(kept) <= failures.MOST_IN_ALL and kept[-1] == failures.MOST_EACH


@pytest.mark.parametrize(
    ("kinds", "pods", "answered_at", "sentence"),
    [
        (["5xx"] * 3, 3, 0, "all 3 pods answer with 5xx on 80: look"),
        (["5xx"] * 3, 3, 1.5, "3 of 3 pods answer with 5xx on 80 at times"),
        (["reset"] * 12, 500, 0, "all 12 pods that were tried end connections"),
        (["reset", "refused", "refused"], 3, 0, "all 3 pods fail, and 2 of them refuse"),
    ],
)
def test_a_backend_is_failing_only_while_nothing_answers(kinds, pods, answered_at, sentence):
    failed = [Failed(f"{n}:80", kind, 1, n + 1) for n, kind in enumerate(kinds)]
    found = diagnosis.why_failing(failed, {f"{n}:80" for n in range(pods)}, answered_at)
    assert found.sentence.startswith(sentence) and found.is_total == ("at times" not in sentence)


def move(timeline, service, number):
    before, after = (BackendSummary(f"{address(n)}:8080") for n in (number, number + 1))
    name, now = service.replace("/", "-"), time.monotonic()
    timeline.take("http", Step(name, service, now, before, after, number + 1, -1, False), True)


async def saved(settings, fill):
    timeline = history_file.load(settings)
    timeline.resume("http", "post 1")
    timeline.lag("http").catalog = "post 1"
    timeline.cover(Coverage(None, enforce=True), time.monotonic())
    await fill(timeline)
    async with running(history_file.keep(settings, timeline)):
        await asyncio.sleep(1)
    return settings.lua_dir / "state/history"


async def one_change(timeline):
    move(timeline, "a/web", 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"at":', b'"at":"x","_":')),
        lambda path: path.write_bytes(path.read_bytes().replace(version.full().encode(), b"9.9")),
        lambda path: os.truncate(path, history_file.MOST_BYTES + 1),
        lambda path: path.unlink() or os.mkfifo(path),
    ],
)
async def test_a_file_that_cannot_be_trusted_is_dropped(tmp_path, caplog, damage):
    caplog.set_level(logging.WARNING, "endpointsync")
    settings = Settings(lua_dir=tmp_path)
    path = await saved(settings, one_change)
    assert list(history_file.load(settings).history.journal.since(0)) and not caplog.records
    damage(path)
    assert not list(history_file.load(settings).history.journal.since(0))
    assert [each.message for each in caplog.records] == ["the saved history is dropped"]


async def test_a_lag_that_may_have_ended_unseen_counts_as_far_as_it_was_seen(tmp_path):
    async def fill(timeline):
        move(timeline, "a/web", 0)
        await asyncio.sleep(50)

    settings = Settings(lua_dir=tmp_path)
    await saved(settings, fill)
    timeline = history_file.load(settings)
    timeline.resume("http", "post 2")
    assert not timeline.lag("http").behind
    assert 50 < timeline.history.enforce.between(0, math.inf).services["a/web"].worst_lag < 52


async def test_the_fullest_history_fits_in_the_file(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "endpointsync")

    async def fill(timeline):
        for number in range(lag.MOST_IN_ALL + 2000):
            move(timeline, f"{'n' * 30}/{number % 1000:030}", number)
        sums = Sums(10**6, 10**6, 10**6, math.pi, math.pi, 10**4, *[100] * 4, *[10**6] * 3)
        times = [*range(-168 * 3600, -7200, 3600), *range(-7200, -120, 60), *range(-120, 0)]
        for each in (timeline.history.shadow, timeline.history.enforce):
            for at in times:
                for number in range(ledger.MOST_SERVICES + 1):
                    each.add(f"{'n' * 30}/{number:030}", sums, at)

    settings = Settings(lua_dir=tmp_path)
    assert (await saved(settings, fill)).stat().st_size < history_file.MOST_BYTES
    assert list(history_file.load(settings).history.journal.since(0))


async def test_an_error_of_the_watch_of_ingresses_ends_with_its_cause(monkeypatch, tmp_path):
    rig = Rig(monkeypatch, tmp_path)
    allow = rig.forbid()
    async with running(rig.engine.run()):
        await asyncio.sleep(2)
        assert "no permission" in rig.engine.rules.error
        allow()
        await asyncio.sleep(10)
        assert not rig.engine.rules.error
