"""Decides which dead pods a backend can do without.

A *peer* is a pod's "address:port". It is *ejected*, that is left out of a backend, when Kubernetes
calls it ready but it accepts no TCP connection. The eject package makes those health checks. This
file has their results, and the limit on ejections.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class ConnectResult(enum.StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    SILENT = "silent"  # the connect got no reply
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"  # the fault is on our side, such as having no free port
    INHERITED = "inherited"  # an earlier sidecar ejected the pod, and did not record why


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


def choose_ejected(listed: list[str], dead: Mapping[str, Ejection]) -> list[str]:
    """Returns the dead peers to eject from a backend's list. If that would be all, it returns none.

    Peers that are dead for another cause than a refusal take up at most half of the list, the
    longest dead first. An overloaded pod can look the same, and ejecting it overloads the rest.
    """
    found = [peer for peer in listed if peer in dead]
    silent = [peer for peer in found if dead[peer].cause is not ConnectResult.REFUSED]
    spared = sorted(silent, key=lambda peer: dead[peer].at)[len(listed) // 2 :]
    found = [peer for peer in found if peer not in spared]
    return found if len(found) < len(listed) else []
