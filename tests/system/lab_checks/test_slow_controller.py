"""The lab's slow controller has the habits that other tests rely on."""

import os

from tests.lab.apps import A, B
from tests.lab.churn import slow_and_busy
from tests.lab.process import descendants, title, until

DENY = {"whitelist-source-range": "192.0.2.0/24"}


def test_a_sync_reads_the_cluster_then_tests_then_reloads_and_then_posts(lab, ingress):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    ingress.sync()
    test, post = ingress.pace.test, ingress.pace.post
    test.hold_next()
    other.annotate({"proxy-read-timeout": 30})
    ingress.free = True
    test.await_sync()
    other.set([B])
    app.annotate(DENY)
    old = ingress.workers()
    test.hold_next()
    test.await_sync()
    ingress.await_new_workers(old)
    assert ingress.served(app.host) == ingress.served(other.host) == {A}

    post.hold_next()
    app.delete("Ingress")
    test.hold_next()
    post.await_sync()
    until(lambda: ingress.served(app.host) == {403})
    assert ingress.served(other.host) == {A}

    post.open()
    test.await_sync()
    until(lambda: ingress.served(other.host) == {B})
    assert ingress.served(app.host) == {403}


def test_under_churn_one_sync_follows_another(lab, ingress):
    app = lab.app("web", [A])
    ingress.sync()
    before = ingress.pace.test.arrivals
    with slow_and_busy(lab, ingress, seconds=(1, 2)):
        app.set([B])
        until(lambda: ingress.pace.test.arrivals >= before + 3)
        until(lambda: ingress.served(app.host) == {B})


def test_config_tests_take_the_given_times_in_turn(lab, ingress):
    app = lab.app("web", [A])
    ingress.sync()
    ingress.slow(0, 600)
    ingress.free = True
    app.annotate(DENY)
    until(lambda: ingress.served(app.host) == {403})
    app.delete("Ingress")
    until(lambda: "sleep 600.000" in map(title, descendants(os.getpid())))
