"""Parses the JSON array of backends that the ingress controller has last sent to nginx.

One such update is a *post*, and its backends are the *controller backends*. The sidecar supplies
addresses only for these backends, so it never has to work out which Ingresses the controller
accepts.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from endpointsync.model import peers
from endpointsync.model.objects import NO_FIELDS, NO_ITEMS, Port, field, identity, ports_of
from endpointsync.model.reasons import Reason

_FIRST = re.compile(rb"\s*\[\s*")
_NAME = re.compile(rb'\{"name":"([^"]*)"')
_NEXT = re.compile(rb"\s*(?:,\s*|(?=\]))")
# The parser first looks for a backend's end within this many bytes, and then in wider windows.
_WINDOW_BYTES = 8192
_decode = json.JSONDecoder().raw_decode


class Canary(NamedTuple):
    """The rules by which a canary takes requests."""

    weight: int
    weight_total: int
    header: str
    header_value: str
    header_pattern: str
    cookie: str


@dataclass(slots=True, frozen=True)
class ControllerBackend:
    """One backend as the controller has sent it to nginx."""

    name: str
    identity: str = ""  # the Service's cluster IP or, if it is headless, a digest of its spec
    peers: str = ""  # the controller's addresses, each as "address:port", with spaces between
    reason: Reason | None = None  # set if the sidecar must leave the backend to the controller
    sticky: bool = False  # it has cookie affinity
    canary: Canary | None = None  # set if this backend is a canary
    ports: tuple[Port, ...] = ()  # the Service's
    # The length and the hash of the backend's JSON text, to recognise the same text in the next
    # post.
    size: int = 0
    fingerprint: int = 0
    hashed: bool = False  # it has upstream-hash-by or cookie affinity, and so a hash ring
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


def _canary(raw: Any) -> Canary:
    policy = field(raw, "trafficShapingPolicy", NO_FIELDS)
    names = ("header", "headerValue", "headerPattern", "cookie")
    matchers = [field(policy, name, "") for name in names]
    total = max(field(policy, "weightTotal", 0), 100)  # ingress-nginx's Lua uses at least 100
    return Canary(field(policy, "weight", 0), total, *matchers)


def _parse_backend(name: str, raw: Any, text: bytes) -> ControllerBackend:
    try:
        spec = field(field(raw, "service", NO_FIELDS), "spec", NO_FIELDS)
        listed = [
            peers.join(endpoint["address"], endpoint["port"])
            for endpoint in field(raw, "endpoints", NO_ITEMS)
        ]
        sticky = field(raw, "sessionAffinityConfig", NO_FIELDS).get("name") == "cookie"
        return ControllerBackend(
            name,
            identity=identity(spec) if spec else "",
            peers=" ".join(listed),
            reason=_reason(name, spec, listed),
            sticky=sticky,
            hashed=sticky or "upstream-hash-by" in field(raw, "upstreamHashByConfig", NO_FIELDS),
            canary=_canary(raw) if field(raw, "noServer", False) else None,
            ports=ports_of(spec),
            canaries=tuple(map(str, field(raw, "alternativeBackends", NO_ITEMS))),
            size=len(text),
            fingerprint=hash(text),
        )
    except (TypeError, KeyError):
        return ControllerBackend(name, reason=Reason.UNREADABLE)


def _value_at(post: bytearray, start: int, window: int) -> tuple[Any, bytes]:
    """Returns the JSON value that begins at `start`, both decoded and as its raw bytes."""
    try:
        # With one character to each byte, the decoder tells how many bytes the value has.
        raw, size = _decode(post[start : start + window].decode("latin-1"))
    except ValueError:
        if start + window >= len(post):
            raise
        return _value_at(post, start, 8 * window)
    text = bytes(post[start : start + size])
    return raw if text.isascii() else json.loads(text.decode(errors="replace")), text


def read(
    post: bytearray, known: Mapping[str, ControllerBackend], is_last: bool = True
) -> Iterator[ControllerBackend]:
    """Yields a post's backends one by one, or raises ValueError if it is not an array of them.

    With `is_last` false, the rest of the post is still being received. The backends that were
    yielded are then cut out of `post`, so the caller can append more bytes and call again.

    The controller posts megabytes to change one backend. So a backend whose text has not changed is
    not decoded, and its object in `known` is yielded again. That reads a post eight times faster.
    """
    start, separator = 0, _FIRST.match(post)
    while separator and not post.startswith(b"]", start := separator.end()):
        named = _NAME.match(post, start)
        controller_backend = known.get(named[1].decode(errors="replace")) if named else None
        size = controller_backend.size if controller_backend else 0
        piece, window = bytes(post[start : start + size]), _WINDOW_BYTES + 2 * size
        if not is_last and start + window > len(post):
            break
        if not (controller_backend and piece and hash(piece) == controller_backend.fingerprint):
            try:
                raw, piece = _value_at(post, start, window)
            except ValueError:
                if is_last:
                    raise
                break
            if not (isinstance(raw, dict) and isinstance(raw.get("name"), str)):
                raise ValueError("a backend has no name")
            controller_backend = _parse_backend(raw["name"], raw, piece)
        yield controller_backend
        separator = _NEXT.match(post, start + len(piece))
    if is_last and not separator:
        raise ValueError("it is not a JSON array")
    if start and not is_last:
        post[:start] = b"["
