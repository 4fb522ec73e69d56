"""The backends that nginx really has, read from the controller's last post."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from endpointsync.compute import peers
from endpointsync.compute.objects import NO_FIELDS, NO_ITEMS, canary_rules, field, identity
from endpointsync.compute.reasons import Reason

_FIRST = re.compile(r"\s*\[\s*")
_NAME = re.compile(r'\{"name":"([^"]*)"')
_NEXT = re.compile(r"\s*(?:,\s*|(?=\]))")
_decode = json.JSONDecoder().raw_decode


@dataclass(slots=True, frozen=True)
class Definition:
    """One backend as the controller has posted it."""

    name: str
    identity: str = ""
    peers: str = ""  # the controller's list
    reason: Reason | None = None  # set if the backend is never ours to change
    sticky: bool = False
    canary: bool = False
    size: int = 0  # with the fingerprint, recognises the same text in the next post
    fingerprint: int = 0
    hashed: bool = False  # its balancer has a hash ring, as a sticky one does
    canary_rules: str = ""
    canaries: tuple[str, ...] = ()  # the backends that take a share of its requests


def _reason(name: str, spec: Any, listed: list[str]) -> Reason | None:
    if name == "upstream-default-backend" or name.startswith("custom-default-backend-"):
        return Reason.DEFAULT_BACKEND
    if not spec:
        return Reason.NO_SERVICE
    if spec.get("type") == "ExternalName":
        return Reason.EXTERNAL_NAME
    if len(listed) == 1 and peers.address_of(listed[0]) == spec.get("clusterIP"):
        return Reason.SERVICE_UPSTREAM
    return None


def _canary_rules(raw: Any) -> str:
    policy = field(raw, "trafficShapingPolicy", NO_FIELDS)
    names = ("header", "headerValue", "headerPattern", "cookie")
    matchers = [field(policy, name, "") for name in names]
    return canary_rules(field(policy, "weight", 0), field(policy, "weightTotal", 0), *matchers)


def _define(name: str, raw: Any, text: str) -> Definition:
    try:
        spec = field(field(raw, "service", NO_FIELDS), "spec", NO_FIELDS)
        listed = [
            peers.join(endpoint["address"], endpoint["port"])
            for endpoint in field(raw, "endpoints", NO_ITEMS)
        ]
        sticky = field(raw, "sessionAffinityConfig", NO_FIELDS).get("name") == "cookie"
        canary = field(raw, "noServer", False)
        return Definition(
            name,
            identity=identity(spec) if spec else "",
            peers=" ".join(listed),
            reason=_reason(name, spec, listed),
            sticky=sticky,
            hashed=sticky or "upstream-hash-by" in field(raw, "upstreamHashByConfig", NO_FIELDS),
            canary=canary,
            canary_rules=_canary_rules(raw) if canary else "",
            canaries=tuple(map(str, field(raw, "alternativeBackends", NO_ITEMS))),
            size=len(text),
            fingerprint=hash(text),
        )
    except (TypeError, KeyError):
        return Definition(name, reason=Reason.UNREADABLE)


def read(text: str, known: Mapping[str, Definition]) -> Iterator[Definition]:
    """Yields a post's backends one by one, or raises ValueError if it is not an array of them.

    The controller posts megabytes to change one backend, so one whose text has not changed is
    not decoded: the object in `known` is yielded again. That reads a post eight times faster.
    """
    separator = _FIRST.match(text)
    while separator and not text.startswith("]", start := separator.end()):
        named = _NAME.match(text, start)
        definition = known.get(named[1]) if named else None
        end = start + definition.size if definition else start
        if not definition or end == start or hash(text[start:end]) != definition.fingerprint:
            raw, end = _decode(text, start)
            if not (isinstance(raw, dict) and isinstance(raw.get("name"), str)):
                raise ValueError(f"the backend at character {start} has no name")
            definition = _define(raw["name"], raw, text[start:end])
        yield definition
        separator = _NEXT.match(text, end)
    if not separator:
        raise ValueError("it is not a JSON array")
