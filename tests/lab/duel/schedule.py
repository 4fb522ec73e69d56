"""Which controller, habit and fault each round has. All of it follows from the seeds."""

import itertools
from typing import NamedTuple

CONTROLLERS = FREE, LATE, SLOW = "free", "late", "slow"
HABITS = ("tcp", "repeated posts", "late posts", "slow master", "restart", "broken snippet")
SIDE_BY_SIDE = 16  # twice as many can saturate two cores, and then all requests are slow
# One for each round. There are 15 and 13, so on the next pass through a list each fault meets the
# other controller, or another habit.
_FAULTS = (
    *("none", "none", "refused", "pause", "silent", "none", "shadow", "throttled", "deny list"),
    *("silent watches", "none", "slow", "restart", "allow list", "lapse"),
)
_FAULTS_WHILE_SLOW = (
    *["none"] * len(HABITS),
    *("restart", "lapse", "refused", "pause", "silent watches", "shadow", "none"),
)


class Plan(NamedTuple):
    seeds: list  # one for each scenario
    controller: str
    fault: str = "none"
    habit: str = ""  # of a slow controller

    def __str__(self):
        controller = f"{self.controller} with {self.habit}" if self.habit else self.controller
        return f"seeds {self.seeds[0]} to {self.seeds[-1]}: {controller}; fault: {self.fault}"


def plans(seeds, controllers, fault=None, habit=None):
    """The controllers take turns. A `fault` or a `habit` replaces the one that the seed gives."""
    for number, batch in itertools.groupby(seeds, lambda seed: seed // SIDE_BY_SIDE):
        controller = controllers[number % len(controllers)]
        faults = _FAULTS_WHILE_SLOW if controller == SLOW else _FAULTS
        its_habit = (habit or HABITS[number % len(HABITS)]) if controller == SLOW else ""
        yield Plan(list(batch), controller, fault or faults[number % len(faults)], its_habit)
