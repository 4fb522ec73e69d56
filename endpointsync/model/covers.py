"""Works out which requests a change of an Ingress or a ConfigMap (a *rule*) can affect.

A change *covers* the requests that nginx may treat differently once it has loaded the change. Until
then, those requests are kept from the pods that became ready after the change. Stock ingress-nginx
applies rules and pods from one snapshot. So if an app gets an allow list and then a pod, no request
for that app may reach the pod before nginx has loaded the list.

The answer follows from the old and the new version of the one object. What depends on other
Ingresses is left to nginx, which knows the server and the location of each request (covers.lua), or
is taken at its worst: any path may be a regular expression that ignores case. Covering too much
only delays new pods, but covering too little exposes them.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from endpointsync.model.rules import Ingress, Route, Rule, StreamPorts, www_twin

CATCH_ALL = "_"  # nginx's name for the server of the rules without a host
ANY_NAME = "*"  # stands for any host name, in place of an alias that is a pattern
ANY_LENGTH = 1 << 30  # as the length in a `Path`, makes that path win over every location
_LONGEST_START = 64
# The text with which every match of a regular expression starts. It ends before the first special
# character other than a dot, and before a character that may be left out or repeated.
_LITERAL_START = re.compile(r"(?:[\w/~%@:,;=&!.-](?![?*{]))*", re.ASCII)
_PLAIN_GROUP = re.compile(r"(?<!\\)\([^()\[\\]*\)")
_PLAIN_ALIAS = re.compile(r"(\*\.)?[\w-][\w.-]*", re.ASCII)

# A path of an Ingress: the nginx server's name, the text with which a request's path must start,
# and the length of the Ingress's path. In the text, a dot stands for any character. A longer path
# wins in nginx, so a request that is served by a longer location is not covered.
Path = tuple[str, str, int]


@dataclass(frozen=True, slots=True)
class Cover:
    """A set of requests. A request is in it if any one of the first six fields matches."""

    everything: bool = False
    ingresses: Collection[str] = ()  # nginx serves the request through one of these Ingresses
    # The request matches one of these paths. Or one of them names its host, and nginx has no server
    # for that host yet. The new server will then take all of the host's requests from the wildcard,
    # alias or catch-all that serves them now.
    paths: Collection[Path] = ()
    aliases: Collection[str] = ()  # its host is one of these names, and has no server of its own
    plain_http: Collection[str] = ()  # it came without TLS, to one of these servers
    backends: Collection[str] = ()  # it goes to one of these canaries, or TCP or UDP backends
    # The change only moves requests between the canaries in `backends` and their primary backends.
    # The other fields then select the primaries' requests. A primary may be about to get more
    # requests, so it keeps using its terminating pods, as it would in stock. As an exception, it
    # may use new pods too: a weight keeps no client from it, unless the canary has all of the
    # weight.
    is_canary_share: bool = False
    routed_to: Collection[str] = ()  # the backends behind `paths`; used only in reports

    @property
    def size(self) -> int:
        lists = self.ingresses, self.paths, self.aliases, self.plain_http, self.backends
        return self.everything + sum(map(len, lists))


NOTHING, EVERYTHING = Cover(), Cover(everything=True)


def server_of(host: str) -> str:
    return host or CATCH_ALL


def start_of(path: str) -> str:
    """Returns the text with which every match of this path starts, even as a regular expression.

    A "|" outside any group lets the pattern match anywhere, so the result is then empty.
    """
    found = None if "|" in _PLAIN_GROUP.sub("", path) else _LITERAL_START.match(path.lower())
    return found[0][:_LONGEST_START].rstrip("/") if found else ""


def paths_of(routes: Iterable[Route]) -> set[Path]:
    return {(server_of(each.host), start_of(each.path), len(each.path)) for each in routes}


def _whole_servers(hosts: Iterable[str]) -> set[Path]:
    return {(server_of(host), "", ANY_LENGTH) for host in hosts}


def _aliases(versions: Iterable[Ingress]) -> list[str]:
    aliases = (alias for each in versions for alias in each.aliases)
    return sorted({each.lower() if _PLAIN_ALIAS.fullmatch(each) else ANY_NAME for each in aliases})


def _backends(routes: Iterable[Route]) -> list[str]:
    return sorted({each.backend for each in routes} - {""})


def all_of(versions: Collection[Ingress]) -> Cover:
    """Covers all requests that these Ingresses can affect. It is for when any of their paths may
    come into effect or go, as when an Ingress is created, deleted or rejected."""
    if any(each.has_stream_snippet for each in versions):
        return EVERYTHING
    routes = {route for each in versions for route in each.routes}
    hosts = {
        host
        for each in versions
        for host in (each.hosts if each.server_settings else each.regex_hosts)
    }
    return Cover(
        ingresses=sorted({each.key for each in versions}),
        paths=sorted(paths_of(routes) | _whole_servers(hosts)),
        aliases=_aliases(versions),
        plain_http=sorted({server_of(h) for each in versions if each.has_tls for h in each.hosts}),
        routed_to=_backends(routes),
    )


def _of_edit(old: Ingress, new: Ingress) -> Cover:
    """Covers an edit that cannot change whether the controller accepts the Ingress.

    If the edit changes a setting that can restrict or rewrite requests, such as an allow list, or a
    canary's share, all of the Ingress's paths are covered. Otherwise only the paths that differ
    are. A setting for a whole nginx server covers every path on the Ingress's hosts.
    """
    is_guarding = (
        old.path_settings != new.path_settings
        or not {*old.cors} <= {*new.cors}  # allowing more keeps nobody out
        or (old.canary_share != new.canary_share and (old.is_canary or new.is_canary))
    )
    routes = {*old.routes, *new.routes} if is_guarding else {*old.routes} ^ {*new.routes}
    all_hosts, other_hosts = old.hosts | new.hosts, old.hosts ^ new.hosts
    servers = (
        all_hosts
        if old.server_settings != new.server_settings
        else other_hosts
        if new.server_settings
        else set()
    )
    regex_hosts = {*old.regex_hosts} ^ {*new.regex_hosts}
    # A TLS block makes the controller redirect plain HTTP.
    redirected = all_hosts if old.has_tls != new.has_tls else other_hosts if new.has_tls else ()
    return Cover(
        ingresses=[new.key] if is_guarding else (),
        paths=sorted(paths_of(routes) | _whole_servers(servers | regex_hosts)),
        aliases=_aliases((old, new)) if servers else (),
        plain_http=sorted(map(server_of, redirected)),
        routed_to=_backends(routes),
    )


def _of_ingress(versions: list[Ingress]) -> Cover:
    old, new = versions[0], versions[-1]
    # `acceptance` has the fields for which the controller may reject the whole Ingress.
    is_edit = len(versions) == 2 and old.acceptance == new.acceptance
    cover = _of_edit(old, new) if is_edit else all_of(versions)
    canary_routes = {route for each in versions if each.is_canary for route in each.routes}
    if not (cover.size and canary_routes):
        return cover
    # The controller attaches a canary to its primary's backend, not to a host. So the canary gets
    # requests on every host that uses that backend, and must be covered by its backend's name.
    canaries = _backends(canary_routes)
    if all(each.is_canary and not each.server_settings for each in versions):
        return Cover(paths=sorted(paths_of(canary_routes)), backends=canaries, is_canary_share=True)
    return replace(cover, backends=canaries)


def _with_www_twins(cover: Cover, old: Ingress, new: list[Ingress]) -> Cover:
    """Adds the www twin of each host on which the Ingress may lose a path.

    Another Ingress may have the same path, which the controller has ignored so far. If that one
    has from-to-www-redirect, the twin gets a server of its own.
    """
    kept = {route for each in new if each.acceptance == old.acceptance for route in each.routes}
    hosts = {route.host for route in old.routes if route not in kept}
    twins = {www_twin(host) for host in hosts if host and "*" not in host}
    return replace(cover, aliases=sorted({*cover.aliases, *twins})) if twins else cover


def widen_to_everything(cover: Cover) -> Cover:
    """Widens a cover to every request. It is for a change that may attach a canary with the full
    weight to another *primary*, the backend from which a canary takes its requests.

    The canary will take the requests on every host that uses that primary, and the change does not
    tell which backend the primary is.
    """
    return replace(cover, everything=True)


def has_other_routes(old: Rule | None, new: Rule | None) -> bool:
    """Whether nginx may send some path to another backend after this change."""
    if not (isinstance(old, Ingress) and isinstance(new, Ingress)):
        return True
    return (old.routes, old.acceptance, old.is_canary) != (
        new.routes,
        new.acceptance,
        new.is_canary,
    )


def with_canaries(cover: Cover, canaries: Collection[Ingress], is_rerouted: bool) -> Cover:
    """Adds to a cover the backends of these canaries, which the caller has found on its paths.

    A canary is attached to the backend of its path, so the change can move requests to or from it
    on any host. `is_rerouted` says that the change may give a path another backend.
    """
    if not canaries:
        return cover
    names = {*cover.backends, *(name for each in canaries for name in each.backends)}
    cover = replace(cover, backends=sorted(names))
    is_full = is_rerouted and any(each.has_full_weight for each in canaries)
    return widen_to_everything(cover) if is_full else cover


def of_change(old: Rule | None, new: Rule | None) -> Cover:
    """Returns the requests that an object's change from `old` to `new` covers.

    None stands for an object that does not exist, or that the controller ignores. A change of the
    controller's ConfigMap, or of an object that cannot be read, covers every request.
    """
    if (old.digest if old else 0) == (new.digest if new else 0):
        return NOTHING
    versions = [each for each in (old, new) if each]
    if versions == (ingresses := [e for e in versions if isinstance(e, Ingress) and e.readable]):
        cover = _of_ingress(ingresses)
        return _with_www_twins(cover, ingresses[0], ingresses[1:]) if old else cover
    if all(isinstance(each, StreamPorts) for each in versions):
        before, after = (set(e.ports if isinstance(e, StreamPorts) else ()) for e in (old, new))
        return Cover(backends=sorted({backend for backend, _ in before ^ after}))
    return EVERYTHING


def describe(cover: Cover) -> list[str]:
    """Lists the covered hosts and paths as an operator would write them."""

    def host(server: str) -> str:
        return "any other host" if server in (CATCH_ALL, ANY_NAME) else server

    paths = (f"{host(server)} {start or '/'}" for server, start, _ in cover.paths)
    plain_http = (f"{host(server)} without TLS" for server in cover.plain_http)
    return list(dict.fromkeys([*paths, *map(host, cover.aliases), *plain_http]))
