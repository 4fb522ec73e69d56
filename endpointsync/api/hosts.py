"""Finds the nginx backends that serve a host, or a host and a path, so that an operator can give a
URL to `explain`, `backends` and `history`. If there is none, it says why.

It imitates nginx's choice of server and location from the cached Ingresses. No request depends on
it. `what` is the operator's text, as "host" or "host/path", and a `Route` is one path of an
Ingress.
"""

import time
from collections.abc import Iterator
from urllib.parse import unquote

from endpointsync.api import spelling
from endpointsync.model import covers
from endpointsync.model.objects import Kind
from endpointsync.model.rules import Ingress, Route
from endpointsync.runtime.engine import Engine
from endpointsync.support.timing import paced

# The most Ingresses that one message names.
_MOST_NAMED = 5


def _ingresses(engine: Engine) -> Iterator[Ingress]:
    """Returns the Ingresses that the cache has now. Later events do not disturb the iteration."""
    objects = list(engine.cache.objects[Kind.INGRESS].values())
    return (each for each in objects if isinstance(each, Ingress))


def _server_names(host: str) -> tuple[str, str]:
    return host, "*." + host.partition(".")[2]


async def _naming(engine: Engine, names: set[str]) -> list[Ingress]:
    return [
        each
        async for each in paced(_ingresses(engine))
        if not (names.isdisjoint(each.hosts) and names.isdisjoint(each.aliases))
    ]


async def _candidates(engine: Engine, what: str) -> list[Ingress]:
    """Returns the few Ingresses that can have a say in where requests for this host go."""
    names = set(_server_names(what.partition("/")[0]))
    found = await _naming(engine, names)
    # An alias leads to the server of another host, to which other Ingresses may add paths.
    aliased = {e.routes[0].host for e in found if e.routes and not names.isdisjoint(e.aliases)}
    return await _naming(engine, names | aliased) if aliased else found


def _server(ingresses: list[Ingress], host: str) -> str | None:
    """Returns the Ingress host whose nginx server takes requests for `host`, or None. The exact
    name wins over a wildcard, and either may be a server-alias."""
    for wanted in _server_names(host):
        if any(wanted in each.hosts for each in ingresses):
            return wanted
        for each in ingresses:
            if each.routes and wanted in each.aliases:
                return each.routes[0].host
    return None


def _matches(route: Route, path: str) -> bool:
    own = route.path.lower()
    if route.path_type == "Exact":
        return path == own
    if route.path_type == "Prefix":
        return f"{path}/".startswith(own.rstrip("/") + "/")
    return path.startswith(own)


def _for_path(routes: list[Route], path: str, is_regex: bool) -> list[Route]:
    """Returns the routes that may serve a path. An Exact path wins, and otherwise the longest.

    With `is_regex`, the host's paths are regular expressions. Tenants write those, so the sidecar
    never runs them. Instead, each route whose literal start fits the path is a candidate, unless a
    longer route is wholly literal and so is sure to match.
    """

    def may_match(route: Route) -> bool:
        if is_regex:
            return path.startswith(covers.start_of(route.path).partition(".")[0])
        return _matches(route, path)

    def rank(route: Route) -> tuple[bool, int]:
        return route.path_type == "Exact" and not is_regex, len(route.path)

    def is_sure(route: Route) -> bool:
        return not is_regex or covers.start_of(route.path) == route.path.lower().rstrip("/")

    candidates = list(filter(may_match, routes))
    best = max(map(rank, filter(is_sure, candidates)), default=(False, 0))
    return [each for each in candidates if rank(each) >= best]


def _routes(ingresses: list[Ingress], what: str) -> list[tuple[Ingress, Route]]:
    host, slash, path = what.partition("/")
    server = _server(ingresses, host)
    found = [(e, r) for e in ingresses for r in e.routes if r.host == server and r.backend]
    if not path:
        return found
    is_regex = any(server in each.regex_hosts for each in ingresses)
    chosen = set(_for_path([route for _, route in found], unquote(slash + path).lower(), is_regex))
    return [(each, route) for each, route in found if route in chosen]


def _served(engine: Engine, ingresses: list[Ingress]) -> list[Ingress]:
    return [each for each in ingresses if not engine.rules.is_for_another_controller(each)]


async def backends(engine: Engine, what: str) -> list[str]:
    served = _served(engine, await _candidates(engine, what))
    return list(dict.fromkeys(route.backend for _, route in _routes(served, what)))


def _with_classes(found: list[tuple[Ingress, Route]]) -> str:
    classes = {each.key: each.class_name or each.class_annotation for each, _ in found}
    named = [
        f"ingress {key} ({f'class {name}' if name else 'no class'})"
        for key, name in sorted(classes.items())
    ]
    more = f" and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else ""
    return ", ".join(named[:_MOST_NAMED]) + more


async def why_unknown(engine: Engine, what: str) -> str:
    """Says why a host, or a host and a path, leads to no backend in nginx."""
    if error := engine.rules.watchers[Kind.INGRESS].error:
        return error
    host, everyones = what.partition("/")[0], await _candidates(engine, what)
    if found := _routes(_served(engine, everyones), what):
        loaded_at, _ = engine.changes.progress
        return (
            f"it is in {_with_classes(found)}, but nginx has no backend for it; the controller"
            " has yet to load that, has rejected it, or does not serve that class"
            + f" (nginx last reloaded {time.monotonic() - loaded_at:.0f} s ago)"
            * bool(loaded_at)
        )
    if found := _routes(everyones, what):
        return f"it is only in {_with_classes(found)}, which this controller does not serve"
    if _server(everyones, host) is not None:
        return f"no Ingress for {host} leads to a Service" + " on this path" * (host != what)
    scope = engine.controller.namespace
    why = f"no Ingress {f'in the watched namespace {scope} ' if scope else ''}has this host"
    hosts = (name for each in _ingresses(engine) for name in each.hosts)
    nearest = await spelling.nearest(host, hosts, same_start=1, most=1, cutoff=0.85)
    return why + f"; did you mean {nearest[0]}?" if nearest else why
