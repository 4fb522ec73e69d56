"""What a caller of /wait asks for."""

import ipaddress
import math
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.config.duration import parse_timeout
from endpointsync.model import peers

_LONGEST_SECONDS = 600


class WaitError(Exception):
    """The answer to a call that has not succeeded. `fields` go beside the message."""

    def __init__(self, status: int, message: str, **fields: object) -> None:
        super().__init__(message)
        self.status = status
        self.fields = fields


class Query(NamedTuple):
    backend: str | None  # None for every backend
    address: str
    state: str  # "in" or "out"
    seconds: float
    all_replicas: bool
    # An address that no backend has is out of all of them, but it is more likely the wrong one.
    # So it counts as out only if the caller has given both it and the backend, or says `known`.
    must_be_known: bool


def _address(given: str | None, caller: str) -> str:
    if given is not None:
        try:
            return str(ipaddress.ip_address(given.strip("[] ")))
        except ValueError:
            raise WaitError(400, "address must be an IP address") from None
    if not peers.is_pod_address(caller):
        raise WaitError(400, f"this call comes from {caller}, which is no pod's; give the address")
    return caller


def _seconds(text: str) -> float:
    try:
        seconds = parse_timeout(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _LONGEST_SECONDS:
        raise WaitError(400, f"timeout must be 0 to {_LONGEST_SECONDS} seconds")
    return seconds


def _choice(parameters: Mapping[str, str], name: str, *allowed: str) -> str | None:
    if name not in parameters:
        return None
    if parameters[name].lower() not in allowed:
        raise WaitError(400, f"{name} must be {' or '.join(allowed)}, or left out")
    return parameters[name].lower()


def parse(parameters: Mapping[str, str], caller: str) -> Query:
    """Only an absent parameter has a default: an empty one is usually an unset variable."""
    is_explicit = "backend" in parameters and "address" in parameters
    is_vouched_for = _choice(parameters, "known", "true") is not None
    return Query(
        backend=parameters.get("backend"),
        address=_address(parameters.get("address"), caller),
        state=_choice(parameters, "state", "in", "out") or "out",
        seconds=_seconds(parameters.get("timeout", "30")),
        all_replicas=_choice(parameters, "replicas", "all") is not None,
        must_be_known=not (is_explicit or is_vouched_for),
    )
