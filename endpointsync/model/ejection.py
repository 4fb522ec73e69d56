"""What a pod does with a TCP connect, and the record of one that is out for accepting none."""

import enum
from typing import NamedTuple


class ConnectResult(enum.StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    SILENT = "silent"
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"  # the fault is on our side, such as having no free port
    INHERITED = "inherited"  # an earlier sidecar heard it, and nginx's entry does not say which


DEAD = frozenset({ConnectResult.REFUSED, ConnectResult.SILENT, ConnectResult.UNREACHABLE})

MEANING = {
    ConnectResult.REFUSED: "it refuses connections",
    ConnectResult.SILENT: "it does not answer connects",
    ConnectResult.UNREACHABLE: "the network has no way to it",
    ConnectResult.INHERITED: "it was out when the sidecar restarted, and has accepted no connection"
    " since",
}


class Ejection(NamedTuple):
    cause: ConnectResult
    at: float
