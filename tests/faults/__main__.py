"""Puts each past fault into a copy of the project, and runs its test. Exits 1 if one passes."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.faults.table import FAULTS
from tests.lab import ROOT


@functools.cache
def status_of(test, fault=None):
    """pytest's, in a copy of the project with this fault."""
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        for folder in ("endpointsync", "lua", "tests", "manifests"):
            shutil.copytree(ROOT / folder, copy / folder)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in (".venv", ".lab"):
            (copy / name).symlink_to(ROOT / name)
        if fault:
            file = copy / fault.file
            file.write_text(file.read_text().replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=line", test]
        environ = os.environ | {"PYTHONPATH": directory}
        return subprocess.run(command, cwd=copy, env=environ, capture_output=True).returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    missed = 0
    for name in parser.parse_args().only:
        fault = FAULTS[name]
        if status_of(fault.test) != pytest.ExitCode.OK:
            sys.exit(f"{fault.test} fails without any fault")
        caught = status_of(fault.test, fault) == pytest.ExitCode.TESTS_FAILED
        missed += not caught
        print(f"{'caught' if caught else 'MISSED':<8}{name}", flush=True)
    return bool(missed)


sys.exit(main())
