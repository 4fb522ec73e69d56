"""Which requests a change of a rule covers, by covers.py and our real covers.lua together."""

import copy
import dataclasses
import math
import re
from typing import NamedTuple

import pytest

from endpointsync.model import covers, rules, setting_effects
from endpointsync.model.changes import Changes, Edit
from endpointsync.model.controller_backends import ControllerBackend
from endpointsync.model.entry import Entry
from endpointsync.model.objects import Kind, Object
from endpointsync.model.rules import ClassFlags
from endpointsync.model.withheld import WithheldPods
from tests.lab import ROOT
from tests.lab.apps import PREFIX, A, ingress_body
from tests.unit import lua

HOST, WILDCARD = "shop.test", r"~^(?<subdomain>[\w-]+)\.shop\.test$"
ALLOW = {"whitelist-source-range": "192.0.2.0/24"}
TLS = {"tls": [{"secretName": "certificate"}]}
CANARY = {"canary": "true", "canary-weight": 10}


class Request(NamedTuple):
    """By default, one that the Ingress a/web serves at /app."""

    uri: str = "/app"
    host: str = HOST
    server_name: str = HOST
    location_path: str = "/app"
    ingress_name: str = "web"
    namespace: str = "a"
    scheme: str = "https"
    request_uri: str = ""  # if a rewrite has replaced it
    is_keyed: bool = False
    name: str = "a-web-80"  # of its backend


def parse(raw, kind=Kind.INGRESS, prefix=rules.ANNOTATION_PREFIX):
    key = f"{raw['metadata']['namespace']}/{raw['metadata']['name']}"
    return rules.parse(kind, raw, key, "1", "", prefix)


def ingress(name, notes=None, host=HOST, paths=("/app",), namespace="a", **spec):
    raw = ingress_body(namespace, name, host, name, 80, notes)
    (route,) = raw["spec"]["rules"][0]["http"]["paths"]
    hosts = [host] if isinstance(host, str) else host
    routes = [{"host": h, "http": {"paths": [route | {"path": p} for p in paths]}} for h in hosts]
    return parse(raw | {"spec": {"rules": routes} | spec})


def web(notes=None, **more):
    return ingress("web", notes, **more)


def other(notes=None, **more):
    return ingress("other", notes, **{"paths": ["/other"], "namespace": "b"} | more)


def is_covered(old, new, **fields):
    """Also checks that the estimate for operators misses no request that nginx holds back."""
    cover, request, module = (
        covers.of_change(old, new),
        Request(**fields),
        lua.module("pick.covers"),
    )
    index, change = module.new_index(), lua.table(dataclasses.asdict(cover))
    module.add(index, change, 7)
    module.add_backends(index, change, 7)
    facts = lua.table(request._asdict())
    cutoff = module.cutoff(
        index,
        lua.table(request._asdict() | {"canary": False}),
        facts,
        lambda: bool(request.request_uri),
    )
    assert cutoff in (7, math.inf)
    if cutoff == 7 and request.name == "a-web-80" and not cover.is_canary_share:
        assert is_estimated(cover, request)
    return cutoff == 7


def is_estimated(cover, request):
    host = {WILDCARD: "*.shop.test", "_": ""}.get(request.server_name, request.server_name)
    is_alias = host == HOST != request.host
    withheld_pods = WithheldPods(Changes())
    notes = {"server-alias": request.host} if is_alias else None
    withheld_pods.put(None, web(notes, host=host, paths=[request.location_path]))
    withheld_pods.changes.add(Edit("ingress", cover, 7, 0, 0, 0))
    entry = Entry("a/web", (), f"{A}:8080", births="8.0")
    return withheld_pods.of(ControllerBackend(request.name, hashed=request.is_keyed), entry, (), 0)


@pytest.mark.parametrize(
    "change",
    [
        {"notes": ALLOW},
        {"notes": {"auth-url": "http://auth.test"}},
        {"notes": {"backend-protocol": "GRPC"}},
        {"notes": {"not-invented-yet": "true"}},
        {"notes": {"client-body-buffer-size": "1 MB"}},
        {"notes": {"upstream-hash-by": "$host;"}},
        {"paths": ["/elsewhere"]},
        {"paths": ["/app", "/etc/nginx"]},
        {"host": "moved.test"},
        {"host": [HOST, ""]},
        {"ingressClassName": "internal"},
        {"notInventedYet": True},
    ],
    ids=str,
)
def test_a_change_of_an_ingress_covers_its_own_requests_and_no_other_hosts(change):
    for versions in ((web(), web(**change)), (web(**change), web())):
        assert is_covered(*versions)
        elsewhere = dict.fromkeys(("host", "server_name"), "far.test")
        assert not is_covered(*versions, **elsewhere, ingress_name="far", name="a-far-80")


def test_it_covers_what_nginx_serves_through_a_version_from_before_a_rejected_one():
    rejected = web({"limit-rps": "many"})
    assert is_covered(rejected, web(ALLOW), uri="/old", location_path="/old")


@pytest.mark.parametrize(
    "notes",
    [
        {"proxy-read-timeout": 5, "proxy-buffering": "on", "enable-access-log": "false"},
        {"limit-rps": 5, "client-body-buffer-size": "1m", "upstream-hash-by": "$host"},
        {"session-cookie-max-age": 5, "canary-weight": 5},
        {"enable-cors": "true", "cors-allow-origin": "https://a.test"},
    ],
    ids=str,
)
def test_a_harmless_edit_covers_nothing(notes):
    assert not covers.of_change(web(), web(notes)).size


def test_adding_to_cors_is_harmless_and_taking_from_it_is_not():
    one, both = (
        web({"enable-cors": "true", "cors-allow-origin": origins})
        for origins in ("https://a.test", "https://a.test, https://b.test")
    )
    assert not is_covered(one, both)
    assert is_covered(both, one) and is_covered(one, web())
    assert is_covered(web({"enable-cors": "true"}), one)


def test_labels_status_and_other_tools_annotations_are_no_edit():
    raw = ingress_body("a", "web", HOST, "web", 80)
    edited = copy.deepcopy(raw) | {"status": {"loadBalancer": {}}}
    edited["metadata"] |= {"labels": {"chart": "2"}, "annotations": {"meta.helm.sh/revision": "2"}}
    assert parse(raw) == parse(edited)


def test_only_the_routes_that_differ_are_covered_if_nothing_else_does():
    old, new = web(ALLOW), web(ALLOW, host=[HOST, "www.test"], paths=["/app", "/app/new"])
    assert is_covered(old, new, uri="/app/new/x") and not is_covered(old, new, uri="/app/x")


def test_a_tls_block_alone_covers_plain_http():
    assert is_covered(web(), web(**TLS), scheme="http") and not is_covered(web(), web(**TLS))
    assert is_covered(None, other(**TLS), scheme="http")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, False),
        ({"notes": ALLOW}, False),
        ({"notes": {"use-regex": "false"}}, False),
        ({"paths": ["/"]}, False),
        ({"host": "other.test", "paths": ["/app/admin"], "notes": {"server-snippet": "x"}}, False),
        ({"notes": {"server-alias": HOST}, "host": "other.test"}, False),
        ({"paths": ["/app/admin"]}, True),
        ({"paths": ["/app"]}, True),
        ({"paths": ["/app"], "notes": CANARY}, True),
        ({"notes": {"server-snippet": "deny all;"}}, True),
        ({"notes": {"auth-tls-secret": "b/ca"}}, True),
        ({"notes": {"not-invented-yet": "true"}}, True),
        ({"notes": {"use-regex": "true"}}, True),
        ({"notes": {"rewrite-target": "/"}}, True),
    ],
    ids=str,
)
def test_another_ingress_covers_the_requests_that_it_can_take_or_guard(change, expected):
    assert is_covered(None, other(**change), uri="/app/admin") == expected


def test_a_neighbours_edit_covers_the_server_only_if_it_may_be_a_repair():
    notes = {"rewrite-target": "/", "server-snippet": "x"}
    for edit in (ALLOW, {"rewrite-target": "/v2"}):
        assert not is_covered(other(notes), other(notes | edit))
    assert is_covered(other(notes | {"limit-rps": "many"}), other(notes))
    assert is_covered(other({"use-regex": "false"}), other({"use-regex": "true"}))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/other(/|$)(.*)", False),
        ("/.well-known/acme-challenge/token", False),
        ("/APP/admin", True),
        ("/a.p/admin", True),
        ("/.*/admin", True),
        ("/apx?p", True),
        ("/x|/app", True),
        ("/x(a)|/app/admin", True),
        ("(?i)/app/admin", True),
    ],
)
def test_every_path_counts_as_a_regular_expression(pattern, expected):
    assert is_covered(None, other(paths=[pattern]), uri="/app/Admin") == expected


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        *((each, True) for each in ("/%61dmin", "//admin", "/x/../admin", "/x/%2e%2e/ADMIN?y")),
        *((each, False) for each in ("/shop", "/shop?to=/../admin")),
    ],
)
def test_after_a_rewrite_the_path_that_was_sent_counts_too(sent, expected):
    request = {"uri": "/rewritten", "request_uri": sent, "location_path": "/"}
    assert is_covered(None, other(paths=["/admin"]), **request) == expected


def test_on_a_sticky_or_hashed_backend_any_change_on_its_server_covers_every_request():
    assert is_covered(None, other(), is_keyed=True)


@pytest.mark.parametrize("server_name", [WILDCARD, "_", HOST], ids=["wildcard", "any", "alias"])
@pytest.mark.parametrize(
    "change",
    [
        {"host": "admin.shop.test"},
        {"host": "far.test", "notes": {"server-alias": "Admin.shop.test"}},
        {"host": "www.admin.shop.test", "notes": {"from-to-www-redirect": "true"}},
    ],
    ids=str,
)
def test_a_new_name_covers_only_the_requests_for_that_name(server_name, change):
    assert is_covered(None, other(**change), host="admin.shop.test", server_name=server_name)
    assert not is_covered(None, other(**change), host="app.shop.test", server_name=server_name)


def test_a_wildcard_or_a_pattern_covers_the_names_that_have_no_server_of_their_own():
    for new in (other(host="*.shop.test"), other({"server-alias": "~^x"}, host="far.test")):
        assert is_covered(None, new, host="x.shop.test", server_name="_")
        assert not is_covered(None, new, host="x.shop.test", server_name="x.shop.test")


def test_a_path_beneath_a_wildcard_covers_only_that_path():
    new, request = other(host="*.shop.test"), {"host": "x.shop.test", "server_name": WILDCARD}
    assert is_covered(None, new, **request, uri="/other", location_path="/")
    assert not is_covered(None, new, **request, uri="/", location_path="/")


def test_a_canarys_weight_covers_the_canary_on_every_host_and_only_shares_its_primary():
    old, new = (other(CANARY | {"canary-weight": weight}, paths=["/app"]) for weight in (10, 100))
    assert is_covered(old, new, host="far.test", server_name="far.test", name="b-other-80")
    assert covers.of_change(old, new).is_canary_share
    assert (old.has_full_weight, new.has_full_weight) == (False, True)
    assert not covers.of_change(old, other(paths=["/app"])).is_canary_share


@pytest.mark.parametrize(("annotation", "neighbours"), [("auth-secret", 0), ("auth-tls-secret", 1)])
def test_a_secret_counts_as_a_change_of_the_ingress_that_names_it(annotation, neighbours):
    old, new = (
        other({annotation: "keys"}).with_secrets({"b/keys": Object("b/keys", version, "")})
        for version in "12"
    )
    assert is_covered(old, new, uri="/other", location_path="/other", name="b-other-80")
    assert is_covered(old, new) == neighbours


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
    ],
)
def test_an_ingress_of_another_class_does_not_count(flags, class_name, annotation, counts):
    classes = {}
    for name, controller in (("ours", "k8s.io/ingress-nginx"), ("theirs", "example.test/other")):
        raw = {"spec": {"controller": controller}}
        classes[f"/{name}"] = rules.parse(Kind.CLASS, raw, f"/{name}", "1", "", None)
    raw = ingress_body("a", "web", "h", "web", 80)
    raw["spec"]["ingressClassName"] = class_name
    raw["metadata"]["annotations"] = (
        {"kubernetes.io/ingress.class": annotation} if annotation else {}
    )
    assert flags.ignores(parse(raw), classes) != counts


@pytest.mark.parametrize(
    ("prefix", "key", "counts"),
    [
        ("edge.test", "edge.test/auth-url", True),
        ("edge.test", f"{PREFIX}auth-url", False),
        (None, "edge.test/auth-url", True),
        (None, "edge.test/auth-tls-secret", True),
        (None, f"{PREFIX}not-invented-yet", True),
        (None, "meta.helm.sh/release-name", False),
    ],
)
def test_it_follows_the_controllers_prefix(prefix, key, counts):
    raw = ingress_body("a", "web", HOST, "web", 80)
    old = parse(raw, prefix=prefix)
    raw["metadata"]["annotations"][key] = "x"
    assert is_covered(old, parse(raw, prefix=prefix)) == counts


def configmap(data, kind=Kind.CONFIGMAP):
    return parse({"metadata": {"namespace": "ingress", "name": "c"}, "data": data}, kind)


@pytest.mark.parametrize(
    "key",
    [
        *("global-auth-url", "not-invented-yet", "add-headers", "proxy-set-headers"),
        *("use-forwarded-headers", "proxy-real-ip-cidr", "ssl-session-timeout", "use-geoip2"),
        *("proxy-request-buffering", "http-snippet", "block-cidrs", "no-auth-locations"),
    ],
)
def test_in_the_configmap_every_key_counts_that_is_not_known_to_be_harmless(key):
    harmless = configmap({"proxy-read-timeout": "5", "use-gzip": "true", "worker-processes": "2"})
    assert not covers.of_change(None, harmless).size
    assert covers.of_change(harmless, configmap({key: "x"})).everything


def test_the_tcp_configmap_covers_the_backends_of_the_ports_that_differ():
    same = {"22": "a/ssh:22"}
    old = configmap(same | {"53": "a/dns:53", "25": "a/mail:smtp"}, Kind.TCP)
    new = configmap(same | {"53": "a/dns:53:PROXY"}, Kind.TCP)
    assert covers.of_change(old, new) == covers.Cover(backends=["tcp-a-dns-53", "tcp-a-mail-smtp"])


def test_an_unreadable_ingress_covers_everything():
    unreadable = parse({"metadata": {"namespace": "b", "name": "other"}, "spec": 7})
    assert covers.of_change(other(), unreadable).everything
    assert covers.of_change(unreadable, other()).everything


def test_only_digests_are_kept():
    secret = {"metadata": {"namespace": "a", "name": "s", "annotations": {"copy": "hidden"}}}
    kept = (
        web({"server-snippet": "hidden", "auth-url": "http://hidden.test"}),
        configmap({"http-snippet": "hidden"}),
        parse(secret | {"data": {"auth": "hidden"}}, Kind.SECRET),
    )
    assert "hidden" not in repr(kept)


def test_the_docs_list_what_is_harmless():
    page = (ROOT / "docs/how-it-works.md").read_text()
    table = page.partition("#### Harmless settings")[2].partition("\n#")[0].partition("|")[2]
    harmless = {
        *setting_effects.HARMLESS_ANNOTATIONS,
        *setting_effects.HARMLESS_IF_VALID,
        *setting_effects.HARMLESS_KEYS,
    }
    assert set(re.findall(r"`([^`]+)`", table.partition("\n\n")[0])) == harmless


def test_a_removed_path_covers_the_www_twin_that_a_neighbour_may_then_redirect():
    twin = {"host": f"www.{HOST}", "server_name": WILDCARD, "name": "c-any-80"}
    assert is_covered(other(), None, **twin)
    assert is_covered(other(), other(paths=["/new"]), **twin)
    assert not is_covered(None, other(), **twin)
    assert not is_covered(other(), other(ALLOW), **twin)
