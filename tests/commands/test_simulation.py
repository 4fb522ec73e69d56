"""The simulation of the sidecar, as its command runs it."""

import subprocess
import sys

from tests.lab import ROOT


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.sim", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_no_seed_breaks_a_promise():
    run = simulate("--seeds", 300)
    assert "0 of 300 seeds broke one" in run.stdout.splitlines(), run.stdout + run.stderr
    assert run.returncode == 0
    assert all(f"{promise}: " in run.stdout for promise in range(2, 8))


def test_a_seed_replays_exactly():
    first, again, other = (simulate("--seed", seed, "--steps").stdout for seed in (1, 1, 2))
    assert first == again != other
    assert "push" in first and "the controller posts" in first
