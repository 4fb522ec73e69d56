"""Compares our lists with the controller's, live or from the recording in sample.jsonl."""

import collections
from pathlib import Path

from endpointsync.model import peers

SAMPLE = Path(__file__).with_name("sample.jsonl")
EMPTY = {"no-service", "unproven"}  # in these states the controller's own list is empty
NEVER_OURS = {"default-backend", "external-name", "service-upstream", "ambiguous"}


def listed(backend):
    return {peers.join(each["address"], each["port"]) for each in backend.get("endpoints", ())}


def compare(backends, ours):
    """`ours` gives a backend's list, or None, and the reason. Returns the counts of the
    outcomes."""
    counts = collections.Counter()
    for backend in {each["name"]: each for each in backends}.values():  # in nginx, the last wins
        our_list, reason = ours(backend["name"])
        if our_list is None:
            assert reason in NEVER_OURS or (reason in EMPTY and not listed(backend)), (
                reason,
                backend,
            )
        else:
            assert set(our_list) == listed(backend), backend["name"]
        counts[reason or ("equal" if our_list else "equal and empty")] += 1
    return counts
