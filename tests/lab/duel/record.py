"""All that the judges need of a played round. It can be saved, and judged again without a lab."""

import gzip
import pickle
from typing import NamedTuple

from tests.lab.duel.schedule import Plan
from tests.lab.duel.truth import Spans, Truth

STOCK, CONTROL = "stock", "control"
_OVERLOADED_SECONDS = 0.5


class Conditions(NamedTuple):
    """What the arena has done to the pods. Each span of ours includes a fixed time to recover."""

    controllers_frozen: Spans  # the controllers stood still
    slow_master: Spans  # the workers could be more than one nginx.conf behind the posts
    restarting: Spans  # the controllers, and nginx with them
    stale: Spans  # our sidecars' watches were stale or slow
    stock_only: Spans  # an operator had told us to leave the backends alone

    @classmethod
    def none(cls):
        return cls(*(Spans() for _ in cls._fields))


class Played(NamedTuple):
    """One scenario."""

    seed: int
    annotations: dict
    steps: list  # the operator's steps, each with its time
    truth: Truth
    requests: list


class Round(NamedTuple):
    plan: Plan
    scenarios: list
    posts: dict  # by side
    with_sidecar: list  # the sides that are not stock
    conditions: Conditions
    pause: float  # the seconds between two requests for a host
    errors: list  # what our sidecars and our Lua have logged

    def is_overloaded(self):
        """Whether the machine was so busy that 1 in 20 of stock's plain answers was slow."""
        answers = (request.answers[STOCK] for each in self.scenarios for request in each.requests)
        plain = [each.seconds for each in answers if each.pod and ", " not in each.tried]
        return sum(seconds > _OVERLOADED_SECONDS for seconds in plain) > len(plain) / 20

    def save(self, directory):
        file = directory / f"{self.plan.seeds[0]:05}-{self.plan.controller}.round"
        draft = file.with_suffix(".draft")
        draft.write_bytes(gzip.compress(pickle.dumps(self), 1))
        draft.replace(file)


def saved_in(directory):
    return sorted(directory.glob("*.round"))


def load(file):
    """A pickle can run any code, so load only rounds that you have played yourself."""
    return pickle.loads(gzip.decompress(file.read_bytes()))
