"""The lab's slow controller has the habits that other tests rely on."""

from tests.lab.apps import A, B
from tests.lab.churn import slow_and_busy
from tests.lab.process import until

DENY = {"whitelist-source-range": "192.0.2.0/24"}


def test_a_sync_reads_the_cluster_then_tests_then_reloads_and_then_posts(lab, ingress):
    app, other = lab.app("web", [A]), lab.app("other", [A])
    ingress.sync()
    test, post = ingress.pace.test, ingress.pace.post
    test.hold_next()
    post.hold_next()
    other.set([B])
    app.annotate(DENY)
    ingress.free = True
    test.await_sync()
    assert ingress.served(app.host) == {A}

    app.delete("Ingress")
    test.hold_next()
    post.await_sync()
    until(lambda: ingress.served(app.host) == {403})
    assert app.backend in {each["name"] for each in ingress.backends()}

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
