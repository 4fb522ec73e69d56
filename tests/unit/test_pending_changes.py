"""The table of pending changes, and which of the controller's posts end one."""

import json

import pytest

from endpointsync.model.changes import MOST_SIZE, Changes, Edit
from endpointsync.model.covers import Cover
from endpointsync.model.evidence import SyncTracker


class Scenario:
    def __init__(self):
        self.changes, self.syncs, self.now = Changes(), SyncTracker(), 100
        self.version, self.digests = 0, {}
        self.post("first")

    def edit(self, name, digest=None, paths=1):
        self.version, self.now = self.version + 1, self.now + 1
        before, self.digests[name] = self.digests.get(name, 0), digest or self.version + 1000
        cover = Cover(paths=[(f"{name}.test", f"/{each}", 2) for each in range(paths)])
        times = self.now, self.now - 1, self.now
        self.changes.add(Edit(name, cover, self.version, *times, before, self.digests[name]))

    def post(self, content, after=3, workers_follow=True):
        self.now += after
        if applied := self.syncs.observe(self.now, content):
            self.changes.apply(applied)
        if workers_follow:
            self.follow()

    def follow(self, loaded_at=1):
        self.changes.follow_workers(loaded_at, self.now + 0.01, self.now)

    @property
    def pending(self):
        return [each.edit.label for each in self.changes.pending]


@pytest.fixture
def scenario():
    return Scenario()


def test_time_alone_ends_no_change(scenario):
    scenario.edit("web")
    scenario.now += 86400
    scenario.follow(loaded_at=scenario.now)
    scenario.changes.expire(scenario.now)
    assert scenario.pending == ["web"]


def test_the_sync_that_may_have_been_under_way_proves_nothing_but_the_next_does(scenario):
    scenario.edit("web")
    scenario.post("under way")
    scenario.edit("cart")
    assert scenario.pending == ["web", "cart"]
    scenario.post("next")
    assert scenario.pending == ["cart"]


def test_a_sync_right_after_another_proves_nothing(scenario):
    scenario.edit("web")
    scenario.post("one")
    scenario.post("two", after=0.2)
    assert scenario.pending == ["web"]
    scenario.post("three")
    assert not scenario.pending


def test_syncs_that_are_all_close_together_end_a_change_too(scenario):
    scenario.edit("web")
    for number in range(30):
        scenario.post(number, after=0.1)
    assert not scenario.pending


def test_a_repeated_post_is_no_new_sync(scenario):
    scenario.post("repeated")
    scenario.edit("web")
    for _ in range(15):
        scenario.post("repeated", after=10)
    assert scenario.pending == ["web"]
    scenario.post("next")
    assert scenario.pending == ["web"]
    scenario.post("another")
    assert not scenario.pending


def test_a_change_is_pending_until_the_workers_have_it_and_stays_for_old_workers(scenario):
    scenario.edit("web")
    for content in ("one", "two"):
        scenario.post(content, workers_follow=False)
    assert scenario.pending == ["web"]
    scenario.follow()
    scenario.changes.expire(scenario.now - 1)
    assert not scenario.pending and "web" in scenario.changes.text
    scenario.changes.expire(scenario.now)
    assert "web" not in scenario.changes.text


def test_an_undone_change_is_pending_only_after_a_reload(scenario):
    scenario.edit("web", 1)
    scenario.post("one")
    scenario.post("two")
    scenario.edit("web", 2)
    scenario.edit("web", 1)
    assert not scenario.pending
    scenario.follow(loaded_at=scenario.now)
    assert scenario.pending == ["web", "web"]


def test_a_change_that_is_made_again_after_it_was_undone_stands(scenario):
    scenario.digests["web"] = 1
    for digest in (2, 1, 2):
        scenario.edit("web", digest)
    assert [each.edit.since for each in scenario.changes.pending] == [3]


@pytest.mark.parametrize("is_undone_first", [False, True])
def test_an_edit_that_a_sync_may_have_taken_without_a_reload_is_not_undone(
    scenario, is_undone_first
):
    # An Ingress is deleted and made again. One sync has both edits, so nginx keeps the Ingress.
    scenario.edit("web", 1)
    scenario.post("one")
    scenario.edit("web", 2)
    if is_undone_first:
        scenario.edit("web", 1)
    scenario.post("two")
    if not is_undone_first:
        scenario.edit("web", 1)
    assert [each.edit.since for each in scenario.changes.pending] == [2, 3]


def test_a_restart_of_the_controller_is_pending_until_its_first_sync_is_loaded(scenario):
    scenario.changes.note_restart(scenario.now)
    scenario.follow()
    scenario.post("of the new controller", after=0.1, workers_follow=False)
    assert scenario.pending == ["the controller's restart"]
    scenario.follow()
    assert not scenario.pending


def test_the_next_sidecar_inherits_the_table(scenario):
    scenario.digests["undone"] = 1
    for name, digest in (("web", None), ("undone", 2), ("undone", 1)):
        scenario.edit(name, digest)
    later = Changes()
    assert later.inherit(scenario.changes.text, known_at=scenario.now) == []
    assert later.text == scenario.changes.text


def test_an_edit_only_adds_a_line_unless_it_changes_an_earlier_one(scenario):
    changes = scenario.changes
    steps = [
        (lambda: scenario.edit("web", 1), 1),
        (lambda: scenario.edit("cart", 1), 1),
        (lambda: scenario.post("one"), 0),
        (lambda: scenario.edit("web", 2), 1),
        (lambda: scenario.edit("web", 1), None),  # undoes the last
        (lambda: scenario.post("two"), None),
        (lambda: changes.switch(False), None),
        (lambda: changes.expire(scenario.now), None),
    ]
    for step, count in steps:
        text, revision = changes.text, changes.revision
        step()
        added = changes.lines_added_since(revision)
        if count is None:
            assert added is None and not changes.text.startswith(text)
        else:
            assert added.count("\n") == count and text + added == changes.text


def test_behind_a_stuck_controller_the_table_is_bounded_and_covers_more(scenario):
    for number in range(MOST_SIZE + 1):
        scenario.edit(f"review-{number}")
    text, revision = scenario.changes.text, scenario.changes.revision
    for number in range(MOST_SIZE + 1, 86400 // 7, 20):
        scenario.edit(f"review-{number}")
    # So nothing is pushed.
    assert (scenario.changes.text, scenario.changes.revision) == (text, revision)
    last = json.loads(text.splitlines()[-1])
    assert (last["everything"], last["since"]) == (True, str(MOST_SIZE + 1))
    scenario.post("one")
    scenario.edit("after the first post")
    scenario.post("two")
    assert [each.edit.cover.everything for each in scenario.changes.pending] == [True]


def test_changes_that_are_in_effect_make_room_for_new_ones(scenario):
    for name in ("one", "two"):
        scenario.edit(name, paths=MOST_SIZE // 2)
    scenario.post("one")
    scenario.post("two")
    scenario.edit("web")
    assert scenario.pending == ["web"]
    merged = json.loads(scenario.changes.text.splitlines()[1])
    assert (merged["everything"], merged["since"]) == (True, "1") and merged["applied_at"]
