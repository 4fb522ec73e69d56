"""How the controller and nginx route a request. It shares no code with the sidecar.

tests/system/lab_checks/test_routing_model.py compares it with the real controller.
"""

import posixpath
import re
import time
import urllib.parse
from typing import NamedTuple

from tests.lab.apps import PREFIX, service_backend

CATCH_ALL, SECRET, REWRITTEN, TOTAL_WEIGHT = "_", "clients", "/rewritten", 100
_PATH_TYPES = {"/": "Prefix", "/admin": "Prefix", "/login": "Exact"}


class Rule(NamedTuple):
    host: str  # empty for a rule without one
    path: str
    service: str

    @property
    def server(self):
        return self.host or CATCH_ALL


class Ingress(NamedTuple):
    namespace: str
    name: str
    rules: tuple[Rule, ...]
    denied: frozenset[int] = frozenset()  # each number stands for one client
    has_secret: bool = False  # it asks every client of its servers for a certificate
    use_regex: bool | None = None
    rewrites: bool = False
    alias: str = ""
    redirects_www: bool = False
    weight: int | None = None  # only a canary has one
    timeout: int = 60
    is_rejected: bool = False
    breaks_nginx: bool = False
    created: int = 0  # of two that want one path, the older has it

    @property
    def key(self):
        return self.namespace, self.name

    @property
    def asks_for_regex(self):
        return bool(self.use_regex or self.rewrites)

    def backend(self, rule):
        return f"{self.namespace}-{rule.service}-80"

    def body(self):
        notes = {
            "denylist-source-range": ",".join(f"192.0.2.{n}/32" for n in sorted(self.denied)),
            "auth-tls-secret": self.has_secret and f"{self.namespace}/{SECRET}",
            "use-regex": self.use_regex is not None and str(self.use_regex).lower(),
            "rewrite-target": self.rewrites and REWRITTEN,
            "server-alias": self.alias,
            "from-to-www-redirect": self.redirects_www and "true",
            "canary": self.weight is not None and "true",
            "canary-weight": self.weight is not None and str(self.weight),
            "proxy-read-timeout": str(self.timeout),
            "client-body-buffer-size": "large" if self.is_rejected else "8k",
            "configuration-snippet": self.breaks_nginx and "broken;",
        }
        rules = []
        for host, path, service in self.rules:
            route = {"path": path, "pathType": _PATH_TYPES.get(path, "ImplementationSpecific")}
            paths = [route | {"backend": service_backend(service, 80)}]
            rules.append({"http": {"paths": paths}} | ({"host": host} if host else {}))
        metadata = {"namespace": self.namespace, "name": self.name, "uid": f"uid-{self.created}"}
        metadata["creationTimestamp"] = time.strftime("%FT%TZ", time.gmtime(self.created))
        metadata["annotations"] = {PREFIX + name: text for name, text in notes.items() if text}
        spec = {"ingressClassName": "nginx", "rules": rules}
        return {"kind": "Ingress", "metadata": metadata, "spec": spec}


class Request(NamedTuple):
    host: str
    target: str
    luck: int = 1  # a canary takes the request if its weight is at least this

    @property
    def uri(self):
        """nginx decodes the target, merges its slashes and resolves its dots."""
        return posixpath.normpath(re.sub("/+", "/", urllib.parse.unquote(self.target)))

    def __str__(self):
        return f"{self.host}{self.target}"


class Location(NamedTuple):
    path: str
    ingress: Ingress | None
    backend: str | None  # None for the default backend

    def matches(self, uri, is_regex):
        if is_regex:
            return re.search(f"^{self.path}", uri, re.IGNORECASE)
        if self.path == "/" or self.path not in _PATH_TYPES:
            return uri.startswith(self.path)
        is_beneath = _PATH_TYPES[self.path] == "Prefix" and uri.startswith(f"{self.path}/")
        return uri == self.path or is_beneath


class Server:
    def __init__(self, name, first):
        self.name, self.locations = name, {"/": Location("/", first, None)}
        self.alias, self.secret_namespace, self.redirects_www = "", "", False

    def location(self, uri):
        every = sorted(self.locations.values(), key=lambda e: (len(e.path), e.path), reverse=True)
        is_regex = any(each.ingress and each.ingress.asks_for_regex for each in every)
        return next(each for each in every if each.matches(uri, is_regex))


class Route(NamedTuple):
    server: Server
    location: Location

    def variables(self, request):
        """What nginx has in the rewrite phase."""
        name, (path, ingress, backend) = self.server.name, self.location
        if name.startswith("*"):
            name = r"~^(?<subdomain>[\w-]+)" + name[1:].replace(".", r"\.") + "$"
        return {
            "host": request.host,
            "server_name": name,
            "request_uri": request.target,
            "uri": REWRITTEN if ingress.rewrites else request.uri,
            "namespace": ingress.namespace,
            "ingress_name": ingress.name,
            "location_path": path,
            "proxy_upstream_name": backend,
        }


def www_twin(host):
    return host.removeprefix("www.") if host.startswith("www.") else f"www.{host}"


class Routing:
    """What the controller makes of the Ingresses that it has accepted.

    A Service that a canary names must be named by no other Ingress.
    """

    def __init__(self, ingresses):
        ingresses = sorted(ingresses, key=lambda each: each.created)
        self.servers = {CATCH_ALL: Server(CATCH_ALL, None)}
        self.backends = set()
        self.canaries = {}  # the canary's backend and its weight, by its primary's backend
        self._canary_routes = set()  # their own servers and paths
        self.is_broken = any(each.breaks_nginx for each in ingresses)
        for ingress in ingresses:
            for rule in ingress.rules if ingress.weight is None else ():
                self._add(ingress, rule)
        for ingress in ingresses:
            for rule in ingress.rules if ingress.weight is not None else ():
                self._add_canary(ingress, rule)
        self._routes = {}

    def _add(self, ingress, rule):
        server = self.servers.setdefault(rule.server, Server(rule.server, ingress))
        server.alias = server.alias or ingress.alias
        if ingress.has_secret:
            server.secret_namespace = server.secret_namespace or ingress.namespace
        self.backends.add(ingress.backend(rule))
        taken = server.locations.get(rule.path)
        if not (taken and taken.backend):
            server.locations[rule.path] = Location(rule.path, ingress, ingress.backend(rule))
            server.redirects_www |= ingress.redirects_www

    def _add_canary(self, ingress, rule):
        """It hangs on its primary's backend, so it acts on every host of that backend."""
        server = self.servers.get(rule.server)
        location = server and server.locations.get(rule.path)
        if location and location.backend:
            self.canaries[location.backend] = ingress.backend(rule), ingress.weight
            self._canary_routes.add((server.name, rule.path))
        if not server or (location and location.backend):
            self.backends.add(ingress.backend(rule))

    def describe(self):
        """All of it that is in nginx.conf."""
        return tuple(
            (name, server.alias, server.secret_namespace, server.redirects_www, path, backend)
            + ((ingress.key, ingress.denied, ingress.timeout) if ingress else ())
            + ((ingress.asks_for_regex, ingress.rewrites) if ingress else ())
            for name, server in sorted(self.servers.items())
            for path, ingress, backend in sorted(server.locations.values())
        )

    def _server(self, host):
        """None if nginx answers with a redirect to the host's www twin."""
        if host in self.servers:
            return self.servers[host]
        if (twin := self.servers.get(www_twin(host))) and twin.redirects_www:
            return None
        aliased = (server for _, server in sorted(self.servers.items()) if server.alias == host)
        wildcard = self.servers.get(f"*.{host.partition('.')[2]}")
        return next(aliased, wildcard or self.servers[CATCH_ALL])

    def route(self, request):
        """None unless the request comes to a Service's backend."""
        if request not in self._routes:
            server = self._server(request.host)
            location = server and server.location(request.uri)
            is_routed = location and location.backend
            self._routes[request] = Route(server, location) if is_routed else None
        return self._routes[request]

    def has_canary_of_another_route(self, request):
        server, location = self.route(request) or (None, None)
        has_one = location and location.backend in self.canaries
        return has_one and (server.name, location.path) not in self._canary_routes

    def backends_of(self, request, is_fallback=False):
        """Those that may serve the request, whatever its luck. With `is_fallback`, a primary counts
        beside a canary that has all the weight, as it does while that canary has no pod."""
        if not (route := self.route(request)):
            return ()
        primary = route.location.backend
        canary, weight = self.canaries.get(primary, (None, 0))
        return (primary,) * (is_fallback or weight < TOTAL_WEIGHT) + (canary,) * (weight > 0)
