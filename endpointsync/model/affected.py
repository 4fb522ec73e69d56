"""Which backends must wait after a change of an Ingress or of the controller's ConfigMap.

Stock applies rules and pods from one snapshot. If an app gets an allow list and then its first pod,
that pod must not come in before the list has. So a backend waits unless we know that a change can
neither guard nor take its requests, nor alter how nginx talks to its pods.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from endpointsync.model.rules import ANY_HOST, Ingress, Route, Rule

EVERY_BACKEND = None
Names = frozenset[str] | None
# Gives the controller's other Ingresses that have this name among their `server_names`.
Neighbours = Callable[[str], Sequence[Ingress]]

# The text that every match of a regular expression starts with: up to its first special character,
# less a last one that may repeat, and nothing if an alternative follows outside any group.
_LITERAL_START = re.compile(r"(?![^(]*\|)(?:[\w/~%@:,;=&!-](?![?*{]))*")
_PLAIN_ALIAS = re.compile(r"(\*\.)?[\w.-]+")


def server_names(ingress: Ingress) -> set[str]:
    """Its hosts and their aliases. An alias with a pattern may match any name."""
    aliases = (
        each.lower() if _PLAIN_ALIAS.fullmatch(each) else ANY_HOST for each in ingress.aliases
    )
    return {*ingress.hosts, *aliases}


def _host_settings(ingresses: Sequence[Ingress]) -> tuple[set[int], bool, bool]:
    """What the Ingresses of one host set for all of its paths."""
    return (
        {each.host_wide for each in ingresses} - {0},
        any(each.has_tls for each in ingresses),
        any(each.has_regex for each in ingresses),
    )


def _literal_start(pattern: str) -> str:
    found = _LITERAL_START.match(pattern.lower())
    return found[0] if found else ""


def _can_take(new: str, own: str, are_patterns: bool) -> bool:
    """Whether a new path can get requests that have gone to this one."""
    if not are_patterns:
        return new.startswith(own.rstrip("/"))
    new_start, own_start = _literal_start(new), _literal_start(own)
    return new_start.startswith(own_start) or (
        new_start != new.lower() and own_start.startswith(new_start)
    )


def _on_host(
    host: str, old: list[Ingress], new: list[Ingress], routes: set[Route], others: list[Ingress]
) -> Iterator[str]:
    """The backends of a host's `others` that the changed `routes` of one Ingress concern."""
    before, after = _host_settings(others + old), _host_settings(others + new)
    earlier = {route for each in old for route in each.routes}
    changed = [route for route in routes if route[0] == host]
    for theirs, path, _, backend in (route for each in others for route in each.routes):
        if theirs == host and (
            before != after
            or any(route[1] == path for route in changed)  # its canary, primary or rival
            or any(_can_take(route[1], path, after[2]) for route in changed if route not in earlier)
        ):
            yield backend


def _answering_for(name: str, neighbours: Neighbours) -> Iterator[str]:
    """The backends that get the requests for a name which is no Ingress's host."""
    if any(name in each.hosts for each in neighbours(name)):
        return
    labels = name.split(".")
    wildcards = (".".join(["*", *labels[at:]]) for at in range(1, len(labels)))
    for wider in (name, *wildcards, ANY_HOST):
        for each in neighbours(wider):
            for host in {wider} & each.hosts or each.hosts:  # or else it is an alias of those
                yield from (b for other in neighbours(host) for b in other.backends_of(host))


def _after_ingress(old: Ingress | None, new: Ingress | None, neighbours: Neighbours) -> set[str]:
    versions = [each for each in (old, new) if each]
    routes = {route for each in versions for route in each.routes}
    names = {name for each in versions for name in each.backends}
    if old and new and old.guarding == new.guarding:
        added = {route for route in new.routes if route[0] not in old.hosts}
        if {*new.routes} - added == {*old.routes}:  # it has gained hosts, if anything
            routes, names = added, new.backends - old.backends
            if old.hosts & {ANY_HOST} or any("*" in host for host in old.hosts):
                names = new.backends if added else names  # they may take its own requests
    for host in {route[0] for route in routes}:
        others = [each for each in neighbours(host) if host in each.hosts]
        before, after = ([each] if each and host in each.hosts else [] for each in (old, new))
        names.update(_on_host(host, before, after, routes, others))
    for name in server_names(new) - (server_names(old) if old else set()) if new else ():
        names.update(_answering_for(name, neighbours))
    return names - {""}


def affected(old: Rule | None, new: Rule | None, neighbours: Neighbours) -> Names:
    """None stands for an object that does not exist, or that the controller ignores."""
    if any(each and not each.readable for each in (old, new)):
        return EVERY_BACKEND
    if isinstance(old, Ingress | None) and isinstance(new, Ingress | None):
        return frozenset(_after_ingress(old, new, neighbours))
    before, after = (each.guarding if each else 0 for each in (old, new))
    return frozenset() if before == after else EVERY_BACKEND
