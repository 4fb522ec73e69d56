"""Which backends wait after a change of an Ingress or of the controller's ConfigMap."""

import copy
import re

import pytest

from endpointsync.model import keys, rules
from endpointsync.model.objects import Kind
from endpointsync.model.rulebook import ClassFlags, Rulebook
from tests.lab import ROOT
from tests.lab.apps import PREFIX, ingress_body

WEB, OTHER, EVERY = "a-web-80", "b-other-80", None
ALLOW = {"whitelist-source-range": "192.0.2.0/24"}
TLS = {"tls": [{"secretName": "certificate"}]}


class Book:
    def __init__(self, flags=None, prefix=rules.ANNOTATION_PREFIX):
        self.classes, self.prefix = {}, prefix
        self.book = Rulebook(flags, self.classes)

    def put(self, key, raw, kind=Kind.INGRESS):
        """The backends that wait, or "no edit"."""
        new = raw and rules.parse(kind, raw, key, "1", "", self.prefix)
        before, after = self.book.digests(key, new)
        found = "no edit" if before == after else self.book.affected_by(key, new)
        self.book.put(key, new)
        return found

    def web(self, notes=None, host="shop.test", prefix="/app", port=80, **spec):
        return self.put(
            "a/web", with_spec(ingress_body("a", "web", host, "web", port, notes, prefix), spec)
        )

    def other(self, notes=None, host="shop.test", prefix="/other", **spec):
        raw = ingress_body("b", "other", host, "other", 80, notes, prefix)
        return self.put("b/other", with_spec(raw, spec))


def with_spec(raw, spec):
    return raw | {"spec": raw["spec"] | spec}


@pytest.fixture
def book():
    book = Book()
    book.web()
    return book


@pytest.mark.parametrize(
    "change",
    [
        {"notes": ALLOW},
        {"notes": {"auth-url": "http://auth.test"}},
        {"notes": {"backend-protocol": "GRPC"}},
        {"notes": {"not-invented-yet": "true"}},
        {"prefix": "/elsewhere"},
        {"host": "moved.test"},
        {"ingressClassName": "internal"},
        {"notInventedYet": True},
        TLS,
    ],
    ids=str,
)
def test_a_change_of_its_own_ingress_starts_a_wait(book, change):
    assert book.web(**change) == {WEB}
    assert book.web() == {WEB}


def test_a_backend_that_was_named_waits_as_does_the_next(book):
    assert book.web(port=81) == {WEB, "a-web-81"}
    assert book.put("a/web", None) == {"a-web-81"}


@pytest.mark.parametrize("name", sorted(keys.HARMLESS_ANNOTATIONS))
def test_a_harmless_annotation_starts_none(book, name):
    assert book.web({name: "5"}) == set()


def test_labels_status_and_other_tools_annotations_are_no_edit(book):
    raw = ingress_body("a", "web", "shop.test", "web", 80, None, "/app")
    raw["metadata"] |= {"labels": {"chart": "2"}, "annotations": {"meta.helm.sh/revision": "2"}}
    assert book.put("a/web", raw | {"status": {"loadBalancer": {}}}) == "no edit"


@pytest.mark.parametrize(
    ("first", "waiting"), [("shop.test", set()), ("*.test", {WEB}), ("", {WEB})]
)
def test_an_added_host_starts_none_unless_it_takes_the_ingresss_own_requests(first, waiting):
    book, raw = Book(), ingress_body("a", "web", first, "web", 80, ALLOW)
    book.put("a/web", copy.deepcopy(raw))
    raw["spec"]["rules"].append(raw["spec"]["rules"][0] | {"host": "www.test"})
    assert book.put("a/web", raw) == waiting


@pytest.mark.parametrize(
    ("change", "waits"),
    [
        ({}, False),
        ({"notes": ALLOW}, False),
        ({"prefix": "/"}, False),
        ({"host": "other.test", "prefix": "/app/admin", "notes": {"server-snippet": "x"}}, False),
        ({"prefix": "/app/admin"}, True),
        ({"prefix": "/app"}, True),
        ({"prefix": "/app", "notes": {"canary": "true"}}, True),
        ({"notes": {"server-snippet": "deny all;"}}, True),
        ({"notes": {"auth-tls-secret": "b/ca"}}, True),
        ({"notes": {"not-invented-yet": "true"}}, True),
        ({"notes": {"use-regex": "true"}}, True),
        (TLS, True),
    ],
    ids=str,
)
def test_another_ingress_counts_if_it_can_take_or_guard_the_requests(book, change, waits):
    assert book.other(**change) == {OTHER, *[WEB] * waits}


def test_edits_of_a_neighbour_on_its_own_path_start_none(book):
    book.web(**TLS)
    notes = {"rewrite-target": "/", "server-snippet": "x"}
    book.other(notes, prefix="/app/admin", **TLS)
    for edit in (ALLOW, {"rewrite-target": "/v2"}):
        assert book.other(notes | edit, prefix="/app/admin", **TLS) == {OTHER}


def test_a_canary_and_its_primary_wait_for_each_other(book):
    book.other({"canary": "true", "canary-weight": 10}, prefix="/app")
    assert book.other({"canary": "true", "canary-weight": 90}, prefix="/app") == {WEB, OTHER}
    assert book.web(ALLOW) == {WEB, OTHER}
    assert book.put("b/other", None) == {WEB, OTHER}


@pytest.mark.parametrize(
    ("pattern", "waits"),
    [
        ("/other(/|$)(.*)", False),
        ("/APP/admin", True),
        ("/.*/admin", True),
        ("/apx?p", True),
        ("/x|/app", True),
    ],
)
def test_on_a_host_with_patterns_a_path_counts_unless_it_starts_otherwise(book, pattern, waits):
    book.web({"use-regex": "true"})
    assert book.other(prefix=pattern) == {OTHER, *[WEB] * waits}


@pytest.mark.parametrize(
    "ours",
    [
        {"host": "*.shop.test"},
        {"host": ""},
        {"notes": {"server-alias": "www.shop.test, admin.shop.test"}},
        {"notes": {"server-alias": r"~^admin\..*"}},
        {"rules": [], "defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}},
    ],
    ids=str,
)
def test_a_new_host_takes_requests_from_what_has_answered_for_it(book, ours):
    book.web(**ours)
    assert book.other(host="admin.shop.test") == {WEB, OTHER}
    assert book.other(ALLOW, host="admin.shop.test") == {OTHER}


@pytest.mark.parametrize(
    ("flags", "class_name", "annotation", "counts"),
    [
        (ClassFlags(), "ours", None, True),
        (ClassFlags(), "theirs", "nginx", False),
        (ClassFlags(), "unknown", None, True),
        (ClassFlags(annotation="theirs", by_name=True), "theirs", None, True),
        (ClassFlags(), None, "nginx", True),
        (ClassFlags(), None, "traefik", False),
        (ClassFlags(), None, None, False),
        (ClassFlags(without_class=True), None, None, True),
        (None, "theirs", "traefik", True),
    ],
)
def test_an_ingress_of_another_class_is_no_edit(flags, class_name, annotation, counts):
    book = Book(flags)
    for name, controller in (("ours", "k8s.io/ingress-nginx"), ("theirs", "example.test/other")):
        raw = {"spec": {"controller": controller}}
        book.classes[f"/{name}"] = rules.parse(Kind.CLASS, raw, f"/{name}", "1", "", None)
    raw = with_spec(ingress_body("a", "web", "h", "web", 80), {"ingressClassName": class_name})
    raw["metadata"]["annotations"] = (
        {"kubernetes.io/ingress.class": annotation} if annotation else {}
    )
    assert book.put("a/web", raw) == ({WEB} if counts else "no edit")


@pytest.mark.parametrize(
    ("prefix", "key", "waits"),
    [
        ("edge.test", "edge.test/auth-url", True),
        ("edge.test", f"{PREFIX}auth-url", False),
        (None, "edge.test/auth-url", True),
        (None, "edge.test/auth-tls-secret", True),
        (None, f"{PREFIX}not-invented-yet", True),
        (None, "meta.helm.sh/release-name", False),
    ],
)
def test_it_follows_the_controllers_prefix(prefix, key, waits):
    book, raw = Book(prefix=prefix), ingress_body("a", "web", "h", "web", 80)
    book.put("a/web", copy.deepcopy(raw))
    raw["metadata"]["annotations"][key] = "x"
    assert book.put("a/web", raw) == ({WEB} if waits else "no edit")


def test_in_the_configmap_every_key_counts_that_is_not_known_to_be_harmless():
    def configure(data):
        return book.put("ingress/controller", data and {"data": data}, Kind.CONFIGMAP)

    book = Book()
    assert configure({"proxy-read-timeout": "5"}) == set()
    assert configure({"proxy-read-timeout": "5"}) == "no edit"
    assert configure({"global-auth-url": "http://auth.test"}) is EVERY
    assert configure({"global-auth-url": "http://auth.test", "not-invented-yet": ""}) is EVERY
    assert configure(None) is EVERY


def test_an_unreadable_ingress_has_every_backend_wait(book):
    assert book.put("b/other", {"metadata": {}, "spec": 7}) is EVERY
    assert book.other() is EVERY


def test_only_digests_are_kept(book):
    book.web({"server-snippet": "secret", "auth-url": "http://secret.test"})
    book.put("a/map", {"data": {"http-snippet": "secret"}}, Kind.CONFIGMAP)
    assert "secret" not in repr(book.book.rules)


def test_the_docs_list_what_is_harmless():
    page = (ROOT / "docs/how-it-works.md").read_text()
    section = page.partition("#### Harmless settings")[2].partition("\n#")[0]
    assert (
        set(re.findall(r"`([a-z-]+)`", section)) == keys.HARMLESS_ANNOTATIONS | keys.HARMLESS_KEYS
    )
