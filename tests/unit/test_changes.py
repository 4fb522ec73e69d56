"""The table of pending changes, and which of the controller's posts end one."""

import json

import pytest

from endpointsync.model.changes import MOST_SIZE, Changes, Edit
from endpointsync.model.covers import Cover
from endpointsync.model.evidence import Evidence


class Story:
    def __init__(self):
        self.changes, self.evidence, self.now = Changes(), Evidence(), 100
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
        if proof := self.evidence.observe(self.now, content):
            self.changes.apply(proof)
        if workers_follow:
            self.follow()

    def follow(self, loaded_at=1):
        self.changes.follow_workers(loaded_at, self.now + 0.01, self.now)

    @property
    def pending(self):
        return [each.edit.label for each in self.changes.pending]


@pytest.fixture
def story():
    return Story()


def test_time_alone_ends_no_change(story):
    story.edit("web")
    story.now += 86400
    story.follow(loaded_at=story.now)
    story.changes.expire(story.now)
    assert story.pending == ["web"]


def test_the_sync_that_may_have_been_under_way_proves_nothing_but_the_next_does(story):
    story.edit("web")
    story.post("under way")
    story.edit("cart")
    assert story.pending == ["web", "cart"]
    story.post("next")
    assert story.pending == ["cart"]


def test_a_sync_right_after_another_proves_nothing(story):
    story.edit("web")
    story.post("one")
    story.post("two", after=0.2)
    assert story.pending == ["web"]
    story.post("three")
    assert not story.pending


def test_syncs_that_are_all_close_together_end_a_change_too(story):
    story.edit("web")
    for number in range(30):
        story.post(number, after=0.1)
    assert not story.pending


def test_a_repeated_post_is_no_new_sync(story):
    story.post("repeated")
    story.edit("web")
    for _ in range(15):
        story.post("repeated", after=10)
    assert story.pending == ["web"]
    story.post("next")
    assert story.pending == ["web"]
    story.post("another")
    assert not story.pending


def test_a_change_is_pending_until_the_workers_have_it_and_stays_for_old_workers(story):
    story.edit("web")
    for content in ("one", "two"):
        story.post(content, workers_follow=False)
    assert story.pending == ["web"]
    story.follow()
    story.changes.expire(story.now - 1)
    assert not story.pending and "web" in story.changes.text
    story.changes.expire(story.now)
    assert "web" not in story.changes.text


def test_an_undone_change_is_pending_only_after_a_reload(story):
    story.edit("web", 1)
    story.post("one")
    story.post("two")
    story.edit("web", 2)
    story.edit("web", 1)
    assert not story.pending
    story.follow(loaded_at=story.now)
    assert story.pending == ["web", "web"]


def test_a_change_that_is_made_again_after_it_was_undone_stands(story):
    story.digests["web"] = 1
    for digest in (2, 1, 2):
        story.edit("web", digest)
    assert [each.edit.since for each in story.changes.pending] == [3]


@pytest.mark.parametrize("is_undone_first", [False, True])
def test_an_edit_that_a_sync_may_have_taken_without_a_reload_is_not_undone(story, is_undone_first):
    # An Ingress is deleted and made again. One sync has both edits, so nginx keeps the Ingress.
    story.edit("web", 1)
    story.post("one")
    story.edit("web", 2)
    if is_undone_first:
        story.edit("web", 1)
    story.post("two")
    if not is_undone_first:
        story.edit("web", 1)
    assert [each.edit.since for each in story.changes.pending] == [2, 3]


def test_a_restart_of_the_controller_is_pending_until_its_first_sync_is_loaded(story):
    story.changes.note_restart(story.now)
    story.follow()
    story.post("of the new controller", after=0.1, workers_follow=False)
    assert story.pending == ["the controller's restart"]
    story.follow()
    assert not story.pending


def test_the_next_sidecar_inherits_the_table(story):
    story.digests["undone"] = 1
    for name, digest in (("web", None), ("undone", 2), ("undone", 1)):
        story.edit(name, digest)
    later = Changes()
    assert later.inherit(story.changes.text, known_at=story.now) == []
    assert later.text == story.changes.text


def test_behind_a_stuck_controller_the_table_is_bounded_and_covers_more(story):
    for number in range(MOST_SIZE + 1):
        story.edit(f"review-{number}")
    text, revision = story.changes.text, story.changes.revision
    for number in range(MOST_SIZE + 1, 86400 // 7, 20):
        story.edit(f"review-{number}")
    assert (story.changes.text, story.changes.revision) == (text, revision)  # so nothing is pushed
    last = json.loads(text)["changes"][-1]
    assert (last["everything"], last["since"]) == (True, str(MOST_SIZE + 1))
    story.post("one")
    story.edit("after the first post")
    story.post("two")
    assert [each.edit.cover.everything for each in story.changes.pending] == [True]


def test_changes_that_are_in_effect_make_room_for_new_ones(story):
    for name in ("one", "two"):
        story.edit(name, paths=MOST_SIZE // 2)
    story.post("one")
    story.post("two")
    story.edit("web")
    assert story.pending == ["web"]
    merged = json.loads(story.changes.text)["changes"][0]
    assert (merged["everything"], merged["since"]) == (True, "1") and merged["applied_at"]
