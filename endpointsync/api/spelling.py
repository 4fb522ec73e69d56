"""Finds the names that an operator may have meant by one that matches nothing."""

import difflib
from collections.abc import Iterable

from endpointsync.support.timing import paced

_MOST_COMPARED = 2000


async def nearest(
    wrong: str, names: Iterable[str], same_start: int, most: int, cutoff: float = 0.6
) -> list[str]:
    """Returns up to `most` of the names that are like `wrong`, the nearest first.

    Only names that share its first `same_start` characters are compared, and `cutoff` is difflib's
    least similarity. Other tasks run meanwhile, so `names` must not be a view of anything that they
    change.
    """
    compared: set[str] = set()
    matcher, scores = difflib.SequenceMatcher(b=wrong), []
    async for name in paced(names):
        if name[:same_start] == wrong[:same_start] and name not in compared:
            compared.add(name)
            matcher.set_seq1(name)
            if matcher.quick_ratio() >= cutoff and (score := matcher.ratio()) >= cutoff:
                scores.append((score, name))
            if len(compared) == _MOST_COMPARED:
                break
    return [name for _, name in sorted(scores, reverse=True)[:most]]
