"""When a wait ends: which of the controller's writes and posts show that it has loaded an edit."""

import itertools

import pytest

from endpointsync.model.evidence import Evidence, Progress
from endpointsync.model.waits import NO_BACKEND, Edit, Waits


class Story:
    """nginx is asked after each step, as it is after each edit and each second."""

    def __init__(self):
        self.waits, self.clock = Waits(), itertools.count()  # each step takes a second
        self.evidence = Evidence(self.waits)
        self.progress, self.workers_follow = Progress("first", 1, 1, 2), True
        self.ask()

    def ask(self):
        if self.workers_follow:
            self.progress = self.progress._replace(running_mark=self.progress.mark)
        self.evidence.observe(self.progress, next(self.clock))
        for proof in self.evidence.take():
            self.waits.end(proof.until)

    def edit(self, *names, is_single=True):
        self.waits.begin(Edit(next(self.clock), "ingress", frozenset(names), is_single))
        self.ask()

    def act(self, writes=0, posts=0, reroutes=()):
        configs, posted = self.progress.configs + writes, self.progress.posts + posts
        self.progress = self.progress._replace(configs=configs, posts=posted)
        follow, self.workers_follow = self.workers_follow, False
        self.ask()
        self.evidence.rerouted(reroutes, next(self.clock))
        self.workers_follow = follow
        self.ask()

    @property
    def waiting(self):
        return set(self.waits.open()) - {NO_BACKEND}


@pytest.fixture
def story():
    return Story()


def test_time_alone_ends_no_wait(story):
    story.edit("web")
    for _ in range(1000):
        story.ask()
    assert story.waiting == {"web"}


@pytest.mark.parametrize("writes", [0, 1])
def test_the_sync_that_may_have_been_under_way_proves_nothing_but_the_next_does(story, writes):
    story.edit("web")
    story.act(writes, posts=1)
    assert story.waiting == {"web"}
    story.act(posts=1)
    assert not story.waiting


@pytest.mark.parametrize("writes", [0, 1])
def test_a_sync_right_after_another_proves_nothing(story, writes):
    story.edit("web")
    story.clock = itertools.count(20, 0.2)
    story.act(writes=1, posts=1)
    story.act(writes, posts=1)
    assert story.waiting == {"web"}
    story.clock = itertools.count(23.3, 0.2)
    story.act(posts=1)
    assert not story.waiting


def test_syncs_that_are_all_close_together_end_a_wait_too(story):
    story.edit("web")
    story.clock = itertools.count(20, 0.1)
    for _ in range(10):
        story.act(posts=1)
    assert not story.waiting


def test_a_write_and_the_post_that_follows_it_are_one_sync(story):
    story.workers_follow = False
    story.edit("web")
    story.act(writes=1)
    story.act(posts=1)
    story.workers_follow = True
    story.ask()
    assert story.waiting == {"web"}


def test_a_write_without_a_post_has_the_oldest_edit(story):
    story.edit("web")
    story.edit("cart")
    story.act(writes=1)
    assert story.waiting == {"cart"}
    story.act(writes=1)
    assert not story.waiting


@pytest.mark.parametrize("earlier", [{}, {"is_single": False}], ids=["harmless", "unseen"])
def test_a_write_may_be_for_an_earlier_edit(story, earlier):
    story.edit(**earlier)
    story.edit("web")
    story.act(writes=1)
    assert story.waiting == {"web"}


def test_a_write_from_before_the_edit_is_not_for_it(story):
    story.progress = story.progress._replace(configs=2)
    story.edit("web")
    assert story.waiting == {"web"}


def test_a_post_with_another_route_has_that_backends_oldest_edit_and_all_before(story):
    for name in ("cart", "canary", "web", "canary"):
        story.edit(name)
    story.act(posts=1, reroutes=["canary"])
    assert story.waiting == {"web", "canary"}


def test_a_proof_counts_only_once_the_workers_run_it(story):
    story.workers_follow = False
    story.edit("web")
    for _ in range(3):
        story.act(writes=1, posts=1)
    assert story.waiting == {"web"}
    story.progress = story.progress._replace(running_mark=story.progress.mark - 2)
    story.ask()
    assert not story.waiting


def test_a_new_controller_has_every_edit_from_before_the_last_one_ended(story):
    story.edit("web")
    story.progress = Progress("second", 0, 1, 1)
    story.edit("cart")
    assert story.waiting == {"cart"}


def test_edits_that_pile_up_behind_a_stuck_controller_are_bounded_and_still_awaited(story):
    story.edit("web")
    for _ in range(3000):
        story.edit()
    story.edit("cart")
    story.act(writes=1)
    assert story.waiting == {"web", "cart"} and len(story.waits._edits) == 1000
    story.act(writes=1)
    assert not story.waiting
