"""The simulation of the sidecar, as its command runs it."""

import re
import subprocess
import sys

import pytest

from tests.lab import ROOT
from tests.sim.promises import CHECKS

SEEDS = 300


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.sim", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def check(names, *arguments):
    """Fails with an AssertionError only for a broken promise."""
    run = simulate("--seeds", SEEDS, "--stop", "--checks", *names, *arguments)
    if not re.search(r"^\d+ of \d+ seeds broke one$", run.stdout, re.MULTILINE):
        raise RuntimeError(run.stdout + run.stderr)
    assert f"0 of {SEEDS} seeds broke one" in run.stdout.splitlines(), run.stdout
    assert run.returncode == 0
    for name in set(names) - {"errors"}:
        assert re.search(rf"^{name} +[1-9]\d* +0$", run.stdout, re.MULTILINE), "it has had no say"


@pytest.mark.timeout(600)
def test_no_seed_breaks_a_promise():
    check(CHECKS)


@pytest.mark.timeout(600)
def test_many_faults_break_no_promise_beside_a_quick_controller():
    check(CHECKS, "--habits", "many-faults")


def test_a_seed_replays_exactly():
    first, again, other = (simulate("--seed", seed, "--steps").stdout for seed in (1, 1, 2))
    assert first == again != other
    assert "the sidecar sends" in first and "the controller posts" in first
