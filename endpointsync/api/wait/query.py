"""Parses the query string of /wait, with which a caller waits until nginx has taken a pod's address
out of its backends, or put it in. An invalid parameter raises a WaitError with status 400."""

import ipaddress
import math
from collections.abc import Mapping
from typing import NamedTuple

from endpointsync.config.duration import parse_timeout
from endpointsync.model import peers

_LONGEST_SECONDS = 600


class WaitError(Exception):
    """Ends a call of /wait with this HTTP status. `fields` go into the JSON beside the message."""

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
    # Whether some backend must have had the address during the wait. An address that none has is
    # out of them all, but it is more likely a wrong one, such as the kubelet's. So it counts as out
    # only if the caller has given both the address and the backend, or `known=true`.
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
    """Returns the query. `caller` is the client's IP address, and the default for `address`.

    Only an absent parameter gets its default, because an empty one usually comes from an unset
    variable in the caller's script.
    """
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
