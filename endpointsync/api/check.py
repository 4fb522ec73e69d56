"""Defines the result of one check of `endpointsync doctor`, which examines an installation."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    result: str  # ok, warning, failed or skipped
    detail: str
    fix: str = ""


def check(name: str, problem: str, fine: str, fix: str) -> Check:
    """Returns a failed check with its `fix` if there is a `problem`, and otherwise a passed check
    with `fine` as its detail."""
    return Check(name, "failed", problem, fix) if problem else Check(name, "ok", fine)
