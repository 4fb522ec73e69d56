"""Which Ingresses the scripted controller accepts, and the servers and backends that they give."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.lab.apps import CLASS, PREFIX

CATCH_ALL = "_"
# Another value of one of these annotations has the whole Ingress rejected.
_VALID = {
    "client-body-buffer-size": r"\d+[bkmgBKMG]?",
    "upstream-hash-by": r"[\w${}-]*",
    "upstream-vhost": r"[\w.:-]*",
}


def notes_of(ingress):
    """The controller's annotations, without their prefix."""
    notes = ingress["metadata"].get("annotations", {})
    return {key.removeprefix(PREFIX): notes[key] for key in notes if key.startswith(PREFIX)}


class Store:
    """The last accepted version of each Ingress. It stays in use if a later one is rejected."""

    def __init__(self):
        self._accepted, self._first_versions = {}, {}

    def update(self, ingresses, config, may_list_classes):
        accepted, first_versions = {}, {}
        for each in ingresses:
            metadata = each["metadata"]
            uid, version = metadata["uid"], metadata["resourceVersion"]
            first_versions[uid] = self._first_versions.get(uid, version)
            is_ours = metadata.get("annotations", {}).get(CLASS, "nginx") == "nginx"
            # A controller that may not list IngressClasses takes any Ingress at its first update.
            if is_ours or (not may_list_classes and version != first_versions[uid]):
                accepted[uid] = each if _is_valid(each, config) else self._accepted.get(uid)
        self._accepted, self._first_versions = accepted, first_versions
        return list(filter(None, accepted.values()))


def _is_valid(ingress, config):
    notes = notes_of(ingress)
    if any(key.endswith("-snippet") for key in notes) and "allow-snippet-annotations" not in config:
        return False
    return all(re.fullmatch(_VALID[key], notes[key]) for key in _VALID.keys() & notes.keys())


class Location(NamedTuple):
    path: str
    path_type: str
    namespace: str
    ingress: str
    service: str
    port: int | str
    notes: dict
    upstream: str  # the backend that gets its requests
    error_backend: str | None

    @property
    def rewrites(self):
        return self.notes.get("rewrite-target", self.path) != self.path

    @property
    def is_regex(self):
        return self.rewrites or self.notes.get("use-regex") == "true"


@dataclass
class Server:
    locations: dict = field(default_factory=dict)  # by path and path type

    def note(self, key):
        """An annotation that concerns the whole server. The oldest Ingress that has it decides."""
        return next((each.notes[key] for each in self.locations.values() if key in each.notes), "")


def build(view, ingresses):
    """Returns the backends to post, and the servers by host."""
    backends, servers, canaries = {}, {CATCH_ALL: Server()}, []
    for each in sorted(ingresses, key=lambda each: each["metadata"]["creationTimestamp"]):
        namespace, notes = each["metadata"]["namespace"], notes_of(each)
        for host, route in _routes(each):
            service, where = route["backend"]["service"], (route["path"], route["pathType"])
            (port,) = service["port"].values()
            name, key = f"{namespace}-{service['name']}-{port}", (namespace, service["name"])
            if name not in backends:
                backends[name] = view.backend(name, key, port, notes)
            backend, upstream, error_backend = backends[name], name, None
            if notes.get("affinity") == "cookie":
                cookie = backend["sessionAffinityConfig"]["cookieSessionAffinity"]
                cookie["locations"].setdefault(host, []).append(route["path"])
            if notes.get("canary") == "true":
                canaries.append((name, host, where))
                continue
            if fallback := notes.get("default-backend"):
                custom = f"custom-default-backend-{namespace}-{fallback}"
                pods = view.endpoints((namespace, fallback), 80)
                backends[custom] = backend | {"name": custom, "endpoints": pods}
                upstream = name if "endpoints" in backend else custom
                error_backend = custom if "custom-http-errors" in notes else None
            owner = (namespace, each["metadata"]["name"], service["name"], port)
            location = Location(*where, *owner, notes, upstream, error_backend)
            servers.setdefault(host, Server()).locations.setdefault(where, location)
    used = set()
    for name, host, where in canaries:
        primary = servers.get(host, Server()).locations.get(where)
        if primary and primary.upstream != name:
            backends[primary.upstream]["alternativeBackends"] = [name]
            used.add(name)
    kept = [name for name, each in backends.items() if name in used or not each["noServer"]]
    return [backends[name] for name in sorted(kept)], servers


def _routes(ingress):
    for rule in ingress["spec"].get("rules", ()):
        for route in rule["http"]["paths"]:
            yield rule.get("host") or CATCH_ALL, route
