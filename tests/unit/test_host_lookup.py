"""How `explain` finds the backend of a host and a path, and what it says if there is none."""

import pytest

from endpointsync.model.objects import Kind
from tests.lab.apps import CLASS, ingress_body, ingress_with, rule

PATHS = {"root": ("/", "Prefix"), "api": ("/api", "Prefix"), "ping": ("/api/ping", "Exact")}


def route(console, paths, notes=None):
    rules = [rule("www.example.com", name, 80, *path) for name, path in paths.items()]
    console.server.write(Kind.INGRESS, ingress_with("a", "site", rules, notes))
    console.nginx.post([{"name": f"a-{name}-80"} for name in paths])


async def found(console, what):
    explanation = await console.get("explain", what=what)
    return explanation.get("error") or [
        each["backend"][2:-3] for each in (explanation, *explanation["also"])
    ]


async def test_a_path_leads_to_its_own_backend(console):
    route(console, PATHS, {"server-alias": "example.org"})
    async with console.running():
        for what, services in {
            "www.example.com": ["api", "ping", "root"],
            "https://www.example.com/": ["api", "ping", "root"],
            "www.example.com/api": ["api"],
            "https://www.example.com:443/api/users?page=2": ["api"],
            "www.example.com/api/ping": ["ping"],
            "www.example.com/api/ping/more": ["api"],
            "www.example.com/apiary": ["root"],
            "example.org/api": ["api"],
        }.items():
            assert await found(console, what) == services, what


async def test_each_regular_expression_that_may_match_is_a_candidate(console):
    paths = {"root": "/", "api": "/api", "users": "/api/v[12]/users", "shop": "/shop/(.*)"}
    paths = {name: (path, "ImplementationSpecific") for name, path in paths.items()}
    route(console, paths, {"use-regex": "true"})
    async with console.running():
        assert await found(console, "www.example.com/api/v1/users") == ["api", "users"]
        assert await found(console, "www.example.com/api/other") == ["api"]


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("www.exmaple.com", "no Ingress has this host; did you mean www.example.com?"),
        ("nothing.test", "no Ingress has this host"),
        ("www.example.com/shop", "no Ingress for www.example.com leads to a Service on this path"),
        ("other.test", "ingress a/other (class traefik), which this controller does not serve"),
        ("new.test", "it is in ingress a/new (no class), but nginx has no backend for it"),
    ],
)
async def test_a_host_without_a_backend_gets_its_own_cause(console, what, cause):
    route(console, {"api": PATHS["api"]})
    other = ingress_body("a", "other", "other.test", "api", 80)
    other["metadata"]["annotations"] = {CLASS: "traefik"}
    console.server.write(Kind.INGRESS, other)
    async with console.running():
        for name in ("unrelated", "new"):
            body = ingress_body("a", name, f"{name}.test", name, 80)
            await console.after(console.server.write, Kind.INGRESS, body)
        error = await found(console, what)
        assert cause in error and "unrelated" not in error
