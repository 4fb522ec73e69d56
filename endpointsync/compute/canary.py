"""The canary hold: no new address enters a canary whose rules the controller has yet to post.

A rollout tool sets the weight to 0 and then points the canary at its next pods. Were those to enter
at once, they would get the old weight for as long as the controller is late.
"""

import math
from collections.abc import Iterable

from endpointsync.compute.catalog import Definition
from endpointsync.compute.objects import Ingress, order


def unposted_since(definition: Definition, ingresses: Iterable[Ingress]) -> float | None:
    """The resource version from which the rules are not those posted, or None if they are.

    It is infinite if the canary Ingress is gone: we know that it went, but not when.
    """
    ingresses = list(ingresses)
    if not ingresses:
        return math.inf
    changed = [order(i.resource_version) for i in ingresses if i.canary != definition.canary_rules]
    return min(changed, default=None)


class Gate:
    """Which of our peers have entered one canary, under the rules that nginx has for it."""

    def __init__(self, rules: str) -> None:
        self.rules = rules
        self._entered: dict[str, int] = {}  # with the slices' resource version at that time

    def inherit(self, listed: str) -> None:
        self._entered.update(dict.fromkeys(listed.split(), 0))

    def admit(self, ours: str, theirs: str, position: int, hold_since: float | None) -> str:
        """The part of our list that may be used. A peer that the controller lists always may."""
        entered = {peer: self._entered.get(peer) for peer in ours.split()}
        if hold_since is None:
            self._entered = {peer: position if at is None else at for peer, at in entered.items()}
            return ours
        # Slices and Ingresses have a watch each, so a later change can reach us first.
        self._entered = {p: at for p, at in entered.items() if at is not None and at < hold_since}
        allowed = self._entered.keys() | theirs.split()
        return " ".join(peer for peer in entered if peer in allowed)
