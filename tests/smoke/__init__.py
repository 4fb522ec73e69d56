"""A smoke test for any cluster. docs/node-lab.md describes it, and the node lab shares its parts.

It needs only Python's standard library, kubectl, helm and docker.
"""

from tests.lab.process import until

# A bound on each wait, so that a failing test ends. No test asserts how long something took.
PATIENCE = 600


def wait(condition, step=1):
    return until(condition, PATIENCE, step)
