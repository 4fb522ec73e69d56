"""One finding of `doctor`."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    result: str  # ok, warning, failed or skipped
    detail: str
    fix: str = ""


def check(name: str, problem: str, fine: str, fix: str) -> Check:
    return Check(name, "failed", problem, fix) if problem else Check(name, "ok", fine)
